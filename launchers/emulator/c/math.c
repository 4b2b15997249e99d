/* cuBLAS and cuDNN. Every problem has one algorithm, which needs no workspace and computes nothing. */
#include "emulator.h"
#include <cublasLt.h>
#include <cudnn.h>

void emulator_count_product(void) { tally(PRODUCTS); } /* the stubs of build.py call this */

/* ---- cuBLAS ---- */

cublasStatus_t cublasCreate_v2(cublasHandle_t *handle) { *handle = new_handle(); return 0; }
cublasStatus_t cublasLtCreate(cublasLtHandle_t *handle) { *handle = new_handle(); return 0; }
cublasStatus_t cublasGetMathMode(cublasHandle_t handle, cublasMath_t *mode) { *mode = 0; return 0; }
cublasStatus_t cublasGetPointerMode_v2(cublasHandle_t handle, cublasPointerMode_t *mode) { *mode = 0; return 0; }
size_t cublasLtGetVersion(void) { return CUBLAS_VERSION; }

cublasStatus_t cublasLtMatmulAlgoGetHeuristic(cublasLtHandle_t handle, cublasLtMatmulDesc_t product,
                                              cublasLtMatrixLayout_t a, cublasLtMatrixLayout_t b,
                                              cublasLtMatrixLayout_t c, cublasLtMatrixLayout_t d,
                                              cublasLtMatmulPreference_t preference, int wanted,
                                              cublasLtMatmulHeuristicResult_t *results, int *count) {
    memset(results, 0, sizeof *results);
    *count = 1;
    return 0;
}

/* ---- cuDNN ---- */

struct cudnnContext { cudaStream_t stream; };

cudnnStatus_t cudnnCreate(cudnnHandle_t *handle) { *handle = new_handle(); return 0; }
cudnnStatus_t cudnnGetStream(cudnnHandle_t handle, cudaStream_t *stream) { *stream = handle->stream; return 0; }
cudnnStatus_t cudnnSetStream(cudnnHandle_t handle, cudaStream_t stream) { handle->stream = stream; return 0; }
size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDA_VERSION; }
const char *cudnnGetErrorString(cudnnStatus_t status) { return "emulated cuDNN"; }
void cudnnGetLastErrorString(char *text, size_t size) { snprintf(text, size, "emulated cuDNN"); }
cudnnStatus_t cudnnBackendDestroyDescriptor(cudnnBackendDescriptor_t descriptor) { free(descriptor); return 0; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType which, int *value) {
    *value = which == MAJOR_VERSION ? CUDNN_MAJOR : which == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
    return 0;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type, cudnnBackendDescriptor_t *descriptor) {
    if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) tally(CUDNN_PLANS); /* for attention, cuDNN compiles each */
    *descriptor = new_handle();
    return 0;
}

/* There is one engine. Every other number is zero, and every other list is empty. */
cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t descriptor, cudnnBackendAttributeName_t name,
                                       cudnnBackendAttributeType_t type, int64_t wanted, int64_t *count, void *values) {
    bool is_engine = name == CUDNN_ATTR_ENGINEHEUR_RESULTS || name == CUDNN_ATTR_ENGINECFG_ENGINE;
    if (count) *count = is_engine || type == CUDNN_TYPE_INT64 || type == CUDNN_TYPE_INT32;
    if (!values || !wanted) return 0;
    if (type == CUDNN_TYPE_INT32) *(int32_t *)values = 0;
    if (type == CUDNN_TYPE_INT64) *(int64_t *)values = name == CUDNN_ATTR_OPERATIONGRAPH_ENGINE_GLOBAL_COUNT;
    return 0;
}
