/* The devices, their errors, and how programs find the functions of CUDA's driver. */
#include "emulator.h"
#include <dlfcn.h>

long emulator_counters[COUNTERS];
static __thread int current;
static __thread cudaError_t last_error;
static pid_t owner;
static bool has_context[MAX_DEVICES];

/* ---- Errors ---- */

cudaError_t emulator_fail(cudaError_t error) { return last_error = error; }
cudaError_t cudaPeekAtLastError(void) { return last_error; }

cudaError_t cudaGetLastError(void) {
    cudaError_t error = last_error;
    last_error = cudaSuccess;
    return error;
}

const char *cudaGetErrorString(cudaError_t error) {
    switch (error) {
    case cudaSuccess: return "no error";
    case cudaErrorMemoryAllocation: return "out of memory";
    case cudaErrorInitializationError: return "initialization error";
    case cudaErrorInvalidConfiguration: return "invalid configuration argument";
    case cudaErrorNoDevice: return "no CUDA-capable device is detected";
    case cudaErrorInvalidDevice: return "invalid device ordinal";
    case cudaErrorStreamCaptureUnsupported: return "operation not permitted when stream is capturing";
    default: return "invalid argument";
    }
}

const char *cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
CUresult cuGetErrorString(CUresult error, const char **text) { *text = cudaGetErrorString((int)error); return 0; }

/* ---- Choosing a device ---- */

/* As in CUDA, the list in CUDA_VISIBLE_DEVICES ends at the first entry that names no device. */
static int visible_count(void) {
    int all = NUMBER("COUNT"), count = 0;
    char *list = getenv("CUDA_VISIBLE_DEVICES"), *end;
    if (!list) return all;
    for (; count < all; count++) {
        long index = strtol(list, &end, 10);
        if (end == list || index < 0 || index >= all) break;
        list = end + (*end == ',');
    }
    return count;
}

/* As in CUDA, the child of a process that has used a device cannot use one. */
static cudaError_t start(void) {
    if (!owner) owner = getpid();
    if (owner != getpid()) return emulator_fail(cudaErrorInitializationError);
    return visible_count() ? cudaSuccess : emulator_fail(cudaErrorNoDevice);
}

static cudaError_t use(int device) {
    if (start()) return last_error;
    if (device < 0 || device >= visible_count()) return emulator_fail(cudaErrorInvalidDevice);
    has_context[device] = true;
    return cudaSuccess;
}

int emulator_device(void) { return current; }
cudaError_t emulator_use_device(void) { return use(current); }
cudaError_t cudaGetDeviceCount(int *count) { *count = visible_count(); return start(); }
cudaError_t cudaGetDevice(int *device) { *device = current; return start(); }

cudaError_t cudaSetDevice(int device) {
    if (use(device)) return last_error;
    current = device;
    return cudaSuccess;
}

CUresult cuInit(unsigned flags) { return (CUresult)start(); }
CUresult cuDeviceGetCount(int *count) { return (CUresult)cudaGetDeviceCount(count); }
CUresult cuDeviceGet(CUdevice *device, int index) { *device = index; return 0; }
CUresult cuCtxGetDevice(CUdevice *device) { *device = current; return 0; }
CUresult cuCtxGetCurrent(CUcontext *context) { *context = (CUcontext)(1l + current); return 0; }
CUresult cuCtxGetLimit(size_t *value, CUlimit limit) { *value = 1 << 20; return 0; }

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
    *context = (CUcontext)(1l + device);
    return (CUresult)use(device);
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned *flags, int *is_active) {
    *flags = 0;
    *is_active = has_context[device];
    return 0;
}

/* ---- What a device is like ---- */

/* The limits are those of CUDA's programming guide. The multiprocessors are those of the card that is named.
   `binary` is the capability whose kernels it runs, of those that torch is built for. */
typedef struct { int capability, binary, multiprocessors, threads, blocks, shared_kib; } Generation;
static const Generation GENERATIONS[] = {
    {80, 80, 108, 2048, 32, 164},   /* A100 */
    {86, 86, 72, 1536, 16, 100},    /* A10 */
    {89, 86, 128, 1536, 24, 100},   /* RTX 4090 */
    {90, 90, 132, 2048, 32, 228},   /* H100 */
    {100, 100, 148, 2048, 32, 228}, /* B200 */
    {120, 120, 170, 1536, 24, 100}, /* RTX 5090 */
};

static Generation generation(void) {
    int index = sizeof GENERATIONS / sizeof *GENERATIONS - 1;
    while (index && GENERATIONS[index].capability > NUMBER("CAPABILITY")) index--;
    return GENERATIONS[index];
}

int emulator_binary_version(void) { return generation().binary; }

#define IS(name) case CU_DEVICE_ATTRIBUTE_##name
int emulator_attribute(CUdevice_attribute which) {
    switch (which) {
    IS(COMPUTE_CAPABILITY_MAJOR): return NUMBER("CAPABILITY") / 10;
    IS(COMPUTE_CAPABILITY_MINOR): return NUMBER("CAPABILITY") % 10;
    IS(MULTICAST_SUPPORTED): return NUMBER("MULTICAST");
    IS(CLUSTER_LAUNCH): return NUMBER("CAPABILITY") >= 90;
    IS(MULTIPROCESSOR_COUNT): return generation().multiprocessors;
    IS(MAX_THREADS_PER_MULTIPROCESSOR): return generation().threads;
    IS(MAX_BLOCKS_PER_MULTIPROCESSOR): return generation().blocks;
    IS(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR): return generation().shared_kib << 10;
    IS(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN): return (generation().shared_kib - 1) << 10;
    IS(MAX_SHARED_MEMORY_PER_BLOCK): return 48 << 10;
    IS(MAX_THREADS_PER_BLOCK): IS(MAX_BLOCK_DIM_X): IS(MAX_BLOCK_DIM_Y): return 1024;
    IS(MAX_BLOCK_DIM_Z): return 64;
    IS(MAX_GRID_DIM_X): return INT32_MAX;
    IS(MAX_GRID_DIM_Y): IS(MAX_GRID_DIM_Z): return 65535;
    IS(MAX_REGISTERS_PER_BLOCK): IS(MAX_REGISTERS_PER_MULTIPROCESSOR): return 65536;
    IS(WARP_SIZE): return 32;
    /* These four are an H100's on every card. */
    IS(L2_CACHE_SIZE): return 50 << 20;
    IS(CLOCK_RATE): return 1980000;
    IS(MEMORY_CLOCK_RATE): return 2619000;
    IS(GLOBAL_MEMORY_BUS_WIDTH): return 5120;
    IS(UNIFIED_ADDRESSING): IS(COOPERATIVE_LAUNCH): IS(MEMORY_POOLS_SUPPORTED): return true;
    IS(VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED): IS(CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM): return true;
    default: return 0;
    }
}

#define OF(name) emulator_attribute(CU_DEVICE_ATTRIBUTE_##name)
cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp *properties, int device) {
    *properties = (struct cudaDeviceProp){
        .uuid.bytes[15] = device,
        .pciBusID = device,
        .totalGlobalMem = NUMBER("BYTES"),
        .major = OF(COMPUTE_CAPABILITY_MAJOR),
        .minor = OF(COMPUTE_CAPABILITY_MINOR),
        .warpSize = OF(WARP_SIZE),
        .multiProcessorCount = OF(MULTIPROCESSOR_COUNT),
        .maxThreadsPerBlock = OF(MAX_THREADS_PER_BLOCK),
        .maxThreadsPerMultiProcessor = OF(MAX_THREADS_PER_MULTIPROCESSOR),
        .maxBlocksPerMultiProcessor = OF(MAX_BLOCKS_PER_MULTIPROCESSOR),
        .maxThreadsDim = {OF(MAX_BLOCK_DIM_X), OF(MAX_BLOCK_DIM_Y), OF(MAX_BLOCK_DIM_Z)},
        .maxGridSize = {OF(MAX_GRID_DIM_X), OF(MAX_GRID_DIM_Y), OF(MAX_GRID_DIM_Z)},
        .sharedMemPerBlock = OF(MAX_SHARED_MEMORY_PER_BLOCK),
        .sharedMemPerBlockOptin = OF(MAX_SHARED_MEMORY_PER_BLOCK_OPTIN),
        .sharedMemPerMultiprocessor = OF(MAX_SHARED_MEMORY_PER_MULTIPROCESSOR),
        .regsPerBlock = OF(MAX_REGISTERS_PER_BLOCK),
        .regsPerMultiprocessor = OF(MAX_REGISTERS_PER_MULTIPROCESSOR),
        .l2CacheSize = OF(L2_CACHE_SIZE),
        .memoryBusWidth = OF(GLOBAL_MEMORY_BUS_WIDTH),
        .unifiedAddressing = OF(UNIFIED_ADDRESSING),
        .cooperativeLaunch = OF(COOPERATIVE_LAUNCH),
        .clusterLaunch = OF(CLUSTER_LAUNCH),
    };
    snprintf(properties->name, sizeof properties->name, "%s", TEXT("NAME"));
    return start();
}

CUresult cuDeviceGetAttribute(int *value, CUdevice_attribute which, CUdevice device) {
    *value = emulator_attribute(which);
    return 0;
}

cudaError_t cudaDeviceGetAttribute(int *value, enum cudaDeviceAttr which, int device) {
    *value = emulator_attribute((CUdevice_attribute)which); /* the runtime numbers them as the driver does */
    return 0;
}

cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
    snprintf(id, size, "0000:%02x:00.0", device);
    return 0;
}

cudaError_t cudaDeviceCanAccessPeer(int *can, int device, int peer) { *can = true; return 0; }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *most) { *least = 0; *most = -5; return 0; }
cudaError_t cudaDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
cudaError_t cudaRuntimeGetVersion(int *version) { *version = CUDA_VERSION; return 0; }
CUresult cuDriverGetVersion(int *version) { *version = CUDA_VERSION; return 0; }

/* ---- Finding functions ---- */

/* A statically linked runtime asks for the driver's private tables. Without them, it finds no device. */
CUresult cuGetExportTable(const void **table, const CUuuid *id) { return CUDA_ERROR_NOT_SUPPORTED; }

/* cuDNN's frontend opens the runtime by name, and must get this library.
   The last call compiles to a jump, so the loader still sees the true caller, and searches that one's paths. */
void *dlopen(const char *name, int flags) {
    void *(*real)(const char *, int) = dlsym(RTLD_NEXT, "dlopen");
    const char *runtime = CUDA_VERSION >= 13000 ? "libcudart.so.13" : "libcudart.so.12";
    return real(name && !strcmp(name, runtime) ? "libcuda.so.1" : name, flags);
}

CUresult cuGetProcAddress(const char *name, void **function, int version, cuuint64_t flags,
                          CUdriverProcAddressQueryResult *status) {
    char newer[128];
    snprintf(newer, sizeof newer, "%s_v2", name);
    *function = dlsym(RTLD_DEFAULT, newer) ?: dlsym(RTLD_DEFAULT, name);
    if (status) *status = *function ? CU_GET_PROC_ADDRESS_SUCCESS : CU_GET_PROC_ADDRESS_SYMBOL_NOT_FOUND;
    return 0;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned version,
                                             unsigned long long flags, enum cudaDriverEntryPointQueryResult *status) {
    return (cudaError_t)cuGetProcAddress(name, function, version, flags, (void *)status);
}

cudaError_t cudaGetDriverEntryPoint(const char *name, void **function, unsigned long long flags,
                                    enum cudaDriverEntryPointQueryResult *status) {
    return cudaGetDriverEntryPointByVersion(name, function, 0, flags, status);
}
