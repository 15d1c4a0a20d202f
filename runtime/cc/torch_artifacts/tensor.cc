#include "torch_artifacts/tensor.h"

#include <algorithm>
#include <cstring>
#include <functional>
#include <new>
#include <numeric>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

constexpr std::align_val_t kAlignment{64};

void copy_elements(const Tensor& from, const Tensor& to, size_t axis, const char* source,
                   char* destination) {
  const int64_t width = from.dtype().bits / 8;
  if (axis == from.shape().size()) {
    std::memcpy(destination, source, width);
    return;
  }
  for (int64_t index = 0; index < from.shape()[axis]; ++index) {
    copy_elements(from, to, axis + 1, source + index * from.strides()[axis] * width,
                  destination + index * to.strides()[axis] * width);
  }
}

std::shared_ptr<void> allocate(DLDevice device, size_t bytes) {
  if (device.device_type == kDLCUDA) return gpu::allocate(device.device_id, bytes);
  return {::operator new(bytes, kAlignment),
          [](void* data) { ::operator delete(data, kAlignment); }};
}

}  // namespace

std::string device_name(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type == kDLCUDA) return concat("cuda:", device.device_id);
  return concat("DLPack device type ", device.device_type);
}

bool same_device(DLDevice first, DLDevice second) {
  return first.device_type == second.device_type &&
         (first.device_type == kDLCPU || first.device_id == second.device_id);
}

Shape strides_for(const Shape& shape, Layout layout) {
  Shape strides(shape.size());
  int64_t stride = 1;
  const auto place = [&](size_t axis) {
    strides[axis] = stride;
    if (__builtin_mul_overflow(stride, std::max<int64_t>(shape[axis], 1), &stride)) {
      throw InputError(concat("shape (", join(shape), ") has too many elements"));
    }
  };
  const bool channels_first = layout == Layout::kContiguous || shape.size() < 2;
  if (!channels_first) place(1);
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (channels_first || axis != 1) place(axis);
  }
  return strides;
}

Tensor::Tensor(const DLTensor& tensor, std::shared_ptr<void> owner)
    : data_(tensor.data ? static_cast<char*>(tensor.data) + tensor.byte_offset : nullptr),
      device_(tensor.device),
      dtype_(tensor.dtype),
      owner_(std::move(owner)) {
  if (tensor.ndim < 0 || (tensor.ndim > 0 && !tensor.shape)) {
    throw InputError("the DLTensor has no valid shape");
  }
  shape_.assign(tensor.shape, tensor.shape + tensor.ndim);
  if (std::any_of(shape_.begin(), shape_.end(), [](int64_t length) { return length < 0; })) {
    throw InputError(concat("shape (", join(shape_), ") has a negative length"));
  }
  strides_ = strides_for(shape_);
  if (tensor.strides) strides_.assign(tensor.strides, tensor.strides + tensor.ndim);
}

Tensor Tensor::view(const void* data, DLDataType dtype, Shape shape) {
  const auto rank = static_cast<int32_t>(shape.size());
  return DLTensor{const_cast<void*>(data), {kDLCPU, 0}, rank, dtype, shape.data(), nullptr, 0};
}

int64_t Tensor::numel() const {
  return std::accumulate(shape_.begin(), shape_.end(), int64_t{1}, std::multiplies<>());
}

DLTensor Tensor::dl_tensor() const {
  return {data_,
          device_,
          static_cast<int32_t>(shape_.size()),
          dtype_,
          const_cast<int64_t*>(shape_.data()),
          const_cast<int64_t*>(strides_.data()),
          0};
}

Tensor Tensor::in_layout(Layout layout) const {
  Tensor result = *this;
  // Set the strides of axes of length 1 too, since convolutions infer the layout from them.
  result.strides_ = strides_for(shape_, layout);
  bool fits = reinterpret_cast<uintptr_t>(data_) % std::max(dtype_.bits / 8, 1) == 0;
  for (size_t axis = 0; axis < shape_.size(); ++axis) {
    fits = fits && (shape_[axis] == 1 || strides_[axis] == result.strides_[axis]);
  }
  return fits ? result : clone(layout);
}

Tensor Tensor::clone(Layout layout) const {
  Tensor result = *this;
  result.strides_ = strides_for(shape_, layout);
  if (strides_ == result.strides_) return copied_to(device_);
  if (device_.device_type != kDLCPU) return to(kCpu).clone(layout).to(device_);
  result.owner_ = allocate(kCpu, size_in_bytes());
  result.data_ = result.owner_.get();
  copy_elements(*this, result, 0, static_cast<char*>(data_), static_cast<char*>(result.data_));
  return result;
}

Tensor Tensor::to(DLDevice device) const {
  return same_device(device_, device) ? *this : copied_to(device);
}

Tensor Tensor::copied_to(DLDevice device) const {
  for (const DLDevice each : {device_, device}) {
    if (each.device_type != kDLCPU && each.device_type != kDLCUDA) {
      throw InputError(concat("cannot copy a tensor to or from ", device_name(each)));
    }
  }
  // Copy all bytes from the lowest to the highest address. Offsets count from the first element.
  const int64_t width = dtype_.bits / 8;
  int64_t begin = 0, end = numel() ? width : 0;
  for (size_t axis = 0; numel() && axis < shape_.size(); ++axis) {
    (strides_[axis] < 0 ? begin : end) += (shape_[axis] - 1) * strides_[axis] * width;
  }
  Tensor result = *this;
  result.device_ = device;
  result.owner_ = allocate(device, end - begin);
  result.data_ = static_cast<char*>(result.owner_.get()) - begin;
  if (begin == end) return result;
  const char* source = static_cast<char*>(data_) + begin;
  if (const DLDevice used = device_.device_type == kDLCUDA ? device_ : device;
      used.device_type == kDLCUDA) {
    gpu::copy(used.device_id, result.owner_.get(), source, end - begin);
  } else {
    std::memcpy(result.owner_.get(), source, end - begin);
  }
  return result;
}

void Tensor::require_dtype(DLDataType wanted) const {
  if (!same_dtype(dtype_, wanted)) {
    throw InputError(concat("the tensor is ", dtype_name(dtype_), ", not ", dtype_name(wanted)));
  }
}

}  // namespace torch_artifacts
