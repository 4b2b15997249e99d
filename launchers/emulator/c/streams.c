/* Streams, events and CUDA graphs. All work is done when it is asked for, so nothing is ever waited for.
   But waits are counted, and as in CUDA, a wait for work that is being captured into a graph is an error. */
#include "emulator.h"

/* Autotuners repeat a kernel until a budget of time is spent. With this time for every span, they soon stop. */
#define SPAN_MILLISECONDS 5

/* Each capture has a number. A stream or an event holds that of the last one that it took part in. */
typedef unsigned long long Capture;
struct CUstream_st { Capture capture; };
struct CUevent_st { Capture capture; };
static Capture captures, open_capture;

static bool is_open(Capture capture) { return capture && capture == open_capture; }
static bool is_default(cudaStream_t stream) { return (uintptr_t)stream <= (uintptr_t)cudaStreamPerThread; }
static bool is_capturing(cudaStream_t stream) { return !is_default(stream) && is_open(stream->capture); }

static cudaError_t wait_for(bool is_captured) {
    if (is_captured) return emulator_fail(cudaErrorStreamCaptureUnsupported);
    tally(WAITS);
    return cudaSuccess;
}

cudaError_t emulator_wait(void) {
    emulator_log("synchronize device\n");
    return wait_for(open_capture);
}

cudaError_t cudaDeviceSynchronize(void) { return emulator_use_device() ?: emulator_wait(); }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
    emulator_log("synchronize %lu\n", STREAM(stream));
    return wait_for(is_capturing(stream));
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) {
    emulator_log("synchronize %p\n", event);
    return wait_for(is_open(event->capture));
}

/* ---- Streams ---- */

cudaError_t cudaStreamCreate(cudaStream_t *stream) { *stream = new_handle(); return emulator_use_device(); }
cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned flags) { return cudaStreamCreate(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t stream, int *priority) { *priority = 0; return 0; }
cudaError_t cudaLaunchHostFunc(cudaStream_t stream, cudaHostFn_t function, void *data) { function(data); return 0; }

cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned flags, int priority) {
    return cudaStreamCreate(stream);
}

cudaError_t cudaStreamAddCallback(cudaStream_t stream, cudaStreamCallback_t function, void *data, unsigned flags) {
    function(stream, cudaSuccess, data);
    return 0;
}

cudaError_t cudaStreamWaitEvent(cudaStream_t stream, cudaEvent_t event, unsigned flags) {
    emulator_log("wait %lu %p\n", STREAM(stream), event);
    if (event && is_open(event->capture) && !is_default(stream)) stream->capture = open_capture;
    return 0;
}

/* ---- Events ---- */

cudaError_t cudaEventCreate(cudaEvent_t *event) { *event = new_handle(); return emulator_use_device(); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned flags) { return cudaEventCreate(event); }
cudaError_t cudaEventDestroy(cudaEvent_t event) { free(event); return 0; }
cudaError_t cudaEventElapsedTime(float *time, cudaEvent_t from, cudaEvent_t to) { *time = SPAN_MILLISECONDS; return 0; }

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
    emulator_log("record %lu %p\n", STREAM(stream), event);
    event->capture = is_capturing(stream) ? open_capture : 0;
    return 0;
}

cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned flags) {
    return cudaEventRecord(event, stream);
}

/* ---- Graphs. A graph is the number of its capture, and replaying it does nothing. ---- */

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode) {
    if (is_default(stream)) return emulator_fail(cudaErrorStreamCaptureUnsupported);
    stream->capture = open_capture = ++captures;
    return 0;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t *graph) {
    *graph = (cudaGraph_t)open_capture;
    open_capture = 0;
    return 0;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus *status) {
    *status = is_capturing(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
    return 0;
}

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus *status, Capture *id,
                                     cudaGraph_t *graph, const cudaGraphNode_t **nodes,
#if CUDA_VERSION >= 13000
                                     const cudaGraphEdgeData **edges,
#endif
                                     size_t *count) {
    if (id) *id = open_capture;
    if (graph) *graph = (cudaGraph_t)open_capture;
    if (count) *count = 0;
    return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t *nodes, size_t *count) { *count = 1; return 0; }
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { tally(GRAPH_LAUNCHES); return 0; }

cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t *made, cudaGraph_t graph, unsigned long long flags) {
    *made = new_handle();
    return 0;
}
