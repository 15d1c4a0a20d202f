// Runs AOTInductor packages on a GPU, through libtorch's own loader.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/version.h>

#include <nlohmann/json.hpp>

#include "torch_artifacts/backends/libtorch_gpu.h"
#include "torch_artifacts/preflight.h"

namespace torch_artifacts {
namespace {

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  const Manifest& manifest = request.manifest;
  check_version(manifest, "torch", TORCH_VERSION);
  const auto details = nlohmann::json::parse(manifest.details_json);
  libtorch_gpu::Functions functions;
  for (const auto& [method, model] : details.at("models").items()) {
    const auto loader = std::make_shared<torch::inductor::AOTIModelPackageLoader>(
        request.path("code").string(), model.get<std::string>(),
        /*run_single_threaded=*/false, /*num_runners=*/1,
        libtorch_gpu::device_of(manifest).index());
    functions[method] = [loader](std::vector<at::Tensor> inputs) { return loader->run(inputs); };
  }
  return std::make_unique<libtorch_gpu::FunctionProgram>(request, std::move(functions),
                                                         /*needs_recovery=*/true);
}

const bool kRegistered = register_backend("aoti_cuda", load_program);

}  // namespace
}  // namespace torch_artifacts
