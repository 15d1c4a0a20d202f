#include "torch_artifacts/gpu.h"

#include <dlfcn.h>

#include <algorithm>
#include <map>
#include <mutex>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts::gpu {
namespace {

constexpr int kMajor = 75, kMinor = 76;  // Of the compute capability, as attributes of a device.

void* driver() {
  static void* const library = [] {
    if (void* opened = dlopen("libcuda.so.1", RTLD_NOW)) return opened;
    throw LoadError(concat("NVIDIA's driver is missing (", dlerror(),
                           "). Use a machine with a GPU and its driver, and give any container "
                           "access to them."));
  }();
  return library;
}

// The arguments must have the sizes that cuda.h declares. Handles and device addresses are 64 bits.
template <typename... Arguments>
int try_call(const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(driver(), name));
  if (!function) throw LoadError(concat("NVIDIA's driver lacks ", name, ". Upgrade it."));
  return function(arguments...);
}

std::string describe(int status) {
  const char* text = nullptr;
  try_call("cuGetErrorString", status, &text);
  return concat(text ? text : "an unknown error", " (error ", status, ")");
}

template <typename... Arguments>
void call(const char* name, Arguments... arguments) {
  if (const int status = try_call(name, arguments...)) {
    throw std::runtime_error(concat(name, " failed: ", describe(status)));
  }
}

void initialize() {
  if (const int status = try_call("cuInit", 0u)) {
    throw LoadError(concat("NVIDIA's driver offers no GPU: ", describe(status),
                           ". Check nvidia-smi and CUDA_VISIBLE_DEVICES."));
  }
}

int handle_of(int device) {
  int handle;
  call("cuDeviceGet", &handle, device);
  return handle;
}

// The one that the CUDA runtime uses. It is kept for good.
void* primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, void*>;
  const std::lock_guard lock(mutex);
  void*& context = contexts[device];
  if (!context) {
    initialize();
    call("cuDevicePrimaryCtxRetain", &context, handle_of(device));
  }
  return context;
}

}  // namespace

std::vector<int> architectures() {
  initialize();
  int count;
  call("cuDeviceGetCount", &count);
  std::vector<int> found;
  for (int device = 0; device < count; ++device) {
    int major, minor;
    call("cuDeviceGetAttribute", &major, kMajor, handle_of(device));
    call("cuDeviceGetAttribute", &minor, kMinor, handle_of(device));
    found.push_back(10 * major + minor);
  }
  return found;
}

int current_device() {
  int device;
  return try_call("cuCtxGetDevice", &device) ? 0 : device;
}

DeviceScope::DeviceScope(int device) { call("cuCtxPushCurrent_v2", primary_context(device)); }

DeviceScope::~DeviceScope() {
  void* popped;
  try_call("cuCtxPopCurrent_v2", &popped);
}

void DeviceScope::synchronize() const { call("cuCtxSynchronize"); }

std::shared_ptr<void> allocate(int device, size_t bytes) {
  const DeviceScope scope(device);
  void* data;
  call("cuMemAlloc_v2", &data, std::max<size_t>(bytes, 1));
  return {data, [context = primary_context(device)](void* data) {
            // This fails once the process is exiting, which frees it too.
            if (try_call("cuCtxPushCurrent_v2", context)) return;
            try_call("cuMemFree_v2", data);
            try_call("cuCtxPopCurrent_v2", &data);
          }};
}

void copy(int device, void* to, const void* from, size_t bytes) {
  const DeviceScope scope(device);
  call("cuMemcpy", to, from, bytes);
  scope.synchronize();
}

}  // namespace torch_artifacts::gpu
