// The tensor type of the C++ interface. It is based on DLPack, and does not need libtorch.
#pragma once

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

// Returns a name such as "cpu" or "cuda:1".
std::string device_name(DLDevice device);
bool same_device(DLDevice first, DLDevice second);

// Returns the strides, in elements, of the shape in that layout.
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
  int64_t size_in_bytes() const { return numel() * (dtype_.bits / 8); }
  void* raw_data() const { return data_; }

  // Returns a view that is valid for as long as this object is.
  DLTensor dl_tensor() const;

  // Returns the address of the first element, on the tensor's device. Use `strides` to reach the
  // others. Throws InputError if T is not its dtype.
  template <typename T>
  const T* data() const {
    require_dtype(dtype_of<T>());
    return static_cast<const T*>(data_);
  }

  // Returns a copy of the elements in row-major order, whatever the layout and device.
  template <typename T>
  std::vector<T> to_vector() const {
    const Tensor ordered = to(kCpu).in_layout(Layout::kContiguous);
    const T* first = ordered.data<T>();
    return std::vector<T>(first, first + numel());
  }

  // Returns the tensor with exactly that layout's strides. It is copied only if necessary.
  Tensor in_layout(Layout layout) const;

  // Returns a copy that owns its memory. On a GPU, a change of layout goes through the host.
  Tensor clone(Layout layout = Layout::kContiguous) const;

  // Returns the tensor on the CPU or a GPU, with the same strides. It is copied only if necessary.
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
