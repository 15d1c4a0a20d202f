#include "torch_artifacts/artifact.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "torch_artifacts/arguments.h"
#include "torch_artifacts/backend.h"
#include "torch_artifacts/forking.h"
#include "torch_artifacts/on_gpu.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

struct Instance {
  Instance(std::shared_ptr<const Manifest> manifest, std::shared_ptr<const Program> program,
           DLDevice device)
      : device(device),
        manifest(std::move(manifest)),
        program(std::move(program)),
        session(this->program->new_session()) {}

  // Locks the state, if there is any. Calls without state need not wait for each other.
  std::unique_lock<std::mutex> lock_state() {
    if (manifest->signature.state.empty()) return {};
    return std::unique_lock(state_mutex);
  }

  const DLDevice device;
  const std::shared_ptr<const Manifest> manifest;
  const std::shared_ptr<const Program> program;
  const std::unique_ptr<Session> session;
  std::mutex state_mutex;
};

namespace {

std::map<std::string, ProgramLoader>& backends() {
  static std::map<std::string, ProgramLoader> loaders;
  return loaders;
}

// Returns the manifest, given its own path or its artifact's. Symlinks are not resolved: under
// Bazel, their targets may be in different folders.
Manifest read_manifest_of(const std::filesystem::path& path) {
  const std::string name = path.filename().string();
  const size_t stem = name.size() - std::min(name.size(), kManifestSuffix.size());
  if (name.substr(stem) == kManifestSuffix) return Manifest::read(path);

  Manifest manifest =
      Manifest::read(path.parent_path() / concat(path.stem().string(), kManifestSuffix));
  if (std::none_of(manifest.files.begin(), manifest.files.end(),
                   [&](const File& file) { return file.name == name; })) {
    throw LoadError(concat("The manifest of ", path.string(), " describes ",
                           manifest.files.front().name, " instead."));
  }
  return manifest;
}

}  // namespace

bool register_backend(const std::string& name, ProgramLoader loader) {
  backends()[name] = loader;
  return true;
}

Session& session_of(const Artifact& artifact) { return *artifact.instance_->session; }

Artifact load(const std::filesystem::path& path, const LoadOptions& options) {
  if (options.threads < 0) {
    throw LoadError(concat("threads must not be negative, got ", options.threads, "."));
  }
  const auto manifest = std::make_shared<const Manifest>(read_manifest_of(path));
  const auto backend = backends().find(manifest->backend);
  if (backend == backends().end()) {
    throw LoadError(concat(
        "The runtime of back end '", manifest->backend,
        "' is not linked in. Depend on @rules_torch_export//runtime/cc:", manifest->backend, "."));
  }
  const DLDevice device = check_hardware(manifest->target, options.device);
  check_files(*manifest, path.parent_path(), options.verify);
  try {
    const DelayFork delay;
    const auto load = [&] {
      return backend->second(*manifest, path.parent_path(), options.threads);
    };
    return Artifact(std::make_shared<Instance>(
        manifest, device.device_type == kDLCUDA ? on_gpu(load, device.device_id) : load(), device));
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    throw LoadError(concat("Cannot load ", path.string(), ": ", error.what()));
  }
}

Artifact::Artifact(std::shared_ptr<Instance> instance) : instance_(std::move(instance)) {}

const Manifest& Artifact::manifest() const { return *instance_->manifest; }

DLDevice Artifact::device() const { return instance_->device; }

std::vector<Tensor> Artifact::operator()(const std::vector<Tensor>& inputs) const {
  const std::vector<MethodSignature>& methods = manifest().signature.methods;
  return (methods.size() == 1 ? Method(instance_, methods.front()) : method("forward"))(inputs);
}

Method Artifact::method(std::string_view name) const {
  const std::vector<MethodSignature>& methods = manifest().signature.methods;
  for (const MethodSignature& method : methods) {
    if (method.name == name) return Method(instance_, method);
  }
  std::vector<std::string> names;
  for (const MethodSignature& method : methods) names.push_back(method.name);
  throw InputError(concat("there is no method '", name, "'; the artifact has ", join(names)));
}

void Artifact::reset() const {
  const DelayFork delay;
  const auto lock = instance_->lock_state();
  instance_->session->reset();
}

Artifact Artifact::new_instance() const {
  const DelayFork delay;
  return Artifact(
      std::make_shared<Instance>(instance_->manifest, instance_->program, instance_->device));
}

Method::Method(std::shared_ptr<Instance> instance, const MethodSignature& signature)
    : instance_(std::move(instance)), signature_(&signature) {}

std::vector<Tensor> Method::operator()(const std::vector<Tensor>& inputs) const {
  check_inputs(*signature_, instance_->manifest->signature.dims, inputs, instance_->device);
  std::vector<Tensor> laid_out;
  laid_out.reserve(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    laid_out.push_back(inputs[index].in_layout(signature_->inputs[index].layout));
  }
  const DelayFork delay;
  const auto lock = instance_->lock_state();
  return instance_->session->run(*signature_, laid_out);
}

std::map<std::string, Tensor> Method::call_named(
    const std::map<std::string, Tensor>& inputs) const {
  std::vector<Tensor> outputs = (*this)(order_inputs(*signature_, inputs));
  std::map<std::string, Tensor> named;
  for (size_t index = 0; index < outputs.size(); ++index) {
    named.emplace(signature_->outputs.at(index).name, std::move(outputs[index]));
  }
  return named;
}

}  // namespace torch_artifacts
