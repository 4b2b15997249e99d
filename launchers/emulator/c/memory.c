/* Device memory is host memory that is mapped and seldom touched, so 80 GB of it fit a small machine. */
#include "emulator.h"
#include <errno.h>
#include <pthread.h>
#include <sys/mman.h>

#define PAGE (2ul << 20)
#define MOST_MOVED (4ul << 20) /* unless all values are wanted, larger copies move nothing, and so touch no page */
#define PINNED (-1)

typedef struct { char *start; size_t size; int device; } Range;
static Range *ranges;
static size_t range_count, used[MAX_DEVICES];
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void remember(void *start, size_t size, int device) {
    pthread_mutex_lock(&lock);
    ranges = realloc(ranges, (range_count + 1) * sizeof *ranges);
    ranges[range_count++] = (Range){start, size, device};
    pthread_mutex_unlock(&lock);
}

/* The range that holds this address. Its start is NULL if there is none. */
static Range find(const void *pointer, bool forget) {
    Range found = {0};
    pthread_mutex_lock(&lock);
    for (size_t i = range_count; i-- && !found.start;)
        if ((size_t)((char *)pointer - ranges[i].start) < ranges[i].size) {
            found = ranges[i];
            if (forget) ranges[i] = ranges[--range_count];
        }
    pthread_mutex_unlock(&lock);
    return found;
}

/* A host that refuses must not pass for a device that is full, so this ends the process. */
static void *mapped(size_t size, int device) {
    void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (start == MAP_FAILED) {
        fprintf(stderr, "this machine limits virtual memory (ulimit -v, or vm.overcommit_memory), and the emulated GPU "
                        "needs as much as the card has: %s\n", strerror(errno));
        _exit(1);
    }
    madvise(start, size, MADV_NOHUGEPAGE); /* or one value that is written would take 2 MiB */
    remember(start, size, device);
    return start;
}

static size_t available(void) { return NUMBER("BYTES") - NUMBER("TAKEN_BYTES") - used[emulator_device()]; }

static bool take(size_t size) {
    if (NUMBER("TAKEN_BYTES") > NUMBER("BYTES") || size > available()) return false;
    __atomic_add_fetch(&used[emulator_device()], size, __ATOMIC_RELAXED);
    return true;
}

static void give_back(size_t size, int device) { __atomic_sub_fetch(&used[device], size, __ATOMIC_RELAXED); }

cudaError_t emulator_allocate(void **pointer, size_t size) {
    size = size ? (size + PAGE - 1) / PAGE * PAGE : PAGE;
    if (emulator_use_device()) return cudaPeekAtLastError();
    if (!take(size)) return emulator_fail(cudaErrorMemoryAllocation);
    *pointer = mapped(size, emulator_device());
    return cudaSuccess;
}

cudaError_t emulator_free(void *pointer) {
    if (!pointer) return emulator_use_device();
    Range range = find(pointer, true);
    if (range.start != pointer) return emulator_fail(cudaErrorInvalidValue);
    if (range.device != PINNED) give_back(range.size, range.device);
    munmap(pointer, range.size);
    return cudaSuccess;
}

bool emulator_is_on_device(const void *pointer) {
    Range range = find(pointer, false);
    return range.start && range.device != PINNED;
}

/* ---- The runtime's allocations ---- */

cudaError_t cudaMalloc(void **pointer, size_t size) { return emulator_allocate(pointer, size); }
cudaError_t cudaMallocAsync(void **pointer, size_t size, cudaStream_t on) { return emulator_allocate(pointer, size); }
cudaError_t cudaFree(void *pointer) { return emulator_free(pointer); }
cudaError_t cudaFreeAsync(void *pointer, cudaStream_t on) { return emulator_free(pointer); }
cudaError_t cudaFreeHost(void *pointer) { return emulator_free(pointer); }
cudaError_t cudaMallocHost(void **pointer, size_t size) { return cudaHostAlloc(pointer, size, 0); }
cudaError_t cudaHostRegister(void *pointer, size_t size, unsigned flags) { remember(pointer, size, PINNED); return 0; }
cudaError_t cudaHostUnregister(void *pointer) { find(pointer, true); return 0; }
cudaError_t cudaGetSymbolAddress(void **pointer, const void *symbol) { *pointer = (void *)symbol; return 0; }

cudaError_t cudaHostAlloc(void **pointer, size_t size, unsigned flags) {
    *pointer = mapped(size ?: 1, PINNED);
    return emulator_use_device();
}

cudaError_t cudaMemGetInfo(size_t *free_bytes, size_t *total) {
    *free_bytes = available();
    *total = NUMBER("BYTES");
    return emulator_use_device();
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes *found, const void *pointer) {
    Range range = find(pointer, false);
    bool is_pinned = range.device == PINNED;
    *found = (struct cudaPointerAttributes){
        .type = !range.start ? cudaMemoryTypeUnregistered : is_pinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice,
        .device = is_pinned ? emulator_device() : range.device,
        .devicePointer = range.start ? (void *)pointer : NULL,
    };
    return 0;
}

/* A buffer that is shared with another process. Its handle is its size, and the other process gets blank memory. */
cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t *handle, void *pointer) {
    size_t size = find(pointer, false).size;
    memcpy(handle, &size, sizeof size);
    return size ? cudaSuccess : emulator_fail(cudaErrorInvalidValue);
}

cudaError_t cudaIpcOpenMemHandle(void **pointer, cudaIpcMemHandle_t handle, unsigned flags) {
    size_t size;
    memcpy(&size, &handle, sizeof size);
    *pointer = mapped(size, emulator_device());
    return 0;
}

/* Triton asks this about each argument of a kernel, and so refuses a tensor of the host. */
CUresult cuPointerGetAttribute(void *value, CUpointer_attribute which, CUdeviceptr pointer) {
    if (!find((void *)pointer, false).start) return CUDA_ERROR_INVALID_VALUE;
    if (which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER) *(CUdeviceptr *)value = pointer;
    return 0;
}

/* ---- The driver's, for torch's expandable segments. The handle of an allocation is its size. ---- */

CUresult cuMemGetAllocationGranularity(size_t *size, const CUmemAllocationProp *kind,
                                       CUmemAllocationGranularity_flags flags) {
    *size = PAGE;
    return 0;
}

CUresult cuMemAddressReserve(CUdeviceptr *pointer, size_t size, size_t alignment, CUdeviceptr at,
                             unsigned long long flags) {
    *pointer = (CUdeviceptr)mapped(size, emulator_device());
    return 0;
}

CUresult cuMemCreate(CUmemGenericAllocationHandle *handle, size_t size, const CUmemAllocationProp *kind,
                     unsigned long long flags) {
    *handle = size;
    return take(size) ? CUDA_SUCCESS : CUDA_ERROR_OUT_OF_MEMORY;
}

CUresult cuMemRelease(CUmemGenericAllocationHandle size) { give_back(size, emulator_device()); return 0; }

/* ---- Copies ---- */

bool emulator_moves(size_t size) { return size <= MOST_MOVED || NUMBER("VALUES"); }

cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t size, enum cudaMemcpyKind kind, cudaStream_t on) {
    tally(COPIES);
    if (emulator_moves(size)) memmove(to, from, size);
    return 0;
}

cudaError_t cudaMemcpy(void *to, const void *from, size_t size, enum cudaMemcpyKind kind) {
    return emulator_wait() ?: cudaMemcpyAsync(to, from, size, kind, NULL);
}

cudaError_t cudaMemcpyPeerAsync(void *to, int to_device, const void *from, int from_device, size_t size,
                                cudaStream_t on) {
    return cudaMemcpyAsync(to, from, size, cudaMemcpyDefault, on);
}

cudaError_t cudaMemset(void *to, int value, size_t size) {
    tally(COPIES);
    if (emulator_moves(size)) memset(to, value, size);
    return 0;
}

cudaError_t cudaMemsetAsync(void *to, int value, size_t size, cudaStream_t on) { return cudaMemset(to, value, size); }
