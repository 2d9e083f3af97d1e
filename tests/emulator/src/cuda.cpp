// The CUDA runtime and driver calls that must give an answer. Those that need not are in noop.txt.
#include "nogpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

using namespace nogpu;

namespace {

constexpr int HOST = -1;
struct Region { size_t bytes; int device; };
std::mutex regions_mutex;
auto& regions() { static auto& all = *new std::map<const char*, Region>; return all; }

thread_local cudaError_t last_error = cudaSuccess;
cudaError_t fail(cudaError_t error) { return last_error = error; }
template <class T, class V> cudaError_t give(T* out, V value) { *out = T(value); return cudaSuccess; }
template <class T, class V> CUresult cu_give(T* out, V value) { *out = T(value); return CUDA_SUCCESS; }
bool exists(int device) { return device >= 0 && device < int(visible_cards().size()); }
uintptr_t new_handle() { static std::atomic<uintptr_t> next = 0x1000; return next += 16; }
size_t rounded(size_t bytes) { return (bytes + 2 * MiB - 1) / (2 * MiB) * (2 * MiB); }  // a card's page size

void* remember(void* start, size_t bytes, int device) {
  std::lock_guard threads(regions_mutex);
  regions()[(char*)start] = {bytes, device};
  return start;
}

Region forget(void* start) {
  std::lock_guard threads(regions_mutex);
  auto node = regions().extract((char*)start);
  return node ? node.mapped() : Region{0, HOST};
}

cudaError_t wait_for(Mark goal) {
  block_until([&] { return reached(goal); });
  return cudaSuccess;
}

// Loaded from here, not from sitecustomize, which the program under test may want for itself.
void load_small_ops() {
  static std::once_flag once;
  std::call_once(once, [] {
    if (setting("NOGPU_SMALL_OPS", 1) && dlopen("libtorch_cuda.so", RTLD_LAZY | RTLD_NOLOAD) &&
        !dlopen("libnogpu_torch.so", RTLD_NOW))
      fprintf(stderr, "nogpu: %s\n", dlerror()), abort();
  });
}

cudaDeviceProp a100(int card) {
  cudaDeviceProp p{};
  strcpy(p.name, CARD_NAME);
  p.uuid.bytes[0] = p.pciBusID = card + 1;
  p.major = 8;
  p.totalGlobalMem = capacity();
  p.multiProcessorCount = 108;
  p.warpSize = 32;
  p.maxThreadsPerBlock = p.maxThreadsDim[0] = p.maxThreadsDim[1] = 1024;
  p.maxThreadsDim[2] = 64;
  p.maxGridSize[0] = INT32_MAX;
  p.maxGridSize[1] = p.maxGridSize[2] = 65535;
  p.maxThreadsPerMultiProcessor = 2048;
  p.maxBlocksPerMultiProcessor = 32;
  p.regsPerBlock = p.regsPerMultiprocessor = p.totalConstMem = 65536;
  p.sharedMemPerBlock = 48 << 10;
  p.sharedMemPerBlockOptin = 163 << 10;
  p.sharedMemPerMultiprocessor = 164 << 10;
  p.l2CacheSize = 40 * MiB;
  p.memoryBusWidth = 5120;
  p.unifiedAddressing = p.cooperativeLaunch = p.concurrentKernels = p.managedMemory = 1;
  return p;
}

int attribute(int which) {  // the runtime and the driver number these alike
  static const cudaDeviceProp p = a100(0);
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return p.major;
    case cudaDevAttrMultiProcessorCount: return p.multiProcessorCount;
    case cudaDevAttrWarpSize: return p.warpSize;
    case cudaDevAttrMaxThreadsPerBlock: return p.maxThreadsPerBlock;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return p.maxThreadsPerMultiProcessor;
    case cudaDevAttrMaxGridDimX: return p.maxGridSize[0];
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return p.maxGridSize[1];
    case cudaDevAttrMaxRegistersPerBlock: return p.regsPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlock: return p.sharedMemPerBlock;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return p.sharedMemPerBlockOptin;
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return p.sharedMemPerMultiprocessor;
    case CU_DEVICE_ATTRIBUTE_VIRTUAL_MEMORY_MANAGEMENT_SUPPORTED: return 1;
    default: return 0;
  }
}

CUresult unsupported() { return CUDA_ERROR_NOT_SUPPORTED; }

}  // namespace

// Devices and errors
API cudaError_t cudaGetDeviceCount(int* count) { return (*count = visible_cards().size()) ? cudaSuccess : fail(cudaErrorNoDevice); }
API cudaError_t cudaGetDevice(int* device) { return give(device, current_device()); }
API cudaError_t cudaSetDevice(int device) {
  if (!exists(device)) return fail(cudaErrorInvalidDevice);
  current_device() = device;
  return has_context(device) || charge(device, 0) ? cudaSuccess : fail(cudaErrorMemoryAllocation);
}
API cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  return exists(device) ? give(out, a100(visible_cards()[device])) : fail(cudaErrorInvalidDevice);
}
API cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr which, int) { return give(value, attribute(which)); }
API cudaError_t cudaDeviceGetPCIBusId(char* out, int size, int device) {
  snprintf(out, size, "%s", card_bus_id(visible_cards().at(device)).c_str());
  return cudaSuccess;
}
API cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return give(can, 1); }
API cudaError_t cudaDriverGetVersion(int* version) { return give(version, CUDART_VERSION); }
API cudaError_t cudaRuntimeGetVersion(int* version) { return give(version, CUDART_VERSION); }
API cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
API cudaError_t cudaPeekAtLastError() { return last_error; }

// Memory
API cudaError_t cudaMalloc(void** out, size_t bytes) {
  load_small_ops();
  if (!charge(current_device(), bytes = rounded(bytes))) return fail(cudaErrorMemoryAllocation);
  return give(out, bytes ? remember(map_lazy(bytes), bytes, current_device()) : nullptr);
}
API cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  return give(out, bytes ? remember(map_lazy(bytes), bytes, HOST) : nullptr);
}
API cudaError_t cudaMallocManaged(void** out, size_t bytes, unsigned) { return cudaHostAlloc(out, bytes, 0); }
API cudaError_t cudaFree(void* start) {
  auto [bytes, device] = forget(start);
  if (bytes) munmap(start, bytes);
  if (device != HOST) refund(device, bytes);
  return cudaSuccess;
}
API cudaError_t cudaFreeHost(void* start) { return cudaFree(start); }
API cudaError_t cudaHostRegister(void* start, size_t bytes, unsigned) { remember(start, bytes, HOST); return cudaSuccess; }
API cudaError_t cudaHostUnregister(void* start) { forget(start); return cudaSuccess; }
API cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  if (!charge(current_device(), 0)) return fail(cudaErrorMemoryAllocation);
  *total = capacity();
  return give(free, capacity() - used(visible_cards()[current_device()]));
}
API cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  std::lock_guard threads(regions_mutex);
  *out = {};
  auto at = regions().upper_bound((char*)pointer);
  if (at == regions().begin() || (--at, pointer >= at->first + at->second.bytes)) return cudaSuccess;
  out->type = at->second.device == HOST ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
  out->device = std::max(at->second.device, 0);
  out->devicePointer = (void*)pointer;
  return cudaSuccess;
}
API cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind, cudaStream_t) {
  move_bytes(to, from, bytes);
  return cudaSuccess;
}
API cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind) { move_bytes(to, from, bytes); return wait_for(mark()); }
API cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes, cudaStream_t) { move_bytes(to, from, bytes); return cudaSuccess; }
API cudaError_t cudaMemcpy2DAsync(void* to, size_t to_pitch, const void* from, size_t from_pitch, size_t width, size_t height, cudaMemcpyKind, cudaStream_t) {
  for (size_t row = 0; row < height && width * height <= real_bytes(); row++)
    move_bytes((char*)to + row * to_pitch, (char*)from + row * from_pitch, width);
  return cudaSuccess;
}
API cudaError_t cudaMemset(void* to, int value, size_t bytes) { fill_bytes(to, value, bytes); return cudaSuccess; }
API cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t) { return cudaMemset(to, value, bytes); }

// Streams and events
API cudaError_t cudaStreamCreate(cudaStream_t* out) { return give(out, new_handle()); }
API cudaError_t cudaStreamCreateWithFlags(cudaStream_t* out, unsigned) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamCreateWithPriority(cudaStream_t* out, unsigned, int) { return cudaStreamCreate(out); }
API cudaError_t cudaStreamGetPriority(cudaStream_t, int* priority) { return give(priority, 0); }
API cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) { *least = 0; return give(greatest, -5); }
API cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus* status) { return give(status, cudaStreamCaptureStatusNone); }
API cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, cudaStreamCaptureStatus* status, unsigned long long*, cudaGraph_t*,
                                         const cudaGraphNode_t**, const cudaGraphEdgeData**, size_t*) { return cudaStreamIsCapturing(stream, status); }
API cudaError_t cudaStreamQuery(cudaStream_t) { return reached(mark()) ? cudaSuccess : cudaErrorNotReady; }
API cudaError_t cudaStreamSynchronize(cudaStream_t) { return wait_for(mark()); }
API cudaError_t cudaDeviceSynchronize() { return wait_for(mark()); }
API cudaError_t cudaEventCreate(cudaEvent_t* out) { return give(out, new Mark{}); }
API cudaError_t cudaEventCreateWithFlags(cudaEvent_t* out, unsigned) { return cudaEventCreate(out); }
API cudaError_t cudaEventDestroy(cudaEvent_t event) { delete (Mark*)event; return cudaSuccess; }
API cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t) { return give((Mark*)event, mark()); }
API cudaError_t cudaEventRecordWithFlags(cudaEvent_t event, cudaStream_t stream, unsigned) { return cudaEventRecord(event, stream); }
API cudaError_t cudaEventQuery(cudaEvent_t event) { return reached(*(Mark*)event) ? cudaSuccess : cudaErrorNotReady; }
API cudaError_t cudaEventSynchronize(cudaEvent_t event) { return wait_for(*(Mark*)event); }
API cudaError_t cudaEventElapsedTime(float* ms, cudaEvent_t from, cudaEvent_t to) { return give(ms, 1e3 * (((Mark*)to)->time - ((Mark*)from)->time)); }

// Kernels never run, but host code sizes its launches and scratch space from these.
API cudaError_t cudaFuncGetAttributes(cudaFuncAttributes* out, const void*) {
  *out = {};
  out->ptxVersion = out->binaryVersion = 80;
  out->numRegs = 32;
  return give(&out->maxThreadsPerBlock, 1024);
}
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void*, int, size_t) { return give(blocks, 2); }
API cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(int* blocks, const void*, int, size_t, unsigned) { return give(blocks, 2); }
API void** __cudaRegisterFatBinary(void*) { static void* module; return &module; }

// The driver. torch asks for all its entry points at once, so missing ones fail only when called.
API cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** out, unsigned, unsigned long long, cudaDriverEntryPointQueryResult* status) {
  void* found = dlsym(RTLD_DEFAULT, name);
  if (status) *status = cudaDriverEntryPointSuccess;
  return give(out, found ? found : (void*)unsupported);
}
API CUresult cuGetErrorString(CUresult error, const char** text) { return cu_give(text, error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "not supported by nogpu"); }
API CUresult cuDriverGetVersion(int* version) { return cu_give(version, CUDA_VERSION); }
API CUresult cuDeviceGetCount(int* count) { return cu_give(count, visible_cards().size()); }
API CUresult cuDeviceGet(CUdevice* out, int device) { return cu_give(out, device); }
API CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute which, CUdevice) { return cu_give(value, attribute(which)); }
API CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* active) { *flags = 0; return cu_give(active, has_context(device)); }
API CUresult cuDevicePrimaryCtxRetain(CUcontext* out, CUdevice device) { charge(device, 0); return cu_give(out, device + 1L); }
API CUresult cuCtxGetCurrent(CUcontext* out) { return cu_give(out, current_device() + 1L); }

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
API CUresult cuPointerGetAttribute(void* out, CUpointer_attribute which, CUdeviceptr pointer) {
  return which == CU_POINTER_ATTRIBUTE_DEVICE_POINTER ? cu_give((CUdeviceptr*)out, pointer) : unsupported();
}

// Virtual memory, for expandable_segments:True. Capacity is charged for handles, not for addresses.
API CUresult cuMemGetAllocationGranularity(size_t* out, const CUmemAllocationProp*, CUmemAllocationGranularity_flags) { return cu_give(out, rounded(1)); }
API CUresult cuMemAddressReserve(CUdeviceptr* out, size_t bytes, size_t, CUdeviceptr, unsigned long long) {
  load_small_ops();
  return cu_give(out, remember(map_lazy(bytes), bytes, current_device()));
}
API CUresult cuMemAddressFree(CUdeviceptr start, size_t bytes) { forget((void*)start); munmap((void*)start, bytes); return CUDA_SUCCESS; }
API CUresult cuMemCreate(CUmemGenericAllocationHandle* out, size_t bytes, const CUmemAllocationProp* where, unsigned long long) {
  return charge(where->location.id, bytes) ? cu_give(out, new Region{bytes, where->location.id}) : CUDA_ERROR_OUT_OF_MEMORY;
}
API CUresult cuMemRelease(CUmemGenericAllocationHandle handle) {
  auto* region = (Region*)handle;
  refund(region->device, region->bytes);
  delete region;
  return CUDA_SUCCESS;
}
API CUresult cuMemUnmap(CUdeviceptr start, size_t bytes) { madvise((void*)start, bytes, MADV_DONTNEED); return CUDA_SUCCESS; }
API CUresult cuMemAlloc(CUdeviceptr* out, size_t bytes) { return CUresult(cudaMalloc((void**)out, bytes)); }
API CUresult cuMemGetInfo(size_t* free, size_t* total) { return CUresult(cudaMemGetInfo(free, total)); }
