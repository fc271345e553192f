// The CUDA runtime, and what torch and Ray ask of the driver and of NVML, on host memory. All work is done at once, so
// streams and events are only handles. No kernel runs: operators.py takes their place.
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <sys/mman.h>

#include <atomic>
#include <cstdio>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "cards.h"

namespace {
constexpr int HOST = -1;
struct Block {
  int device;
  size_t bytes;
};
// Never destroyed, as torch frees memory while the process exits.
auto &blocks = *new std::map<void *, Block>;
auto &bytes_in_use = *new std::map<int, size_t>;
std::mutex memory_lock;
thread_local cudaError_t last_error = cudaSuccess;

cudaError_t fail(cudaError_t error) { return last_error = error; }

template <typename T, typename V> cudaError_t answer(T *place, V value) {
  *place = static_cast<T>(value);
  return cudaSuccess;
}

template <typename T> cudaError_t new_handle(T *handle) {
  static std::atomic<uintptr_t> last{4096};
  return answer(handle, reinterpret_cast<T>(last += 8));
}

// Pages are backed only once they are written, so a whole card fits in a small machine.
cudaError_t allocate(void **address, size_t bytes, int device) {
  std::lock_guard held(memory_lock);
  if (!bytes) return answer(address, nullptr);
  if (device != HOST && bytes_in_use[device] + bytes > CARD_BYTES) return fail(cudaErrorMemoryAllocation);
  *address = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  if (*address == MAP_FAILED) return fail(cudaErrorMemoryAllocation);
  blocks[*address] = {device, bytes};
  bytes_in_use[device] += bytes;
  return cudaSuccess;
}

cudaError_t release(void *address) {
  std::lock_guard held(memory_lock);
  if (auto block = blocks.extract(address)) {
    bytes_in_use[block.mapped().device] -= block.mapped().bytes;
    munmap(address, block.mapped().bytes);
  }
  return cudaSuccess;
}
}  // namespace

// A function that ignores its arguments.
#define RETURNS(name, result)                        \
  extern "C" int simulated_##name() __asm__(#name); \
  int simulated_##name() { return result; }
#define SUCCEEDS(name) RETURNS(name, 0)

// An operator that nothing has replaced must not pass for one that ran.
RETURNS(cudaLaunchKernel, fail(cudaErrorNotSupported))
RETURNS(cudaLaunchKernelExC, fail(cudaErrorNotSupported))
RETURNS(__cudaLaunchKernel, fail(cudaErrorNotSupported))

SUCCEEDS(__cudaGetKernel) SUCCEEDS(__cudaPopCallConfiguration) SUCCEEDS(__cudaPushCallConfiguration)
SUCCEEDS(cudaDeviceSynchronize) SUCCEEDS(cudaFuncSetAttribute) SUCCEEDS(cudaHostRegister) SUCCEEDS(cudaHostUnregister)
SUCCEEDS(cudaEventDestroy) SUCCEEDS(cudaEventQuery) SUCCEEDS(cudaEventRecord) SUCCEEDS(cudaEventRecordWithFlags)
SUCCEEDS(cudaEventSynchronize) SUCCEEDS(cudaStreamDestroy) SUCCEEDS(cudaStreamQuery) SUCCEEDS(cudaStreamSynchronize)
SUCCEEDS(cudaStreamWaitEvent) SUCCEEDS(cudaThreadExchangeStreamCaptureMode) SUCCEEDS(cuCtxSetCurrent) SUCCEEDS(cuInit)
SUCCEEDS(nvmlInit) SUCCEEDS(nvmlInit_v2) SUCCEEDS(nvmlInitWithFlags) SUCCEEDS(nvmlShutdown)
// torch looks these up to word its error when memory runs out.
SUCCEEDS(nvmlDeviceGetHandleByPciBusId_v2) SUCCEEDS(nvmlDeviceGetNvLinkRemoteDeviceType)
SUCCEEDS(nvmlDeviceGetNvLinkRemotePciInfo_v2) SUCCEEDS(nvmlSystemGetCudaDriverVersion_v2)

extern "C" {
cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }
cudaError_t cudaDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
cudaError_t cudaRuntimeGetVersion(int *version) { return answer(version, CUDART_VERSION); }

cudaError_t cudaGetDeviceCount(int *count) {
  *count = visible_cards().size();
  return *count ? cudaSuccess : fail(cudaErrorNoDevice);
}
cudaError_t cudaGetDevice(int *device) { return answer(device, current_device); }
cudaError_t cudaSetDevice(int device) {
  return size_t(device) < visible_cards().size() ? answer(&current_device, device) : fail(cudaErrorInvalidDevice);
}
cudaError_t cudaGetDeviceProperties(cudaDeviceProp *card, int device) {
  *card = {};
  std::strcpy(card->name, "Simulated H200");
  card->uuid.bytes[0] = card->pciBusID = visible_cards().at(device);
  card->major = 9;
  card->totalGlobalMem = CARD_BYTES;
  card->multiProcessorCount = 132;
  card->warpSize = card->maxBlocksPerMultiProcessor = 32;
  card->maxThreadsPerBlock = 1024;
  card->maxThreadsPerMultiProcessor = 2048;
  card->sharedMemPerBlock = 49152;
  card->sharedMemPerBlockOptin = 232448;
  card->sharedMemPerMultiprocessor = 233472;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536;
  card->l2CacheSize = 50 << 20;
  card->memoryBusWidth = 6144;
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = 1024;
    card->maxGridSize[axis] = axis ? 65535 : 2147483647;
  }
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int *value, cudaDeviceAttr, int) { return answer(value, 1); }
cudaError_t cudaDeviceCanAccessPeer(int *can, int, int) { return answer(can, 0); }
cudaError_t cudaDeviceGetPCIBusId(char *id, int size, int device) {
  std::snprintf(id, size, "0000:%02x:00.0", visible_cards().at(device));
  return cudaSuccess;
}

cudaError_t cudaMalloc(void **address, size_t bytes) { return allocate(address, bytes, current_device); }
cudaError_t cudaHostAlloc(void **address, size_t bytes, unsigned) { return allocate(address, bytes, HOST); }
cudaError_t cudaFree(void *address) { return release(address); }
cudaError_t cudaFreeHost(void *address) { return release(address); }
cudaError_t cudaMemGetInfo(size_t *free, size_t *total) {  // Other processes' memory is not counted.
  std::lock_guard held(memory_lock);
  *total = CARD_BYTES;
  return answer(free, CARD_BYTES - bytes_in_use[current_device]);
}
cudaError_t cudaMemcpy(void *to, const void *from, size_t bytes, cudaMemcpyKind) {
  std::memmove(to, from, bytes);
  return cudaSuccess;
}
cudaError_t cudaMemcpyAsync(void *to, const void *from, size_t bytes, cudaMemcpyKind kind, cudaStream_t) {
  return cudaMemcpy(to, from, bytes, kind);
}
cudaError_t cudaMemsetAsync(void *to, int value, size_t bytes, cudaStream_t) {
  std::memset(to, value, bytes);
  return cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes *found, const void *) {
  return answer(found, cudaPointerAttributes{});
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t *stream, unsigned) { return new_handle(stream); }
cudaError_t cudaStreamCreateWithPriority(cudaStream_t *stream, unsigned, int) { return new_handle(stream); }
cudaError_t cudaStreamGetPriority(cudaStream_t, int *priority) { return answer(priority, 0); }
cudaError_t cudaDeviceGetStreamPriorityRange(int *least, int *greatest) {
  *least = 0;
  return answer(greatest, -5);
}
cudaError_t cudaStreamIsCapturing(cudaStream_t, cudaStreamCaptureStatus *status) { return answer(status, 0); }
cudaError_t cudaStreamGetCaptureInfo(cudaStream_t, cudaStreamCaptureStatus *status, unsigned long long *, cudaGraph_t *,
                                     const cudaGraphNode_t **, const cudaGraphEdgeData **, size_t *) {
  return answer(status, 0);
}
cudaError_t cudaEventCreate(cudaEvent_t *event) { return new_handle(event); }
cudaError_t cudaEventCreateWithFlags(cudaEvent_t *event, unsigned) { return new_handle(event); }
cudaError_t cudaEventElapsedTime(float *milliseconds, cudaEvent_t, cudaEvent_t) { return answer(milliseconds, 1); }

cudaError_t cudaGetDriverEntryPointByVersion(const char *name, void **function, unsigned, unsigned long long,
                                             cudaDriverEntryPointQueryResult *status) {
  int (*unsupported)() = [] { return int(cudaErrorNotSupported); };
  *function = dlsym(RTLD_DEFAULT, name) ?: reinterpret_cast<void *>(unsupported);
  return status ? answer(status, cudaDriverEntryPointSuccess) : cudaSuccess;
}
int cuDriverGetVersion(int *version) { return answer(version, CUDART_VERSION); }
int cuCtxGetCurrent(uintptr_t *context) { return answer(context, 8); }
int cuDevicePrimaryCtxGetState(int, unsigned *flags, int *is_active) {
  *flags = 0;
  return answer(is_active, 1);
}

int nvmlDeviceGetCount_v2(unsigned *count) { return answer(count, card_count()); }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, uintptr_t *handle) { return answer(handle, index + 1); }
int nvmlDeviceGetComputeRunningProcesses(uintptr_t, unsigned *count, void *) { return answer(count, 0); }
int nvmlDeviceGetName(uintptr_t, char *name, unsigned size) { return std::snprintf(name, size, "Simulated H200") < 0; }
}
