// Runs the TorchScript of a torchscript_module. Its methods take and return pytrees.

#include <ATen/ScalarOps.h>
#include <ATen/core/grad_mode.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/version.h>

#include <charconv>
#include <mutex>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <sstream>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/backends/libtorch.h"
#include "torch_artifacts/backends/torchscript_operators.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/recovery.h"

namespace torch_artifacts {
namespace {

using c10::IValue;
using nlohmann::json;
using torch::jit::Module;

// Converts a JSON string, boolean, integer or null.
IValue plain_value(const json& value) {
  if (value.is_string()) return value.get<std::string>();
  if (value.is_boolean()) return value.get<bool>();
  return value.is_null() ? IValue() : IValue(value.get<int64_t>());
}

// A `tree` is the JSON of a pytree node, as docs/reference/formats.md describes it.
IValue constant(const json& tree) {
  if (!tree.contains("float")) return plain_value(tree.at("value"));
  const std::string text = tree.at("float");
  double number = 0;
  std::from_chars(text.data(), text.data() + text.size(), number);
  return number;
}

// Returns a pytree of that structure and type, whose leaves come from `next` in order.
IValue unflatten(const json& tree, c10::TypePtr type, std::vector<Tensor>::const_iterator& next) {
  const std::string kind = tree.at("kind");
  if (kind == "tensor") return to_aten(*next++);
  if (kind == "constant") return constant(tree);
  if (const auto optional = type->cast<c10::OptionalType>()) type = optional->getElementType();
  const json items = tree.value("items", json::array());
  if (const auto dict_type = type->cast<c10::DictType>()) {
    c10::impl::GenericDict dict(dict_type->getKeyType(), dict_type->getValueType());
    for (size_t index = 0; index < items.size(); ++index) {
      dict.insert(plain_value(tree.at("keys").at(index)),
                  unflatten(items[index], dict_type->getValueType(), next));
    }
    return dict;
  }
  if (const auto list_type = type->cast<c10::ListType>()) {
    c10::impl::GenericList list(list_type->getElementType());
    for (const json& item : items)
      list.push_back(unflatten(item, list_type->getElementType(), next));
    return list;
  }
  const auto tuple_type = type->expect<c10::TupleType>();
  std::vector<IValue> parts;
  for (const json& item : items) {
    parts.push_back(unflatten(item, tuple_type->elements().at(parts.size()), next));
  }
  return c10::ivalue::Tuple::createNamed(std::move(parts), tuple_type);
}

void flatten(const json& tree, const IValue& value, std::vector<Tensor>& outputs) {
  const auto require = [](bool holds) {
    if (!holds)
      throw std::runtime_error("The module's result is not nested as its signature says.");
  };
  if (tree.at("kind") == "tensor" || tree.at("kind") == "number") {
    const at::Tensor tensor =
        value.isTensor() ? value.toTensor() : at::scalar_to_tensor(value.toScalar());
    outputs.push_back(from_aten(tensor.clone(at::MemoryFormat::Contiguous)));
    return;
  }
  if (tree.at("kind") == "constant") {
    require(value == constant(tree));
    return;
  }
  const json items = tree.value("items", json::array());
  std::vector<IValue> parts;
  if (value.isGenericDict()) {
    require(value.toGenericDict().size() == items.size());
    for (const json& key : tree.value("keys", json::array())) {
      parts.push_back(value.toGenericDict().at(plain_value(key)));
    }
  } else {
    parts = value.isTuple() ? value.toTupleRef().elements().vec() : value.toListRef().vec();
  }
  require(parts.size() == items.size());
  for (size_t index = 0; index < parts.size(); ++index)
    flatten(items[index], parts[index], outputs);
}

// Returns the submodule that owns the attribute at a dotted path, and the attribute's name.
std::pair<Module, std::string> locate(Module module, const std::string& path) {
  size_t start = 0;
  for (size_t dot; (dot = path.find('.', start)) != std::string::npos; start = dot + 1) {
    module = module.attr(path.substr(start, dot - start)).toModule();
  }
  return {module, path.substr(start)};
}

class ScriptSession final : public Session {
 public:
  ScriptSession(Module module, const json& details, const std::vector<TensorSpec>& state,
                int threads)
      : module_(std::move(module)), details_(details), threads_(threads) {
    const std::set<std::string> buffers = details.at("buffers");
    for (const TensorSpec& spec : state) {
      if (buffers.count(spec.name)) buffers_.push_back(spec);
    }
    initial_ = copy_buffers();
    for (const std::string path : details.at("handles")) {
      const auto [owner, name] = locate(module_, path);
      artifacts_.emplace(path.substr(0, path.size() - name.size()),
                         artifact_of(owner.attr(name).toModule().attr("handle").toTensor()));
    }
  }

  void reset() override {
    set_buffers(initial_);
    for (const auto& [prefix, artifact] : artifacts_) artifact.reset();
  }

  State snapshot() const override {
    State state = copy_buffers();
    for (const auto& [prefix, artifact] : artifacts_) {
      for (const auto& [name, tensor] : session_of(artifact).snapshot()) {
        state.emplace(prefix + name, tensor);
      }
    }
    return state;
  }

  void restore(const State& snapshot) override {
    set_buffers(snapshot);
    for (const auto& [prefix, artifact] : artifacts_) {
      State inner;
      for (const TensorSpec& spec : artifact.manifest().signature.state) {
        inner.emplace(spec.name, snapshot.at(prefix + spec.name));
      }
      session_of(artifact).restore(inner);
    }
  }

  std::vector<Tensor> run(const MethodSignature& signature,
                          const std::vector<Tensor>& inputs) override {
    const ThreadCountScope scope(threads_);
    const c10::InferenceMode no_inference_mode(false);
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    // TorchScript's optimizer would compile kernels of its own.
    const torch::jit::GraphOptimizerEnabledGuard no_optimizer(false);
    const json& trees = details_.at("methods").at(signature.name);
    const torch::jit::Method method = module_.get_method(signature.name);
    const c10::FunctionSchema& schema = method.function().getSchema();
    torch::jit::Kwargs arguments;
    auto next = inputs.begin();
    for (const json& parameter : trees.at("parameters")) {
      const std::string name = parameter.at("name");
      const c10::Argument& declared =
          schema.arguments().at(schema.argumentIndexWithName(name).value());
      arguments.emplace(name, unflatten(parameter.at("nest"), declared.type(), next));
    }
    std::vector<Tensor> outputs;
    try {
      flatten(trees.at("result"), method({}, arguments), outputs);
    } catch (const std::exception& error) {
      const std::string text = error.what();
      const size_t found = text.rfind(kNestedInputError);
      if (found == std::string::npos) {
        throw_if_input_error(signature.name, text);
        throw;
      }
      const size_t start = found + kNestedInputError.size();
      throw InputError(text.substr(start, text.find('\n', start) - start));
    }
    return outputs;
  }

 private:
  State copy_buffers() const {
    State state;
    for (const TensorSpec& spec : buffers_) {
      const auto [owner, name] = locate(module_, spec.name);
      state.emplace(spec.name, copy_from_aten(owner.attr(name).toTensor()));
    }
    return state;
  }

  void set_buffers(const State& state) {
    for (const TensorSpec& spec : buffers_) {
      auto [owner, name] = locate(module_, spec.name);
      owner.setattr(name, copy_to_aten(spec, state.at(spec.name), at::kCPU));
    }
  }

  Module module_;
  const json& details_;
  const int threads_;
  std::vector<TensorSpec> buffers_;  // The module's own state.
  State initial_;
  std::map<std::string, Artifact> artifacts_;  // By the prefix that their state's names have here.
};

class ScriptProgram final : public Program {
 public:
  ScriptProgram(const Manifest& manifest, std::string content, int threads)
      : details_(json::parse(manifest.details_json)),
        threads_(threads),
        state_specs_(manifest.signature.state),
        content_(std::move(content)),
        unused_(read()) {
    if (state_specs_.empty()) std::string().swap(content_);
  }

  // State lives in the module, so a session that has state needs a module of its own.
  std::unique_ptr<Session> new_session() const override {
    const c10::InferenceMode no_inference_mode(false);
    const std::lock_guard lock(mutex_);
    const std::optional<Module> module =
        state_specs_.empty() ? unused_ : std::exchange(unused_, {});
    return recoverable(std::make_unique<ScriptSession>(module ? *module : read(), details_,
                                                       state_specs_, threads_),
                       state_specs_);
  }

 private:
  Module read() const {
    const c10::InferenceMode no_inference_mode(false);
    std::istringstream stream(content_);
    return torch::jit::load(stream);
  }

  const json details_;
  const int threads_;
  const std::vector<TensorSpec> state_specs_;
  std::string content_;  // The file may have changed by the time a new instance is made.
  mutable std::mutex mutex_;
  mutable std::optional<Module> unused_;
};

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  const Manifest& manifest = request.manifest;
  check_version(manifest, "torch", TORCH_VERSION, /*allow_newer=*/true);
  return std::make_unique<ScriptProgram>(manifest, read_file(request.path("code")),
                                         request.threads);
}

const bool kRegistered = register_backend("torchscript", load_program);

}  // namespace
}  // namespace torch_artifacts
