// The little of CUDA that all back ends need. NVIDIA's driver is loaded on first use, so a program
// that links this still starts without one.
#ifndef TORCH_ARTIFACTS_GPU_H_
#define TORCH_ARTIFACTS_GPU_H_

#include <cstddef>
#include <memory>
#include <vector>

namespace torch_artifacts::gpu {

// Of each visible GPU, such as 86. Throws LoadError if there is none.
std::vector<int> architectures();

// The calling thread's, or 0 if it has none yet.
int current_device();

// Makes a GPU the calling thread's current one, also for the CUDA runtime and libtorch.
class DeviceScope {
 public:
  explicit DeviceScope(int device);
  DeviceScope(const DeviceScope&) = delete;
  DeviceScope& operator=(const DeviceScope&) = delete;
  ~DeviceScope();

  // Waits for all of the GPU's streams. Throws if any of their work failed.
  void synchronize() const;
};

std::shared_ptr<void> allocate(int device, size_t bytes);

// Between that GPU and the host, another GPU or itself. It is over when this returns.
void copy(int device, void* to, const void* from, size_t bytes);

}  // namespace torch_artifacts::gpu

#endif  // TORCH_ARTIFACTS_GPU_H_
