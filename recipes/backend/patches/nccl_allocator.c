/* Memory that NCCL can register, in the form that torch's CUDAPluggableAllocator takes. It needs no header of CUDA's. */
#include <stddef.h>

int ncclMemAlloc(void **pointer, size_t size);
int ncclMemFree(void *pointer);

void *allocate(size_t size, int device, void *stream) {
    void *pointer;
    return ncclMemAlloc(&pointer, size) ? NULL : pointer;
}

void release(void *pointer, size_t size, int device, void *stream) { ncclMemFree(pointer); }
