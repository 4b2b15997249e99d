/* NCCL between the processes of one machine. Messages are files, and a call returns once its peers have made theirs.
   Ranks that disagree about a collective get an error, where NCCL would hang.
   A rank that is ALONE has no peers. It takes each of them to send what it sends itself. */
#include "emulator.h"
#include <limits.h>
#include <nccl.h>
#include <stdarg.h>
#include <sys/random.h>

#define PATIENCE_MILLISECONDS 600000

enum Kind { ALL_REDUCE, REDUCE, REDUCE_SCATTER, ALL_GATHER, GATHER, BROADCAST, ALL_TO_ALL, SEND, RECEIVE };
static const char *const NAMES[] = {
    "AllReduce", "Reduce", "ReduceScatter", "AllGather", "Gather", "Broadcast", "AlltoAll", "Send", "Recv",
};

/* How many messages have passed so far. Sends are counted apart from collectives, since their order is free. */
typedef struct { long sent[2], received[2]; } Peer;
struct ncclComm { uint64_t id; int rank, size, splits; Peer peers[]; };

typedef struct { int kind, type; size_t count; } Header;
typedef struct {
    Header header;
    const char *from;
    char *to;
    int operation;
    int peer; /* or the root */
    ncclComm_t comm;
} Call;

static char last_error[PATH_MAX + 128];

static ncclResult_t refuse(const char *format, ...) {
    va_list arguments;
    va_start(arguments, format);
    vsnprintf(last_error, sizeof last_error, format, arguments);
    va_end(arguments);
    return ncclInvalidUsage;
}

const char *ncclGetErrorString(ncclResult_t error) { return error ? "invalid usage" : "no error"; }
const char *ncclGetLastError(ncclComm_t comm) { return last_error; }

/* ---- Messages ---- */

static void path_of(char *path, ncclComm_t comm, bool is_send, int from, int to, long number) {
    snprintf(path, PATH_MAX, "%s/%lx-%d-%d-%d-%ld", TEXT("MESSAGES"), comm->id, is_send, from, to, number);
}

static ncclResult_t post(ncclComm_t comm, int to, Header header, const void *data, size_t size) {
    char path[PATH_MAX], draft[PATH_MAX + 1];
    bool is_send = header.kind == SEND;
    path_of(path, comm, is_send, comm->rank, to, comm->peers[to].sent[is_send]++);
    snprintf(draft, sizeof draft, "%s~", path);
    FILE *file = fopen(draft, "w");
    bool is_written = file && fwrite(&header, sizeof header, 1, file) && fwrite(data, 1, size, file) == size;
    if (!file || fclose(file) || !is_written || rename(draft, path)) return refuse("cannot write %s", path);
    return ncclSuccess;
}

static ncclResult_t collect(ncclComm_t comm, int from, Header expected, void *data, size_t size) {
    char path[PATH_MAX];
    bool is_send = expected.kind == SEND;
    path_of(path, comm, is_send, from, comm->rank, comm->peers[from].received[is_send]++);
    FILE *file;
    for (long left = PATIENCE_MILLISECONDS; !(file = fopen(path, "r")); usleep(1000))
        if (!left--) return refuse("rank %d never came to %s of %zu values", from, NAMES[expected.kind], expected.count);
    Header header = expected;
    bool is_whole = fread(&header, sizeof header, 1, file) && fread(data, 1, size, file) == size;
    fclose(file);
    unlink(path);
    if (is_whole && !memcmp(&header, &expected, sizeof header)) return ncclSuccess;
    return refuse("this rank is in %s of %zu values of type %d, and rank %d in %s of %zu of type %d",
                  NAMES[expected.kind], expected.count, expected.type, from, NAMES[header.kind], header.count,
                  header.type);
}

/* ---- Reductions, in double precision ---- */

#define PLAIN_TYPES(DO) \
    DO(ncclInt8, int8_t) DO(ncclUint8, uint8_t) DO(ncclInt32, int32_t) DO(ncclUint32, uint32_t) \
    DO(ncclInt64, int64_t) DO(ncclUint64, uint64_t) DO(ncclFloat32, float) DO(ncclFloat64, double)
typedef union { float value; uint32_t bits; } Float; /* whose upper half is a bfloat16 */

static size_t width_of(int type) {
#define WIDTH(name, c) if (type == name) return sizeof(c);
    PLAIN_TYPES(WIDTH)
    return type == ncclBfloat16 || type == ncclFloat16 ? 2 : 1;
}

static double load(const void *data, size_t i, int type) {
#define LOAD(name, c) if (type == name) return ((c *)data)[i];
    PLAIN_TYPES(LOAD)
    return (Float){.bits = (uint32_t)((uint16_t *)data)[i] << 16}.value;
}

static void store(void *data, size_t i, int type, double value) {
#define STORE(name, c) if (type == name) { ((c *)data)[i] = value; return; }
    PLAIN_TYPES(STORE)
    uint32_t bits = (Float){.value = value}.bits;
    ((uint16_t *)data)[i] = (bits + 0x7fff + (bits >> 16 & 1)) >> 16; /* rounds to even */
}

static double factors[UCHAR_MAX + 1]; /* of the operations past ncclNumOps, which scale a sum */

ncclResult_t ncclRedOpCreatePreMulSum(ncclRedOp_t *operation, void *factor, ncclDataType_t type,
                                      ncclScalarResidence_t where, ncclComm_t comm) {
    static unsigned char next;
    factors[next] = load(factor, 0, type);
    *operation = ncclNumOps + next++;
    return ncclSuccess;
}

/* `parts` has `size` bytes from each rank. */
static ncclResult_t reduce(Call *call, const char *parts, size_t size) {
    int ranks = call->comm->size, operation = call->operation, type = call->header.type;
    if (type == ncclFloat16 || type > ncclBfloat16) return refuse("the emulated NCCL reduces neither fp16 nor FP8");
    for (size_t i = 0; i < size / width_of(type); i++) {
        double all = load(parts, i, type);
        for (int rank = 1; rank < ranks; rank++) {
            double one = load(parts + rank * size, i, type);
            if (operation == ncclMax) all = one > all ? one : all;
            else if (operation == ncclMin) all = one < all ? one : all;
            else all = operation == ncclProd ? all * one : all + one;
        }
        if (operation == ncclAvg) all /= ranks;
        if (operation >= ncclNumOps) all *= factors[operation - ncclNumOps];
        store(call->to, i, type, all);
    }
    return ncclSuccess;
}

/* ---- Calls. Each posts its messages, and then collects those of its peers. ---- */

/* The bytes that one rank sends to one other. They are none where those of all ranks are too many to move. */
static size_t message_size(Call *call) {
    size_t size = call->header.count * width_of(call->header.type);
    return emulator_moves(size * (call->header.kind >= SEND ? 1 : call->comm->size)) ? size : 0;
}

static const char *message_for(Call *call, int rank) {
    bool is_dealt = call->header.kind == REDUCE_SCATTER || call->header.kind == ALL_TO_ALL;
    return call->from + (is_dealt ? rank * message_size(call) : 0);
}

static ncclResult_t begin(Call *call) {
    int kind = call->header.kind;
    size_t size = kind == BROADCAST && call->peer != call->comm->rank ? 0 : message_size(call);
    if (kind == RECEIVE || NUMBER("ALONE")) return ncclSuccess;
    if (kind == SEND) return post(call->comm, call->peer, call->header, call->from, size);
    ncclResult_t error = ncclSuccess;
    for (int rank = 0; rank < call->comm->size && !error; rank++)
        error = post(call->comm, rank, call->header, message_for(call, rank), size);
    return error;
}

static ncclResult_t combine(Call *call, const char *parts, size_t size) {
    int kind = call->header.kind;
    if ((kind == REDUCE || kind == GATHER) && call->peer != call->comm->rank) return ncclSuccess;
    if (kind <= REDUCE_SCATTER) return reduce(call, parts, size);
    if (kind == BROADCAST) memcpy(call->to, parts + call->peer * size, size);
    else memcpy(call->to, parts, call->comm->size * size);
    return ncclSuccess;
}

static ncclResult_t finish(Call *call) {
    ncclComm_t comm = call->comm;
    int kind = call->header.kind;
    size_t size = message_size(call);
    bool is_alone = NUMBER("ALONE");
    if (kind == SEND || (kind == RECEIVE && is_alone)) return ncclSuccess;
    if (kind == RECEIVE)
        return collect(comm, call->peer, (Header){SEND, call->header.type, call->header.count}, call->to, size);
    char *parts = malloc(comm->size * size + 1);
    ncclResult_t error = ncclSuccess;
    for (int rank = 0; rank < comm->size && !error; rank++) {
        size_t sent = kind == BROADCAST && rank != call->peer ? 0 : size;
        if (is_alone) memcpy(parts + rank * size, message_for(call, comm->rank) ?: call->to, sent);
        else error = collect(comm, rank, call->header, parts + rank * size, sent);
    }
    error = error ?: combine(call, parts, size);
    free(parts);
    return error;
}

static __thread Call *calls; /* of the group that is open */
static __thread int call_count, depth;

ncclResult_t ncclGroupStart(void) { depth++; return ncclSuccess; }

ncclResult_t ncclGroupEnd(void) {
    ncclResult_t error = ncclSuccess;
    if (--depth) return error;
    for (int i = 0; i < call_count && !error; i++) error = begin(&calls[i]);
    for (int i = 0; i < call_count && !error; i++) error = finish(&calls[i]);
    call_count = 0;
    return error;
}

static ncclResult_t ask(int kind, const void *from, void *to, size_t count, int type, int operation, int peer,
                        ncclComm_t comm, cudaStream_t stream) {
    tally(COLLECTIVES);
    emulator_log("collective %lu %s %zu %lu %d %d %d\n", STREAM(stream), NAMES[kind], count * width_of(type),
                 (uintptr_t)comm, comm->size, comm->rank, peer);
    ncclGroupStart();
    calls = realloc(calls, (call_count + 1) * sizeof *calls);
    calls[call_count++] = (Call){{kind, type, count}, from, to, operation, peer, comm};
    return ncclGroupEnd();
}

#define DATA const void *from, void *to, size_t count, ncclDataType_t type
#define ON ncclComm_t comm, cudaStream_t stream
#define ASK(kind, operation, peer) return ask(kind, from, to, count, type, operation, peer, comm, stream)
ncclResult_t ncclAllReduce(DATA, ncclRedOp_t operation, ON) { ASK(ALL_REDUCE, operation, 0); }
ncclResult_t ncclReduce(DATA, ncclRedOp_t operation, int root, ON) { ASK(REDUCE, operation, root); }
ncclResult_t ncclReduceScatter(DATA, ncclRedOp_t operation, ON) { ASK(REDUCE_SCATTER, operation, 0); }
ncclResult_t ncclAllGather(DATA, ON) { ASK(ALL_GATHER, 0, 0); }
ncclResult_t ncclAlltoAll(DATA, ON) { ASK(ALL_TO_ALL, 0, 0); }
ncclResult_t ncclGather(DATA, int root, ON) { ASK(GATHER, 0, root); }
ncclResult_t ncclBroadcast(DATA, int root, ON) { ASK(BROADCAST, 0, root); }

ncclResult_t ncclBcast(void *data, size_t count, ncclDataType_t type, int root, ON) {
    return ask(BROADCAST, data, data, count, type, 0, root, comm, stream);
}

ncclResult_t ncclSend(const void *from, size_t count, ncclDataType_t type, int peer, ON) {
    return ask(SEND, from, NULL, count, type, 0, peer, comm, stream);
}

ncclResult_t ncclRecv(void *to, size_t count, ncclDataType_t type, int peer, ON) {
    return ask(RECEIVE, NULL, to, count, type, 0, peer, comm, stream);
}

/* ---- Communicators ---- */

static ncclComm_t communicator(uint64_t id, int rank, int size) {
    ncclComm_t comm = calloc(1, sizeof *comm + size * sizeof(Peer));
    comm->id = id;
    comm->rank = rank;
    comm->size = size;
    return comm;
}

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) { return getrandom(id, sizeof *id, 0) < 0 ? ncclSystemError : 0; }

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int size, ncclUniqueId id, int rank) {
    uint64_t start;
    memcpy(&start, &id, sizeof start);
    *comm = communicator(start, rank, size);
    return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int size, ncclUniqueId id, int rank, ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, id, rank);
}

/* torch calls this one for more than 128 ranks. */
ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int size, int rank, int id_count, ncclUniqueId *ids,
                                      ncclConfig_t *config) {
    return ncclCommInitRank(comm, size, *ids, rank);
}

/* The ranks of one colour form a communicator, in the order of their keys. */
ncclResult_t ncclCommSplit(ncclComm_t parent, int colour, int key, ncclComm_t *comm, ncclConfig_t *config) {
    struct { int colour, key; } own = {colour, key}, all[parent->size];
    Call call = {{ALL_GATHER, ncclInt32, 2}, (char *)&own, (char *)all, 0, 0, parent};
    ncclResult_t error = begin(&call) ?: finish(&call);
    parent->splits++;
    *comm = NULL;
    if (error || colour == NCCL_SPLIT_NOCOLOR) return error;
    int rank = 0, size = 0;
    for (int other = 0; other < parent->size; other++)
        if (all[other].colour == colour) {
            size++;
            rank += all[other].key < key || (all[other].key == key && other < parent->rank);
        }
    *comm = communicator((parent->id * 1000003 + parent->splits) * 1000003 + colour, rank, size);
    return ncclSuccess;
}

ncclResult_t ncclCommCount(const ncclComm_t comm, int *size) { *size = comm->size; return 0; }
ncclResult_t ncclCommUserRank(const ncclComm_t comm, int *rank) { *rank = comm->rank; return 0; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t *error) { *error = ncclSuccess; return 0; }
ncclResult_t ncclGetVersion(int *version) { *version = NCCL_VERSION_CODE; return 0; }

/* ---- User buffers ---- */

ncclResult_t ncclMemAlloc(void **pointer, size_t size) {
    return emulator_allocate(pointer, size) ? ncclUnhandledCudaError : ncclSuccess;
}

ncclResult_t ncclMemFree(void *pointer) { return emulator_free(pointer) ? ncclUnhandledCudaError : ncclSuccess; }

ncclResult_t ncclCommRegister(const ncclComm_t comm, void *data, size_t size, void **handle) {
    *handle = data;
    return emulator_is_on_device(data) ? ncclSuccess : refuse("%p is not device memory", data);
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void *data, size_t size, ncclWindow_t *window, int flags) {
    tally(WINDOWS);
    return ncclCommRegister(comm, data, size, (void **)window);
}
