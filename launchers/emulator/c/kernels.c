/* A kernel's launch is checked against the device's limits, and counted. The kernel never runs. */
#include "emulator.h"

#define LIMIT(name) ((size_t)emulator_attribute(CU_DEVICE_ATTRIBUTE_MAX_##name))
#define REGISTERS 32      /* that every kernel is said to use */
#define RESIDENT_BLOCKS 2 /* that a multiprocessor is said to hold of every kernel */

static bool fits(dim3 grid, dim3 block, size_t shared) {
    size_t threads = (size_t)block.x * block.y * block.z;
    return grid.x && grid.y && grid.z && threads && grid.x <= LIMIT(GRID_DIM_X) && grid.y <= LIMIT(GRID_DIM_Y) &&
           grid.z <= LIMIT(GRID_DIM_Z) && threads <= LIMIT(THREADS_PER_BLOCK) && block.z <= LIMIT(BLOCK_DIM_Z) &&
           (!shared || shared <= LIMIT(SHARED_MEMORY_PER_BLOCK_OPTIN));
}

/* ---- The runtime, which launches the kernels of torch and Transformer Engine ---- */

cudaError_t cudaLaunchKernel(const void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared,
                             cudaStream_t stream) {
    tally(LAUNCHES);
    return fits(grid, block, shared) ? cudaSuccess : emulator_fail(cudaErrorInvalidConfiguration);
}

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t *config, const void *kernel, void **arguments) {
    return cudaLaunchKernel(kernel, config->gridDim, config->blockDim, arguments, config->dynamicSmemBytes, NULL);
}

/* nvcc turns `kernel<<<grid, block>>>(...)` into calls of these. */
static __thread struct Configuration { dim3 grid, block; size_t shared; void *stream; } pushed;

unsigned __cudaPushCallConfiguration(dim3 grid, dim3 block, size_t shared, void *stream) {
    pushed = (struct Configuration){grid, block, shared, stream};
    return 0;
}

int __cudaPopCallConfiguration(dim3 *grid, dim3 *block, size_t *shared, void **stream) {
    *grid = pushed.grid;
    *block = pushed.block;
    *shared = pushed.shared;
    *stream = pushed.stream;
    return 0;
}

void **__cudaRegisterFatBinary(void *binary) { return new_handle(); }
int __cudaGetKernel(const void **kernel, const void *function) { *kernel = function; return 0; }

int __cudaLaunchKernel(void *kernel, dim3 grid, dim3 block, void **arguments, size_t shared, void *stream) {
    return cudaLaunchKernel(kernel, grid, block, arguments, shared, stream);
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes *found, const void *kernel) {
    *found = (struct cudaFuncAttributes){
        .maxThreadsPerBlock = LIMIT(THREADS_PER_BLOCK),
        .maxDynamicSharedSizeBytes = LIMIT(SHARED_MEMORY_PER_BLOCK),
        .numRegs = REGISTERS,
        .ptxVersion = emulator_binary_version(),
        .binaryVersion = emulator_binary_version(),
    };
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, const void *kernel, int size, size_t shared) {
    *blocks = RESIDENT_BLOCKS;
    return 0;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int *blocks, const void *kernel, int size,
                                                                   size_t shared, unsigned flags) {
    *blocks = RESIDENT_BLOCKS;
    return 0;
}

/* ---- The driver, which launches Triton's ---- */

CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned block_x, unsigned block_y,
                        unsigned block_z, unsigned shared, CUstream stream, void **arguments, void **extra) {
    tally(TRITON_LAUNCHES);
    return fits((dim3){x, y, z}, (dim3){block_x, block_y, block_z}, shared) ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction kernel, void **arguments, void **extra) {
    return cuLaunchKernel(kernel, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                          config->blockDimY, config->blockDimZ, config->sharedMemBytes, NULL, arguments, extra);
}

CUresult cuModuleLoad(CUmodule *module, const char *file) {
    *module = new_handle();
    return access(file, R_OK) ? CUDA_ERROR_FILE_NOT_FOUND : CUDA_SUCCESS;
}

CUresult cuModuleLoadData(CUmodule *module, const void *image) { *module = new_handle(); return 0; }
CUresult cuModuleGetFunction(CUfunction *kernel, CUmodule module, const char *name) { *kernel = (void *)module; return 0; }

CUresult cuFuncGetAttribute(int *value, CUfunction_attribute which, CUfunction kernel) {
    if (which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK) *value = LIMIT(THREADS_PER_BLOCK);
    else *value = which == CU_FUNC_ATTRIBUTE_NUM_REGS ? REGISTERS : 0;
    return 0;
}

CUresult cuOccupancyMaxActiveBlocksPerMultiprocessor(int *blocks, CUfunction kernel, int size, size_t shared) {
    *blocks = RESIDENT_BLOCKS;
    return 0;
}
