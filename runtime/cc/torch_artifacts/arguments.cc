#include "torch_artifacts/arguments.h"

#include <algorithm>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

struct DimUse {
  const std::string* dim;
  int64_t size;
  const std::string* input;
};

template <typename... Parts>
[[noreturn]] void reject(const MethodSignature& method, const Parts&... parts) {
  throw InputError(concat(method.name, ": ", parts...));
}

std::string axis_text(const Axis& axis) {
  if (!axis.operation.empty()) {
    const auto text = [](const Axis& operand) {
      return operand.operation.empty() ? axis_text(operand) : concat("(", axis_text(operand), ")");
    };
    return concat(text(axis.operands[0]), axis.operation, text(axis.operands[1]));
  }
  if (axis.dim.empty()) return concat(axis.offset);
  std::string text = axis.scale == 1 ? axis.dim : concat(axis.scale, "*", axis.dim);
  return axis.offset ? concat(text, axis.offset > 0 ? "+" : "", axis.offset) : text;
}

[[noreturn]] void reject_shape(const MethodSignature& method, const TensorSpec& spec,
                               const Tensor& tensor) {
  std::vector<std::string> axes;
  for (const Axis& axis : spec.shape) axes.push_back(axis_text(axis));
  reject(method, "input '", spec.name, "' must have shape (", join(axes), "), got (",
         join(tensor.shape()), ")");
}

void check_type_and_device(const MethodSignature& method, const TensorSpec& spec,
                           const Tensor& tensor, DLDevice device) {
  if (!same_dtype(tensor.dtype(), spec.dtype)) {
    reject(method, "input '", spec.name, "' must be ", dtype_name(spec.dtype), ", got ",
           dtype_name(tensor.dtype()));
  }
  if (!same_device(tensor.device(), device)) {
    reject(method, "input '", spec.name, "' must be on ", device_name(device), ", got ",
           device_name(tensor.device()));
  }
  if (!tensor.raw_data() && tensor.numel() > 0) {
    reject(method, "input '", spec.name, "' has a null data pointer");
  }
}

bool is_absent(const TensorSpec& spec, const Tensor& tensor) {
  return spec.optional && tensor.shape().size() == 1 && tensor.shape()[0] == 0;
}

int64_t derived_length(const Axis& axis, const std::vector<DimUse>& uses) {
  for (const DimUse& use : uses) {
    if (*use.dim == axis.dim) return use.size;
  }
  if (axis.operation.empty()) return axis.offset;
  const int64_t first = derived_length(axis.operands[0], uses);
  const int64_t second = derived_length(axis.operands[1], uses);
  if (axis.operation == "//") return first / second;  // Neither is ever negative.
  return axis.operation == "+" ? first + second : first * second;
}

bool takes(const Variant& variant, const TensorSpec& spec, const Tensor& tensor) {
  const bool wants_absent = std::count(variant.absent.begin(), variant.absent.end(), spec.name);
  if (wants_absent || is_absent(spec, tensor)) return wants_absent == is_absent(spec, tensor);
  for (size_t position = 0; position < spec.shape.size(); ++position) {
    const Axis& axis = spec.shape[position];
    if (axis.dim.empty()) continue;
    const int64_t size = (tensor.shape()[position] - axis.offset) / axis.scale;
    const Dim& dim = variant.dims.at(axis.dim);
    if (size < dim.min || size > dim.max) return false;
  }
  return true;
}

}  // namespace

void check_inputs(const MethodSignature& method, const std::map<std::string, Dim>& dims,
                  const std::vector<Tensor>& inputs, DLDevice device) {
  if (inputs.size() != method.inputs.size()) {
    reject(method, "got ", inputs.size(), " inputs; it takes (", join(names_of(method.inputs)),
           ")");
  }
  std::vector<DimUse> uses;
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = method.inputs[index];
    const Tensor& tensor = inputs[index];
    check_type_and_device(method, spec, tensor, device);
    if (is_absent(spec, tensor)) continue;
    if (tensor.shape().size() != spec.shape.size()) reject_shape(method, spec, tensor);
    for (size_t position = 0; position < spec.shape.size(); ++position) {
      const Axis& axis = spec.shape[position];
      if (!axis.operation.empty()) continue;
      const int64_t excess = tensor.shape()[position] - axis.offset;
      if (axis.dim.empty() ? excess : excess % axis.scale) reject_shape(method, spec, tensor);
      if (axis.dim.empty()) continue;

      const int64_t size = excess / axis.scale;
      const Dim& dim = dims.at(axis.dim);
      if (size < dim.min || size > dim.max) {
        reject(method, "dim '", axis.dim, "' must be from ", dim.min, " to ", dim.max,
               ", but input '", spec.name, "' makes it ", size);
      }
      const auto first = std::find_if(uses.begin(), uses.end(),
                                      [&](const DimUse& use) { return *use.dim == axis.dim; });
      if (first == uses.end()) {
        uses.push_back({&axis.dim, size, &spec.name});
      } else if (first->size != size) {
        reject(method, "dim '", axis.dim, "' (", dim.min, " to ", dim.max, ") is ", first->size,
               " in input '", *first->input, "' but ", size, " in input '", spec.name, "'");
      }
    }
  }
  for (size_t index = 0; index < inputs.size(); ++index) {
    const TensorSpec& spec = method.inputs[index];
    if (is_absent(spec, inputs[index])) continue;
    for (size_t position = 0; position < spec.shape.size(); ++position) {
      const Axis& axis = spec.shape[position];
      if (!axis.operation.empty() &&
          derived_length(axis, uses) != inputs[index].shape()[position]) {
        reject_shape(method, spec, inputs[index]);
      }
    }
  }
}

const std::string& variant_for(const MethodSignature& method, const std::vector<Tensor>& inputs) {
  for (const Variant& variant : method.variants) {
    const auto fits = [&](const TensorSpec& spec, const Tensor& x) {
      return takes(variant, spec, x);
    };
    if (std::equal(method.inputs.begin(), method.inputs.end(), inputs.begin(), fits)) {
      return variant.name;
    }
  }
  throw std::logic_error(concat("no variant of '", method.name, "' takes these inputs"));
}

std::vector<Tensor> order_inputs(const MethodSignature& method,
                                 const std::map<std::string, Tensor>& inputs) {
  std::vector<Tensor> ordered;
  for (const TensorSpec& spec : method.inputs) {
    if (const auto found = inputs.find(spec.name); found != inputs.end()) {
      ordered.push_back(found->second);
    }
  }
  if (ordered.size() != method.inputs.size() || ordered.size() != inputs.size()) {
    std::vector<std::string> given;
    for (const auto& input : inputs) given.push_back(input.first);
    reject(method, "got the inputs (", join(given), "); it takes (", join(names_of(method.inputs)),
           ")");
  }
  return ordered;
}

std::vector<std::string> names_of(const std::vector<TensorSpec>& specs) {
  std::vector<std::string> names;
  for (const TensorSpec& spec : specs) names.push_back(spec.name);
  return names;
}

}  // namespace torch_artifacts
