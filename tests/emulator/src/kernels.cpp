// Kernels are counted, and never run.
#include "runtime.h"

using namespace nogpu;

int& nogpu::launches() {
  thread_local int count = 0;
  return count;
}

static cudaError_t launch() {
  launches()++;
  enqueue_seconds(pace::LAUNCH);
  return cudaSuccess;
}
API cudaError_t cudaLaunchKernel(const void*, dim3, dim3, void**, size_t, cudaStream_t) { return launch(); }
API cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t*, const void*, void**) { return launch(); }
API cudaError_t __cudaLaunchKernel() { return launch(); }

// Host code sizes its launches and scratch space from these.
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 80;
  out->numRegs = 32;
  return give(&out->maxThreadsPerBlock, 1024);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) {
  return give(blocks, 2);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t,
                                                                       unsigned) {
  return give(blocks, 2);
}
API void** __cudaRegisterFatBinary(void*) {
  static void* module;
  return &module;
}

// Triton, which compiles its kernels for real. Liger and TRL's loss use it, and so do a few of torch's own ops.
API CUresult cuCtxGetDevice(CUdevice* out) { return cu_give(out, current_device()); }
API CUresult cuCtxGetLimit(size_t* limit, CUlimit) { return cu_give(limit, 0); }
API CUresult cuModuleLoadData(CUmodule* out, const void*) { return cu_give(out, new_handle()); }
API CUresult cuModuleGetFunction(CUfunction* out, CUmodule, const char* name) {
  fprintf(stderr, "nogpu: kernel %s will not run; its results are garbage\n", name);
  return cu_give(out, new_handle());
}
API CUresult cuFuncGetAttribute(int* value, CUfunction_attribute which, CUfunction) {
  return cu_give(value, which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : 0);
}
