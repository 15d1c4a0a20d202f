// Runs AOTInductor packages. The stock package loader would give each method its own weights.

#include <fcntl.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>
#include <torch/version.h>
#include <unistd.h>

#include <algorithm>
#include <fstream>
#include <mutex>
#include <nlohmann/json.hpp>
#include <sstream>
#include <unordered_map>

#include "torch_artifacts/backends/libtorch.h"
#include "torch_artifacts/cpus.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/pages.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/scratch.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;
using nlohmann::json;
using AotiConstants = std::unordered_map<std::string, at::Tensor>;
using AotiRunner = torch::inductor::AOTIModelContainerRunnerCpu;

// Copies one zip entry. Entries are stored uncompressed, and the manifest has their offsets.
void copy_entry(const fs::path& package, const json& entry, std::ostream& destination) {
  std::ifstream source;
  source.exceptions(std::ios::failbit | std::ios::badbit);
  source.open(package, std::ios::binary);
  source.seekg(entry.at("offset").get<std::streamoff>());
  std::vector<char> chunk(1 << 20);
  for (uint64_t left = entry.at("size"); left > 0; left -= source.gcount()) {
    source.read(chunk.data(), std::min<uint64_t>(left, chunk.size()));
    destination.write(chunk.data(), source.gcount());
  }
}

std::string read_entry(const fs::path& package, const json& entry) {
  std::ostringstream bytes;
  copy_entry(package, entry, bytes);
  return std::move(bytes).str();
}

// Returns the same path for every folder, so that dlopen reuses the code of an artifact that is
// loaded again. Libraries are never unloaded.
std::string stable_path(const Scratch& scratch) {
  static const int reserved = open("/proc", O_RDONLY | O_CLOEXEC);
  const int folder = open(scratch.folder().c_str(), O_RDONLY | O_CLOEXEC);
  const int error = dup3(folder, reserved, O_CLOEXEC) < 0 ? errno : 0;
  close(folder);
  if (error) throw std::system_error(error, std::generic_category(), scratch.folder().string());
  return concat("/proc/self/fd/", reserved);
}

// Extracts a library with its companion files, and returns its path. All are named after a hash of
// their contents, since libtorch finds them by the library's stem.
std::string extract_library(const Scratch& scratch, const fs::path& package, const json& entries) {
  std::string contents;
  for (const json& entry : entries) contents += read_entry(package, entry);
  const std::string stem = sha256_of(contents);
  for (const json& entry : entries) {
    scratch.write(stem + fs::path(entry.at("name").get<std::string>()).extension().string(),
                  [&](std::ostream& file) { copy_entry(package, entry, file); });
  }
  return concat(stable_path(scratch), "/", stem, ".so");
}

// Returns whether the weights are plain tensors, and aligned in the file, as from format 2 on.
bool can_map(const AotiConstants& constants, const json& blob) {
  const auto is_packed = [](const auto& entry) { return entry.second.is_mkldnn(); };
  return blob.at("offset").get<uint64_t>() % 64 == 0 &&
         std::none_of(constants.begin(), constants.end(), is_packed);
}

// Makes the constants views of the blob at that address. Their memory is a copy of it.
void move_to(char* blob, AotiConstants& constants) {
  uintptr_t start = UINTPTR_MAX;
  for (const auto& [name, tensor] : constants) {
    if (tensor.numel()) start = std::min(start, uintptr_t(tensor.storage().data()));
  }
  for (auto& [name, tensor] : constants) {
    if (!tensor.numel()) continue;
    tensor = at::for_blob(blob + (uintptr_t(tensor.storage().data()) - start), tensor.sizes())
                 .strides(tensor.strides())
                 .storage_offset(tensor.storage_offset())
                 .options(tensor.options())
                 .make_tensor();
  }
}

// Returns the runner of one method's library. All methods share the constants.
std::unique_ptr<AotiRunner> borrowing_runner(const std::string& library,
                                             const AotiConstants& constants) {
  auto runner = std::make_unique<AotiRunner>(library, /*num_models=*/available_cpus());
  AotiConstants borrowed;
  for (const auto& entry : runner->getConstantNamesToOriginalFQNs()) {
    borrowed.emplace(entry.first, constants.at(entry.first));
  }
  runner->update_constant_buffer(borrowed, /*use_inactive=*/false,
                                 /*validate_full_updates=*/true, /*user_managed=*/true);
  return runner;
}

class AotiProgram final : public AtenProgram {
 public:
  explicit AotiProgram(const LoadRequest& request)
      : AtenProgram(request.manifest.signature, /*needs_recovery=*/true, at::kCPU),
        threads_(request.threads) {
    const json details = json::parse(request.manifest.details_for(request.cpu));
    const fs::path package = request.path("code");
    if (!details.at("state").is_null()) {
      initial_state_ = Safetensors::parse(read_entry(package, details.at("state"))).tensors;
    }
    try {
      start_models(package, details, request.mmap);
    } catch (const std::exception& error) {
      throw LoadError(concat("Cannot unpack and start the artifact: ", error.what(),
                             "\nTMPDIR must name a writable folder that allows execution and has "
                             "room for it."));
    }
  }

 private:
  std::vector<Tensor> run(const MethodSignature& method, std::vector<at::Tensor>& state,
                          const std::vector<Tensor>& inputs) const override {
    const std::vector<at::Tensor> arguments = aten_arguments(state, inputs);
    const ThreadCountScope scope(threads_);
    // The caller's autocast would change the dtype of what ATen passes to compiled code.
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    std::vector<Tensor> outputs;
    try {
      for (at::Tensor& output : models_.at(method.name)->run(arguments)) {
        outputs.push_back(from_aten(std::move(output)));
      }
    } catch (const std::exception& error) {
      throw_if_input_error(method.name, error.what());
      throw;
    }
    return outputs;
  }

  void start_models(const fs::path& package, const json& details, bool mapped) {
    // libtorch's constructors are reported to corrupt memory when they run concurrently.
    static std::mutex construction;
    const std::lock_guard lock(construction);
    const Scratch scratch;  // Libraries need their files only while they are being loaded.
    std::vector<std::string> libraries;
    for (const json& model : details.at("models")) {
      libraries.push_back(extract_library(scratch, package, model.at("entries")));
    }
    // The last library lists every constant.
    weights_owner_ = std::make_unique<AotiRunner>(libraries.at(libraries.size() - 1), 1);
    weights_owner_->update_constant_buffer_from_blob(scratch.write(
        "weights", [&](std::ostream& file) { copy_entry(package, details.at("weights"), file); }));
    AotiConstants constants = weights_owner_->extract_constants_map(/*use_inactive=*/false);
    if (mapped && can_map(constants, details.at("weights"))) {
      const OpenFile file(package);
      mapping_ = map_pages(file.size(), file.descriptor());
      move_to(mapping_.get() + details.at("weights").at("offset").get<size_t>(), constants);
      weights_owner_.reset();
    }
    auto library = libraries.begin();
    for (const json& model : details.at("models")) {
      models_.emplace(model.at("method"), borrowing_runner(*library++, constants));
    }
  }

  const int threads_;
  std::unique_ptr<AotiRunner> weights_owner_;
  std::shared_ptr<char> mapping_;  // With `mmap`, it takes the place of that owner.
  std::map<std::string, std::unique_ptr<AotiRunner>> models_;
};

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  check_version(request.manifest, "torch", TORCH_VERSION);
  return std::make_unique<AotiProgram>(request);
}

const bool kRegistered = register_backend("aoti", load_program);

}  // namespace
}  // namespace torch_artifacts
