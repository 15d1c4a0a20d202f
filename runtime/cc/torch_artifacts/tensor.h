#ifndef TORCH_ARTIFACTS_TENSOR_H_
#define TORCH_ARTIFACTS_TENSOR_H_

#include <dlpack/dlpack.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "torch_artifacts/dtype.h"

namespace torch_artifacts {

using Shape = std::vector<int64_t>;

enum class Layout { kContiguous, kChannelsLast };

inline constexpr DLDevice kCpu{kDLCPU, 0};

// "cpu" or "cuda:1".
std::string device_name(DLDevice device);
bool same_device(DLDevice first, DLDevice second);

// The strides, in elements, that the layout gives the shape.
Shape strides_for(const Shape& shape, Layout layout = Layout::kContiguous);

// A DLPack tensor that may share ownership of its memory. Copies share the elements.
class Tensor {
 public:
  // Borrows the memory, unless `owner` keeps it alive. Implicit, so calls can take DLTensors.
  Tensor(const DLTensor& tensor, std::shared_ptr<void> owner = nullptr);

  // Borrows row-major CPU memory. Artifacts never write to their inputs.
  static Tensor view(const void* data, DLDataType dtype, Shape shape);
  template <typename T>
  static Tensor view(const T* data, Shape shape) {
    return view(data, dtype_of<T>(), std::move(shape));
  }

  DLDataType dtype() const { return dtype_; }
  DLDevice device() const { return device_; }
  const Shape& shape() const { return shape_; }
  const Shape& strides() const { return strides_; }
  int64_t numel() const;
  void* raw_data() const { return data_; }

  // Valid for as long as this object is.
  DLTensor dl_tensor() const;

  // On its device. `strides` leads from this first element to the others. Throws InputError for
  // another dtype.
  template <typename T>
  const T* data() const {
    require_dtype(dtype_of<T>());
    return static_cast<const T*>(data_);
  }

  // A copy of the elements in row-major order, whatever the layout and device.
  template <typename T>
  std::vector<T> to_vector() const {
    const Tensor ordered = to(kCpu).in_layout(Layout::kContiguous);
    const T* first = ordered.data<T>();
    return std::vector<T>(first, first + numel());
  }

  // The tensor with exactly that layout's strides, copied only if its elements lie otherwise.
  Tensor in_layout(Layout layout) const;

  // A copy that owns its memory. On a GPU, a change of layout goes through the host.
  Tensor clone(Layout layout = Layout::kContiguous) const;

  // The tensor on the CPU or on a CUDA device, with the same strides. Copied only if it is
  // elsewhere.
  Tensor to(DLDevice device) const;

 private:
  Tensor copied_to(DLDevice device) const;
  void require_dtype(DLDataType wanted) const;

  void* data_;
  DLDevice device_;
  DLDataType dtype_;
  Shape shape_;
  Shape strides_;
  std::shared_ptr<void> owner_;
};

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_TENSOR_H_
