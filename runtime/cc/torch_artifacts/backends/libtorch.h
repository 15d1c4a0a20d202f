// What back ends that run on libtorch share.
#ifndef TORCH_ARTIFACTS_BACKENDS_LIBTORCH_H_
#define TORCH_ARTIFACTS_BACKENDS_LIBTORCH_H_

#include <ATen/DLConvertor.h>
#include <ATen/Parallel.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>

#include <memory>
#include <utility>

#include "torch_artifacts/tensor.h"

// From libgomp and libtorch_cpu, whose wheel has no headers for them.
extern "C" void omp_set_num_threads(int threads) noexcept;
extern "C" int MKL_Set_Num_Threads_Local(int threads);

namespace torch_artifacts {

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
