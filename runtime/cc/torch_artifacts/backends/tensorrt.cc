// Runs TensorRT engines, alone or within TorchScript. It reaches torch_tensorrt's runtime by the
// names that it registers, and so needs none of TensorRT's headers.

#include <ATen/core/dispatch/Dispatcher.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>
#include <torch/custom_class.h>

#include <nlohmann/json.hpp>

#include "torch_artifacts/backends/libtorch_gpu.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

libtorch_gpu::Function engine_function(const std::vector<std::string>& fields) {
  const auto type = torch::getCustomClass("__torch__.torch.classes.tensorrt.Engine");
  const auto execute =
      c10::Dispatcher::singleton().findSchemaOrThrow("tensorrt::execute_engine", "");
  const c10::IValue engine = c10::ivalue::Object::create(c10::StrongTypePtr(nullptr, type), 1);
  type->getMethod("__init__")({engine, fields});
  return [execute, engine](std::vector<at::Tensor> inputs) {
    torch::jit::Stack stack{std::move(inputs), engine};
    execute.callBoxed(stack);
    return stack.at(0).toTensorVector();
  };
}

libtorch_gpu::Function script_function(const torch::jit::Module& method) {
  return [forward = method.get_method("forward")](std::vector<at::Tensor> inputs) {
    // TorchScript's optimizer would compile kernels of its own.
    const torch::jit::GraphOptimizerEnabledGuard no_optimizer(false);
    return forward({std::move(inputs)}).toTensorVector();
  };
}

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  const Manifest& manifest = request.manifest;
  if (!manifest.versions.count(TENSORRT_NAME)) {
    throw LoadError(concat("This program links ", TENSORRT_NAME,
                           ", but the artifact needs the other TensorRT. Depend on just one of "
                           "@rules_torch_export//runtime/cc:tensorrt and :tensorrt_classic."));
  }
  check_version(manifest, "torch_tensorrt", TORCH_TENSORRT_WHEEL_VERSION);
  const std::filesystem::path path = request.path("code");
  const auto details = nlohmann::json::parse(manifest.details_json);
  libtorch_gpu::Functions functions;
  if (details.at("format") == "torchscript") {
    const torch::jit::Module module = torch::jit::load(path, libtorch_gpu::device_of(manifest));
    for (const auto& [method, entry] : details.at("methods").items()) {
      functions[method] = script_function(module.attr(entry.at("module")).toModule());
    }
  } else {
    for (const auto& [method, entry] : details.at("methods").items()) {
      std::vector<std::string> fields = entry.at("engines").at(0).at("fields");
      fields.at(details.at("plan_field")) = read_file(path);
      functions[method] = engine_function(fields);
    }
  }
  return std::make_unique<libtorch_gpu::FunctionProgram>(request, std::move(functions),
                                                         /*needs_recovery=*/false);
}

const bool kRegistered = register_backend("tensorrt", load_program);

}  // namespace
}  // namespace torch_artifacts
