// Runs ExecuTorch programs. A method takes its state before its inputs, and returns it last.
// State that it updates in place comes back at the same address.

#include <executorch/extension/tensor/tensor_ptr.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "torch_artifacts/backends/executorch_module.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/state.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

using executorch::aten::ScalarType;
using executorch::extension::TensorPtr;
using executorch::runtime::EValue;

ScalarType scalar_type(DLDataType dtype) {
  static const std::map<std::string, ScalarType> types = {
      {"bool", ScalarType::Bool},         {"uint8", ScalarType::Byte},
      {"int8", ScalarType::Char},         {"int16", ScalarType::Short},
      {"int32", ScalarType::Int},         {"int64", ScalarType::Long},
      {"bfloat16", ScalarType::BFloat16}, {"float16", ScalarType::Half},
      {"float32", ScalarType::Float},     {"float64", ScalarType::Double}};
  return types.at(dtype_name(dtype));
}

// Returns an ExecuTorch tensor that borrows the memory.
TensorPtr to_executorch(const Tensor& tensor, Layout layout) {
  std::vector<executorch::aten::DimOrderType> order(tensor.shape().size());
  std::iota(order.begin(), order.end(), 0);
  if (layout == Layout::kChannelsLast)
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return executorch::extension::make_tensor_ptr({tensor.shape().begin(), tensor.shape().end()},
                                                tensor.raw_data(), std::move(order), {},
                                                scalar_type(tensor.dtype()));
}

// Returns a view of a result, which the next call overwrites.
Tensor view_of(const EValue& value, const TensorSpec& spec) {
  if (!value.isTensor() || value.toTensor().scalar_type() != scalar_type(spec.dtype)) {
    throw std::runtime_error(concat("'", spec.name, "' is not what the manifest says"));
  }
  const executorch::aten::Tensor& tensor = value.toTensor();
  Shape shape(tensor.sizes().begin(), tensor.sizes().end());
  Shape strides(tensor.strides().begin(), tensor.strides().end());
  const DLTensor view{const_cast<void*>(tensor.const_data_ptr()),
                      {kDLCPU, 0},
                      static_cast<int32_t>(shape.size()),
                      spec.dtype,
                      shape.data(),
                      strides.data(),
                      0};
  return view;
}

std::vector<std::string> methods_to_load(const Signature& signature,
                                         const nlohmann::json& details) {
  std::vector<std::string> names;
  for (const MethodSignature& method : signature.methods) names.push_back(method.name);
  if (!signature.state.empty()) names.push_back(details.at("initial_state"));
  return names;
}

class ExecutorchProgram final : public BaseProgram<Tensor> {
 public:
  ExecutorchProgram(const LoadRequest& request, const nlohmann::json& details)
      : BaseProgram(request.manifest.signature, details.at("needs_recovery")),
        threads_(request.threads ? request.threads : default_threads()),
        modules_(request, methods_to_load(request.manifest.signature, details), threads_) {
    const std::vector<TensorSpec>& state = request.manifest.signature.state;
    if (state.empty()) return;
    call(details.at("initial_state"), {}, [&](const std::vector<EValue>& values) {
      for (const TensorSpec& spec : state) {
        const Tensor value = view_of(values.at(initial_state_.size()), spec);
        initial_state_.emplace(spec.name, copy_state_tensor(spec, value));
        specs_by_name_.emplace(spec.name, spec);
      }
    });
  }

 private:
  Tensor copy_in(const TensorSpec& spec, const Tensor& tensor) const override {
    return copy_state_tensor(spec, tensor);
  }

  Tensor copy_out(const TensorSpec& spec, const Tensor& value) const override {
    return copy_state_tensor(spec, value);
  }

  std::vector<Tensor> run(const MethodSignature& method, std::vector<Tensor>& state,
                          const std::vector<Tensor>& inputs) const override {
    std::vector<TensorPtr> arguments;
    for (size_t index = 0; index < state.size(); ++index) {
      arguments.push_back(
          to_executorch(state[index], specs_by_name_.at(method.state[index]).layout));
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      arguments.push_back(to_executorch(inputs[index], method.inputs[index].layout));
    }
    std::vector<Tensor> outputs, new_state;
    call(method.name, arguments, [&](const std::vector<EValue>& values) {
      size_t next = 0;
      for (const TensorSpec& spec : method.outputs) {
        outputs.push_back(view_of(values.at(next++), spec).clone(spec.layout));
      }
      for (const Tensor& old : state) {
        const TensorSpec& spec = specs_by_name_.at(method.state[new_state.size()]);
        const Tensor value = view_of(values.at(next++), spec).in_layout(spec.layout);
        new_state.push_back(value.raw_data() == old.raw_data() ? old
                                                               : copy_state_tensor(spec, value));
      }
    });
    state = std::move(new_state);
    return outputs;
  }

  // Runs a method, and passes its results to `read` before another call can overwrite them.
  void call(const std::string& method, const std::vector<TensorPtr>& arguments,
            const std::function<void(const std::vector<EValue>&)>& read) const {
    const ExecutorchScope scope(threads_);
    const ExecutorchModules::Loan module = modules_.borrow(scope);
    const auto values =
        (*module)->execute(method, std::vector<EValue>(arguments.begin(), arguments.end()));
    scope.check_call(values.error(), method);
    read(*values);
  }

  std::map<std::string, TensorSpec> specs_by_name_;
  const int threads_;
  mutable ExecutorchModules modules_;
};

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  const Manifest& manifest = request.manifest;
  check_version(manifest, "executorch", EXECUTORCH_WHEEL_VERSION, /*allow_newer=*/true);
  return std::make_unique<ExecutorchProgram>(request, nlohmann::json::parse(manifest.details_json));
}

const bool kRegistered = register_backend("executorch", load_program);

}  // namespace
}  // namespace torch_artifacts
