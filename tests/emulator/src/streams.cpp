// CUDA's streams and events, all on one queue.
#include "runtime.h"

using namespace nogpu;

API cudaError_t cudaStreamCreate(cudaStream_t* out) { return give(out, new_handle()); }
API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0;
  return give(greatest, -5);
}
API cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) {
  return give(status, cudaStreamCaptureStatusNone);
}
API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*,
                                         cudaGraph_t*, const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) {
  return cudaStreamIsCapturing(stream, status);
}
API cudaError_t cudaStreamQuery(cudaStream_t) { return reached(mark()) ? cudaSuccess : cudaErrorNotReady; }
API cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for(mark()); }
API cudaError_t cudaDeviceSynchronize() { return wait_for(mark()); }
API cudaError_t cudaEventCreate(cudaEvent_t* out) { return give(out, new Mark{}); }
API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }
API cudaError_t cudaEventDestroy(cudaEvent_t event) {
  delete (Mark*)event;
  return cudaSuccess;
}
API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return give((Mark*)event, mark()); }
API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) {
  return cudaEventRecord(event, stream);
}
API cudaError_t cudaEventQuery(cudaEvent_t event) { return reached(*(Mark*)event) ? cudaSuccess : cudaErrorNotReady; }
API cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(*(Mark*)event); }
API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) {
  return give(ms, 1e3 * (((Mark*)to)->time - ((Mark*)from)->time));
}
