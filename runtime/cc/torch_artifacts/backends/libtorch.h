// Tensor conversion, error translation and thread control for the back ends that run on libtorch.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <pthread.h>

#include <algorithm>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "torch_artifacts/cpus.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/state.h"

// From libgomp and libtorch_cpu, whose wheel has no headers for them.
extern "C" void omp_set_num_threads(int threads) noexcept;
extern "C" int omp_pause_resource_all(int kind) noexcept;
extern "C" int MKL_Set_Num_Threads_Local(int threads);

// From ATen/DLConvertor.h, which includes every operator's header and so slows the build.
namespace at {
ScalarType toScalarType(const DLDataType& dtype);
DLDataType getDLDataType(const Tensor& tensor);
}  // namespace at

namespace torch_artifacts {

// A forked child would wait for OpenMP's worker threads, which it does not have. This ends them,
// and both processes start new ones when they next need them.
inline const int kOpenMpPausesAtFork =
    pthread_atfork([] { omp_pause_resource_all(/*omp_pause_hard*/ 2); }, nullptr, nullptr);

// Throws InputError if the message is one with which ATen's or Inductor's kernels reject an input's
// values. They have no exception type of their own. Keep libtorch.py in sync.
inline void throw_if_input_error(const std::string& method, std::string_view message) {
  // Skip the model's source, which TorchScript quotes before the message.
  const size_t cause = message.rfind("\nRuntimeError: ");
  if (cause != message.npos) message.remove_prefix(cause);
  for (const char* phrase : {"out of bounds", "out of range", "out of DATA bounds",
                             "Class values must", "valid range"}) {
    if (message.find(phrase) != message.npos)
      throw InputError(method + ": an index is out of range");
  }
  for (const char* phrase : {"but received", "Number of elements of source"}) {
    if (message.find(phrase) == message.npos) continue;
    throw InputError(method + ": an index or a size is out of range");
  }
  if (message.find("ZeroDivisionError") != message.npos) {
    throw InputError(method + ": an integer is divided by zero");
  }
  for (const char* phrase : {"a check of the model", "Runtime assertion failed"}) {
    if (message.find(phrase) != message.npos)
      throw InputError(method + ": a check of the model fails");
  }
  if (message.find("linalg.") != message.npos) {
    throw InputError(method + ": a matrix cannot be factorized");
  }
}

// Returns an ATen tensor that borrows the memory.
inline at::Tensor to_aten(const Tensor& tensor) {
  const at::Device device = tensor.device().device_type == kDLCUDA
                                ? at::Device(at::kCUDA, tensor.device().device_id)
                                : at::Device(at::kCPU);
  // Without a target device, ATen asks CUDA about the pointer, which an empty tensor lacks.
  return at::for_blob(tensor.raw_data(), tensor.shape())
      .strides(tensor.strides())
      .options(at::TensorOptions(at::toScalarType(tensor.dtype())).device(device))
      .target_device(device)
      .make_tensor();
}

// Returns a compiled method's arguments: the state, and then the inputs.
inline std::vector<at::Tensor> aten_arguments(const std::vector<at::Tensor>& state,
                                              const std::vector<Tensor>& inputs) {
  std::vector<at::Tensor> arguments = state;
  arguments.reserve(state.size() + inputs.size());
  for (const Tensor& input : inputs) arguments.push_back(to_aten(input));
  return arguments;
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

// Returns a copy of a state tensor in the spec's layout, which may be updated in place.
inline at::Tensor copy_to_aten(const TensorSpec& spec, const Tensor& tensor, at::Device device) {
  const c10::InferenceMode no_inference_mode(false);
  const Tensor copy = copy_state_tensor(spec, tensor);
  const auto options = at::TensorOptions(at::toScalarType(copy.dtype()));
  return at::from_blob(
             copy.raw_data(), copy.shape(), copy.strides(), [copy](void*) {}, options)
      .to(device);
}

inline Tensor copy_from_aten(const at::Tensor& tensor) {
  return from_aten(
      tensor.detach().to(tensor.options().device(at::kCPU), /*non_blocking=*/false, /*copy=*/true));
}

// A program that keeps its state in ATen tensors on one device.
class AtenProgram : public BaseProgram<at::Tensor> {
 protected:
  AtenProgram(const Signature& signature, bool needs_recovery, at::Device device)
      : BaseProgram(signature, needs_recovery), device_(device) {}

 private:
  at::Tensor copy_in(const TensorSpec& spec, const Tensor& tensor) const final {
    return copy_to_aten(spec, tensor, device_);
  }
  Tensor copy_out(const TensorSpec&, const at::Tensor& value) const final {
    return copy_from_aten(value);
  }

  const at::Device device_;
};

// Sets this thread's thread count. at::set_num_threads would also drop oneDNN's cached kernels.
class ThreadCountScope {
 public:
  // 0 is the default, which unlike libtorch's own follows the cgroup's quota.
  explicit ThreadCountScope(int threads) {
    const int current = at::get_num_threads();
    if (!threads) threads = std::min(current, available_cpus());
    if (threads == current) return;
    before_ = current;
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
