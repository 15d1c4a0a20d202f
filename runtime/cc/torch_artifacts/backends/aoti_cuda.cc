// Runs AOTInductor packages on a GPU, through libtorch's own loader.

#include <torch/csrc/inductor/aoti_package/model_package_loader.h>
#include <torch/version.h>

#include <nlohmann/json.hpp>

#include "torch_artifacts/backends/gpu_state.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/recovery.h"

namespace torch_artifacts {
namespace {

class AotiProgram final : public gpu_state::StateProgram {
 public:
  AotiProgram(const Manifest& manifest, const std::filesystem::path& folder,
              gpu_state::Functions functions)
      : StateProgram(manifest, folder, std::move(functions)), state_(manifest.signature.state) {}

  std::unique_ptr<Session> new_session() const override {
    return recoverable(StateProgram::new_session(), state_);
  }

 private:
  const std::vector<TensorSpec> state_;
};

std::unique_ptr<Program> load_program(const Manifest& manifest, const std::filesystem::path& folder,
                                      int /*threads*/) {
  check_version(manifest, "torch", TORCH_VERSION);
  const auto details = nlohmann::json::parse(manifest.details_json);
  gpu_state::Functions functions;
  for (const auto& [method, model] : details.at("models").items()) {
    const auto loader = std::make_shared<torch::inductor::AOTIModelPackageLoader>(
        (folder / manifest.files.front().name).string(), model.get<std::string>(),
        /*run_single_threaded=*/false, /*num_runners=*/1, gpu_state::device_of(manifest).index());
    functions[method] = [loader](std::vector<at::Tensor> inputs) { return loader->run(inputs); };
  }
  return std::make_unique<AotiProgram>(manifest, folder, std::move(functions));
}

const bool kRegistered = register_backend("aoti_cuda", load_program);

}  // namespace
}  // namespace torch_artifacts
