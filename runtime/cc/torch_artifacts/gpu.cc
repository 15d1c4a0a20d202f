#include "torch_artifacts/gpu.h"

#include <dlfcn.h>

#include <algorithm>
#include <atomic>
#include <map>
#include <mutex>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts::gpu {
namespace {

constexpr int kMajor = 75, kMinor = 76;  // The driver's attribute ids for the compute capability.

void* driver() {
  static void* const library = [] {
    if (void* opened = dlopen("libcuda.so.1", RTLD_NOW)) return opened;
    throw LoadError(concat("NVIDIA's driver is missing (", dlerror(),
                           "). Use a machine with a GPU and its driver, and give any container "
                           "access to them."));
  }();
  return library;
}

std::string describe(int status);

// A function of the driver, which is looked up at its first call.
class Function {
 public:
  explicit constexpr Function(const char* name) : name_(name) {}

  // Calls it and returns its status. The arguments must have the sizes that cuda.h declares.
  // Handles and device addresses are 64 bits.
  template <typename... Arguments>
  int try_call(Arguments... arguments) const {
    if (!address_) address_ = dlsym(driver(), name_);
    if (!address_) throw LoadError(concat("NVIDIA's driver lacks ", name_, ". Upgrade it."));
    return reinterpret_cast<int (*)(Arguments...)>(address_.load())(arguments...);
  }

  template <typename... Arguments>
  void operator()(Arguments... arguments) const {
    if (const int status = try_call(arguments...)) {
      throw std::runtime_error(concat(name_, " failed: ", describe(status)));
    }
  }

 private:
  const char* name_;
  mutable std::atomic<void*> address_ = nullptr;
};

const Function cuCtxGetDevice("cuCtxGetDevice");
const Function cuCtxPopCurrent("cuCtxPopCurrent_v2");
const Function cuCtxPushCurrent("cuCtxPushCurrent_v2");
const Function cuCtxSynchronize("cuCtxSynchronize");
const Function cuDeviceGet("cuDeviceGet");
const Function cuDeviceGetAttribute("cuDeviceGetAttribute");
const Function cuDeviceGetCount("cuDeviceGetCount");
const Function cuDevicePrimaryCtxRetain("cuDevicePrimaryCtxRetain");
const Function cuGetErrorString("cuGetErrorString");
const Function cuInit("cuInit");
const Function cuMemAlloc("cuMemAlloc_v2");
const Function cuMemFree("cuMemFree_v2");
const Function cuMemcpy("cuMemcpy");

std::string describe(int status) {
  const char* text = nullptr;
  cuGetErrorString.try_call(status, &text);
  return concat(text ? text : "an unknown error", " (error ", status, ")");
}

void initialize() {
  if (const int status = cuInit.try_call(0u)) {
    throw LoadError(concat("NVIDIA's driver offers no GPU: ", describe(status),
                           ". Check nvidia-smi and CUDA_VISIBLE_DEVICES."));
  }
}

int handle_of(int device) {
  int handle;
  cuDeviceGet(&handle, device);
  return handle;
}

// Returns the context that the CUDA runtime uses too. It is never released.
void* primary_context(int device) {
  static std::mutex mutex;
  static auto& contexts = *new std::map<int, void*>;
  const std::lock_guard lock(mutex);
  void*& context = contexts[device];
  if (!context) {
    initialize();
    cuDevicePrimaryCtxRetain(&context, handle_of(device));
  }
  return context;
}

}  // namespace

std::vector<int> architectures() {
  initialize();
  int count;
  cuDeviceGetCount(&count);
  std::vector<int> found;
  for (int device = 0; device < count; ++device) {
    int major, minor;
    cuDeviceGetAttribute(&major, kMajor, handle_of(device));
    cuDeviceGetAttribute(&minor, kMinor, handle_of(device));
    found.push_back(10 * major + minor);
  }
  return found;
}

int current_device() {
  int device;
  return cuCtxGetDevice.try_call(&device) ? 0 : device;
}

DeviceScope::DeviceScope(int device) { cuCtxPushCurrent(primary_context(device)); }

DeviceScope::~DeviceScope() {
  void* popped;
  cuCtxPopCurrent.try_call(&popped);
}

void DeviceScope::synchronize() const { cuCtxSynchronize(); }

std::shared_ptr<void> allocate(int device, size_t bytes) {
  const DeviceScope scope(device);
  void* data;
  cuMemAlloc(&data, std::max<size_t>(bytes, 1));
  return {data, [context = primary_context(device)](void* data) {
            // This fails once the process is exiting, which frees it too.
            if (cuCtxPushCurrent.try_call(context)) return;
            cuMemFree.try_call(data);
            cuCtxPopCurrent.try_call(&data);
          }};
}

void copy(int device, void* to, const void* from, size_t bytes) {
  const DeviceScope scope(device);
  cuMemcpy(to, from, bytes);
  scope.synchronize();
}

}  // namespace torch_artifacts::gpu
