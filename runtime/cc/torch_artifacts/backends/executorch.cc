// Runs ExecuTorch programs. A method takes its state before its inputs, and returns it last.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "torch_artifacts/backends/executorch_process.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/state.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;
using executorch::aten::ScalarType;
using executorch::extension::Module;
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

// Returns a copy, since the next call overwrites the program's memory.
Tensor from_executorch(const EValue& value, const TensorSpec& spec) {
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
  return Tensor(view).clone(spec.layout);
}

std::vector<std::string> data_files(const Manifest& manifest, const fs::path& folder) {
  std::vector<std::string> paths;
  for (size_t index = 1; index < manifest.files.size(); ++index) {
    paths.push_back((folder / manifest.files[index].name).string());
  }
  return paths;
}

class ExecutorchProgram final : public BaseProgram<Tensor> {
 public:
  ExecutorchProgram(const Manifest& manifest, const fs::path& folder, int threads)
      : BaseProgram(manifest.signature, /*updates_in_place=*/false),
        threads_(threads),
        module_(std::make_unique<Module>((folder / manifest.files.front().name).string(),
                                         data_files(manifest, folder))) {
    {
      const ExecutorchLock lock(threads);
      for (const MethodSignature& method : manifest.signature.methods) {
        lock.check(module_->load_method(method.name), method.name);
      }
    }
    const std::vector<TensorSpec>& state = manifest.signature.state;
    if (state.empty()) return;
    const auto getter = nlohmann::json::parse(manifest.details_json).at("initial_state");
    const std::vector<Tensor> values = call(getter, {}, state);
    for (size_t index = 0; index < state.size(); ++index) {
      specs_by_name_.emplace(state[index].name, state[index]);
      initial_state_.emplace(state[index].name, values[index]);
    }
  }

 private:
  // Calls replace these tensors, and never write to them.
  State copy_state(const State& state) const override { return state; }

  std::vector<Tensor> run(const MethodSignature& method, std::vector<Tensor>& state,
                          const std::vector<Tensor>& inputs) const override {
    std::vector<TensorPtr> arguments;
    std::vector<TensorSpec> specs = method.outputs;
    for (size_t index = 0; index < state.size(); ++index) {
      specs.push_back(specs_by_name_.at(method.state[index]));
      arguments.push_back(to_executorch(state[index], specs.back().layout));
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      arguments.push_back(to_executorch(inputs[index], method.inputs[index].layout));
    }
    std::vector<Tensor> results = call(method.name, arguments, specs);
    const auto new_state = results.begin() + method.outputs.size();
    std::move(new_state, results.end(), state.begin());
    results.erase(new_state, results.end());
    return results;
  }

  std::vector<Tensor> call(const std::string& method, const std::vector<TensorPtr>& arguments,
                           const std::vector<TensorSpec>& specs) const {
    const ExecutorchLock lock(threads_);
    const auto values =
        module_->execute(method, std::vector<EValue>(arguments.begin(), arguments.end()));
    lock.check_call(values.error(), method);
    std::vector<Tensor> results;
    for (const TensorSpec& spec : specs) {
      results.push_back(from_executorch(values->at(results.size()), spec));
    }
    return results;
  }

  std::map<std::string, TensorSpec> specs_by_name_;
  const int threads_;
  const std::unique_ptr<Module> module_;
};

std::unique_ptr<Program> load_program(const Manifest& manifest, const fs::path& folder,
                                      int threads) {
  check_version(manifest, "executorch", EXECUTORCH_WHEEL_VERSION, /*allow_newer=*/true);
  return std::make_unique<ExecutorchProgram>(manifest, folder, threads);
}

const bool kRegistered = register_backend("executorch", load_program);

}  // namespace
}  // namespace torch_artifacts
