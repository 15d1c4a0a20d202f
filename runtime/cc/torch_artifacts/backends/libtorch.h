// What back ends that run on libtorch share.
#ifndef TORCH_ARTIFACTS_BACKENDS_LIBTORCH_H_
#define TORCH_ARTIFACTS_BACKENDS_LIBTORCH_H_

#include <ATen/DLConvertor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <pthread.h>

#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/tensor.h"

// From libgomp and libtorch_cpu, whose wheel has no headers for them.
extern "C" void omp_set_num_threads(int threads) noexcept;
extern "C" int omp_pause_resource_all(int kind) noexcept;
extern "C" int MKL_Set_Num_Threads_Local(int threads);

namespace torch_artifacts {

// A forked child would wait for OpenMP's worker threads, which it does not have. This ends them,
// and both processes start new ones when they next need them.
inline const int kOpenMpPausesAtFork =
    pthread_atfork([] { omp_pause_resource_all(/*omp_pause_hard*/ 2); }, nullptr, nullptr);

using NamedTensors = std::map<std::string, at::Tensor>;

inline NamedTensors copies(NamedTensors tensors) {
  for (auto& [name, tensor] : tensors) tensor = tensor.clone();
  return tensors;
}

// Knows how ATen's kernels and Inductor's refuse an input's values. Keep libtorch.py in step.
inline void throw_if_input_error(const std::string& method, std::string_view message) {
  // TorchScript first quotes the model's source.
  const size_t cause = message.rfind("\nRuntimeError: ");
  if (cause != message.npos) message.remove_prefix(cause);
  for (const char* sign : {"out of bounds", "out of range", "out of DATA bounds",
                           "Class values must", "valid range"}) {
    if (message.find(sign) != message.npos) throw InputError(method + ": an index is out of range");
  }
  for (const char* sign : {"but received", "Number of elements of source"}) {
    if (message.find(sign) == message.npos) continue;
    throw InputError(method + ": an index or a size is out of range");
  }
  if (message.find("ZeroDivisionError") != message.npos) {
    throw InputError(method + ": an integer is divided by zero");
  }
  if (message.find("linalg.") != message.npos) {
    throw InputError(method + ": a matrix cannot be factorized");
  }
}

// Borrows the memory.
inline at::Tensor to_aten(const Tensor& tensor) {
  const at::Device device = tensor.device().device_type == kDLCUDA
                                ? at::Device(at::kCUDA, tensor.device().device_id)
                                : at::Device(at::kCPU);
  // Given no target device, it asks CUDA where the pointer lies, and an empty tensor has none.
  return at::for_blob(tensor.raw_data(), tensor.shape())
      .strides(tensor.strides())
      .options(at::TensorOptions(at::toScalarType(tensor.dtype())).device(device))
      .target_device(device)
      .make_tensor();
}

inline Tensor from_aten(at::Tensor tensor) {
  const auto owner = std::make_shared<at::Tensor>(std::move(tensor));
  return Tensor(
      DLTensor{owner->data_ptr(), owner->is_cuda() ? DLDevice{kDLCUDA, owner->get_device()} : kCpu,
               static_cast<int32_t>(owner->dim()), at::getDLDataType(*owner),
               const_cast<int64_t*>(owner->sizes().data()),
               const_cast<int64_t*>(owner->strides().data()), 0},
      owner);
}

// Affects this thread alone. at::set_num_threads would also drop oneDNN's cached kernels.
class ThreadCountScope {
 public:
  // 0 changes nothing.
  explicit ThreadCountScope(int threads) {
    if (!threads) return;
    before_ = at::get_num_threads();
    mkl_before_ = MKL_Set_Num_Threads_Local(threads);
    omp_set_num_threads(threads);
  }
  ThreadCountScope(const ThreadCountScope&) = delete;
  ThreadCountScope& operator=(const ThreadCountScope&) = delete;
  ~ThreadCountScope() {
    if (!before_) return;
    omp_set_num_threads(before_);
    MKL_Set_Num_Threads_Local(mkl_before_);
  }

 private:
  int before_ = 0;
  int mkl_before_ = 0;
};

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_BACKENDS_LIBTORCH_H_
