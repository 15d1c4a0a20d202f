// The few CUDA functions that all back ends need. NVIDIA's driver is loaded on first use, so a
// program that links this still starts without one.
#pragma once

#include <cstddef>
#include <memory>
#include <vector>

namespace torch_artifacts::gpu {

// Returns each visible GPU's architecture, such as 86. Throws LoadError if there is none.
std::vector<int> architectures();

// Returns the calling thread's current GPU, or 0 if it has none yet.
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

// Copies synchronously between that GPU and the host, another GPU or itself.
void copy(int device, void* to, const void* from, size_t bytes);

}  // namespace torch_artifacts::gpu
