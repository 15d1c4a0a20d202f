// Stands in for NVIDIA's driver and CUDA runtime, as far as TVM and our C++ runtime use them.
// It has two GPUs. A kernel runs on the CPU, from the library that SIMULATED_KERNELS names.
//
// A GPU's memory can be touched only by a copy, or by a kernel on that GPU. Anything else crashes.

#include <dlfcn.h>
#include <sys/mman.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <mutex>
#include <string>
#include <vector>

namespace {

constexpr int kGpus = 2, kArchitectures[kGpus] = {86, 89};
constexpr int kInvalidValue = 1, kOutOfMemory = 2, kInvalidImage = 200, kNoContext = 201;
constexpr size_t kCapacity = size_t{1} << 32, kAlignment = 256;
constexpr uint32_t kFatBinary = 0xBA55ED50;

struct Gpu {
  char* memory = static_cast<char*>(
      mmap(nullptr, kCapacity, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0));
  size_t used = 0;
};

Gpu gpus[kGpus];
std::recursive_mutex mutex;
thread_local std::vector<Gpu*> contexts{nullptr};

Gpu& current() { return contexts.back() ? *contexts.back() : gpus[0]; }

class Access {
 public:
  explicit Access(Gpu& gpu) : gpu_(gpu) { mprotect(gpu.memory, kCapacity, PROT_READ | PROT_WRITE); }
  ~Access() { mprotect(gpu_.memory, kCapacity, PROT_NONE); }

 private:
  const std::lock_guard<std::recursive_mutex> lock_{mutex};
  Gpu& gpu_;
};

struct LaunchConfig {
  unsigned grid[3], block[3];
};

}  // namespace

extern "C" {

int cuInit(unsigned) { return 0; }
int cuDeviceGetCount(int* count) { return *count = kGpus, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  constexpr int kMajor = 75;
  return *value = attribute == kMajor ? kArchitectures[device] / 10 : kArchitectures[device] % 10,
         0;
}

int cuGetErrorName(int, const char** text) { return *text = "a simulated error", 0; }
int cuGetErrorString(int status, const char** text) { return cuGetErrorName(status, text); }
int cuDevicePrimaryCtxRetain(Gpu** context, int device) { return *context = &gpus[device], 0; }
int cuCtxPushCurrent_v2(Gpu* context) { return contexts.push_back(context), 0; }
int cuCtxPopCurrent_v2(Gpu** context) { return *context = contexts.back(), contexts.pop_back(), 0; }
int cuCtxGetDevice(int* device) {
  return *device = &current() - gpus, contexts.back() ? 0 : kNoContext;
}
int cuCtxSynchronize() { return 0; }

int cuMemAlloc_v2(void** data, size_t bytes) {
  Gpu& gpu = current();
  const Access access(gpu);
  if (gpu.used + bytes > kCapacity) return kOutOfMemory;
  // These bytes are NaN in every float type, which exposes reads of uninitialized memory.
  *data = std::memset(gpu.memory + gpu.used, 0xFF, bytes + kAlignment);
  gpu.used += (bytes / kAlignment + 2) * kAlignment;
  return 0;
}

int cuMemFree_v2(void*) { return 0; }

int cuMemcpy(void* to, const void* from, size_t bytes) {
  const Access first(gpus[0]), second(gpus[1]);
  std::memcpy(to, from, bytes);
  return 0;
}

int cuModuleLoadData(void** module, const uint32_t* image) {
  *module = dlopen(std::getenv("SIMULATED_KERNELS"), RTLD_NOW);
  return *module && *image == kFatBinary ? 0 : kInvalidImage;
}

int cuModuleGetFunction(void** function, void* module, const char* name) {
  *function = dlsym(module, (std::string("launch_") + name).c_str());
  return *function ? 0 : kInvalidValue;
}

int cuLaunchKernelEx(const LaunchConfig* config, void (*launch)(unsigned, unsigned, void**),
                     void** arguments, void**) {
  if (!config->grid[0] || !config->block[0] || config->block[0] > 1024) return kInvalidValue;
  const Access access(current());
  launch(config->grid[0], config->block[0], arguments);
  return 0;
}

int cuModuleUnload(void*) { return 0; }
// TVM's library links against these, but never calls them here.
int cuDeviceGetName() { std::abort(); }
int cuFuncSetAttribute() { std::abort(); }
int cuTensorMapEncodeTiled() { std::abort(); }

int cudaSetDevice(int device) { return contexts.back() = &gpus[device], 0; }
int cudaGetDevice(int* device) { return *device = &current() - gpus, 0; }
int cudaMalloc(void** data, size_t bytes) { return cuMemAlloc_v2(data, bytes); }
int cudaFree(void*) { return 0; }
int cudaMemGetInfo(size_t* free, size_t* total) { return *free = *total = kCapacity, 0; }
int cudaPeekAtLastError() { return 0; }
int cudaMemcpyAsync(void* to, const void* from, size_t bytes) { return cuMemcpy(to, from, bytes); }
int cudaStreamSynchronize(void*) { return 0; }

}  // extern "C"
