// Runs ExecuTorch programs. A method takes its state before its inputs, and returns it last.

#include <executorch/extension/module/module.h>
#include <executorch/extension/tensor/tensor_ptr.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <numeric>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/backends/executorch_process.h"
#include "torch_artifacts/preflight.h"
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

// Borrows the memory.
TensorPtr to_executorch(const Tensor& tensor, Layout layout) {
  std::vector<executorch::aten::DimOrderType> order(tensor.shape().size());
  std::iota(order.begin(), order.end(), 0);
  if (layout == Layout::kChannelsLast)
    std::rotate(order.begin() + 1, order.begin() + 2, order.end());
  return executorch::extension::make_tensor_ptr({tensor.shape().begin(), tensor.shape().end()},
                                                tensor.raw_data(), std::move(order), {},
                                                scalar_type(tensor.dtype()));
}

// A copy, since the next call overwrites the program's memory.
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

class ExecutorchProgram final : public Program {
 public:
  ExecutorchProgram(const Manifest& manifest, const fs::path& folder, int threads)
      : threads_(threads),
        module_(std::make_unique<Module>((folder / manifest.files.front().name).string(),
                                         data_files(manifest, folder))) {
    {
      const ExecutorchTurn turn(threads);
      for (const MethodSignature& method : manifest.signature.methods) {
        turn.check(module_->load_method(method.name), method.name);
      }
    }
    const std::vector<TensorSpec>& state = manifest.signature.state;
    if (state.empty()) return;
    const auto getter = nlohmann::json::parse(manifest.details_json).at("initial_state");
    const std::vector<Tensor> values = call(getter, {}, state);
    for (size_t index = 0; index < state.size(); ++index) {
      state_specs.emplace(state[index].name, state[index]);
      initial_state.emplace(state[index].name, values[index]);
    }
  }

  std::unique_ptr<Session> new_session() const override;

  std::vector<Tensor> call(const std::string& method, const std::vector<TensorPtr>& arguments,
                           const std::vector<TensorSpec>& specs) const {
    const ExecutorchTurn turn(threads_);
    const auto values =
        module_->execute(method, std::vector<EValue>(arguments.begin(), arguments.end()));
    turn.check_values(values.error(), method);
    std::vector<Tensor> results;
    for (const TensorSpec& spec : specs) {
      results.push_back(from_executorch(values->at(results.size()), spec));
    }
    return results;
  }

  std::map<std::string, TensorSpec> state_specs;
  std::map<std::string, Tensor> initial_state;

 private:
  const int threads_;
  const std::unique_ptr<Module> module_;
};

class ExecutorchSession final : public Session {
 public:
  explicit ExecutorchSession(const ExecutorchProgram& program)
      : program_(program), state_(program.initial_state) {}

  void reset() override {
    if (!state_.empty()) state_ = program_.initial_state;
  }

  // A call replaces these tensors, and never writes to them.
  std::any snapshot() const override { return state_; }

  void restore(const std::any& snapshot) override {
    if (!state_.empty()) state_ = std::any_cast<decltype(state_)>(snapshot);
  }

  std::vector<Tensor> run(const MethodSignature& method,
                          const std::vector<Tensor>& inputs) override {
    std::vector<TensorPtr> arguments;
    std::vector<TensorSpec> specs = method.outputs;
    for (const std::string& name : method.state) {
      specs.push_back(program_.state_specs.at(name));
      arguments.push_back(to_executorch(state_.at(name), specs.back().layout));
    }
    for (size_t index = 0; index < inputs.size(); ++index) {
      arguments.push_back(to_executorch(inputs[index], method.inputs[index].layout));
    }
    std::vector<Tensor> results = program_.call(method.name, arguments, specs);
    for (auto name = method.state.rbegin(); name != method.state.rend(); ++name) {
      state_.at(*name) = std::move(results.back());
      results.pop_back();
    }
    return results;
  }

 private:
  const ExecutorchProgram& program_;
  std::map<std::string, Tensor> state_;
};

std::unique_ptr<Session> ExecutorchProgram::new_session() const {
  return std::make_unique<ExecutorchSession>(*this);
}

std::unique_ptr<Program> load_program(const Manifest& manifest, const fs::path& folder,
                                      int threads) {
  check_version(manifest, "executorch", EXECUTORCH_WHEEL_VERSION, /*later_will_do=*/true);
  return std::make_unique<ExecutorchProgram>(manifest, folder, threads);
}

const bool kRegistered = register_backend("executorch", load_program);

}  // namespace
}  // namespace torch_artifacts
