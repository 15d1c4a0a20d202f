#include "torch_artifacts/artifact.h"

#include <algorithm>
#include <mutex>
#include <utility>

#include "torch_artifacts/arguments.h"
#include "torch_artifacts/backend.h"
#include "torch_artifacts/cpus.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/forking.h"
#include "torch_artifacts/on_gpu.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/saved_state.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

// What all instances of an artifact share.
struct Loaded {
  const MethodSignature& variant(const std::string& name) const {
    return *std::find_if(compiled.signature.methods.begin(), compiled.signature.methods.end(),
                         [&](const MethodSignature& each) { return each.name == name; });
  }

  Manifest manifest;
  Manifest compiled;  // The same, with each variant as a method. The back end sees this one.
  DLDevice device;
  std::string cpu;
  std::map<std::string, std::string> assets;
  std::unique_ptr<const Program> program;
};

struct Instance {
  explicit Instance(std::shared_ptr<const Loaded> shared)
      : loaded(std::move(shared)), session(loaded->program->new_session()) {}

  // Locks the state, if there is any. Calls without state need not wait for each other.
  std::unique_lock<std::mutex> lock_state() {
    if (loaded->manifest.signature.state.empty()) return {};
    return std::unique_lock(state_mutex);
  }

  const std::shared_ptr<const Loaded> loaded;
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
                           manifest.file("code")->name, " instead."));
  }
  return manifest;
}

// Returns each asset by its path below its first folder, which is named after the artifact.
std::map<std::string, std::string> read_assets(const Manifest& manifest,
                                               const std::filesystem::path& folder) {
  std::map<std::string, std::string> assets;
  for (const File& file : manifest.files) {
    if (file.role != "asset") continue;
    assets[file.name.substr(file.name.find('/') + 1)] = read_file(folder / file.name);
  }
  return assets;
}

}  // namespace

std::filesystem::path LoadRequest::path(const std::string& role) const {
  const File* file = manifest.file(role, cpu);
  if (!file) throw std::invalid_argument(concat("its manifest lists no file of ", role));
  return folder / file->name;
}

bool register_backend(const std::string& name, ProgramLoader loader) {
  backends()[name] = loader;
  return true;
}

Session& session_of(const Artifact& artifact) { return *artifact.instance_->session; }

Artifact load(const std::filesystem::path& path, const LoadOptions& options) {
  if (options.threads < 0) {
    throw LoadError(concat("threads must not be negative, got ", options.threads, "."));
  }
  const auto loaded = std::make_shared<Loaded>();
  const Manifest& manifest = loaded->manifest = read_manifest_of(path);
  const auto backend = backends().find(manifest.backend);
  if (backend == backends().end()) {
    throw LoadError(concat(
        "The runtime of back end '", manifest.backend,
        "' is not linked in. Depend on @rules_torch_export//runtime/cc:", manifest.backend, "."));
  }
  const DLDevice device = loaded->device = check_hardware(manifest.target, options.device);
  loaded->cpu = choose_cpu(manifest.target, options.cpu);
  loaded->compiled = manifest;
  loaded->compiled.signature = manifest.signature.with_variants_as_methods();
  const LoadRequest request{loaded->compiled, path.parent_path(), options.threads, options.mmap,
                            loaded->cpu};
  check_files(manifest, request.folder, options.verify);
  forget_available_cpus();
  try {
    const DelayFork delay;
    const auto load = [&] { return backend->second(request); };
    loaded->program = device.device_type == kDLCUDA ? on_gpu(load, device.device_id) : load();
    loaded->assets = read_assets(manifest, request.folder);
    return Artifact(std::make_shared<Instance>(loaded));
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    throw LoadError(concat("Cannot load ", path.string(), ": ", error.what()));
  }
}

Artifact::Artifact(std::shared_ptr<Instance> instance) : instance_(std::move(instance)) {}

const Manifest& Artifact::manifest() const { return instance_->loaded->manifest; }

DLDevice Artifact::device() const { return instance_->loaded->device; }

const std::string& Artifact::cpu_level() const { return instance_->loaded->cpu; }

const std::map<std::string, std::string>& Artifact::assets() const {
  return instance_->loaded->assets;
}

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

std::string Artifact::save_state() const {
  const State state = [&] {
    const DelayFork delay;
    const auto lock = instance_->lock_state();
    return instance_->session->snapshot();
  }();
  return serialize_state(manifest(), state);
}

void Artifact::load_state(std::string_view saved) const {
  const State state = parse_state(manifest(), saved);
  const DelayFork delay;
  const auto lock = instance_->lock_state();
  instance_->session->restore(state);
}

Artifact Artifact::new_instance() const {
  const DelayFork delay;
  return Artifact(std::make_shared<Instance>(instance_->loaded));
}

Method::Method(std::shared_ptr<Instance> instance, const MethodSignature& signature)
    : instance_(std::move(instance)), signature_(&signature) {}

std::vector<Tensor> Method::operator()(const std::vector<Tensor>& inputs) const {
  const Loaded& loaded = *instance_->loaded;
  check_inputs(*signature_, loaded.manifest.signature.dims, inputs, loaded.device);
  const MethodSignature& code =
      signature_->variants.empty() ? *signature_ : loaded.variant(variant_for(*signature_, inputs));
  std::vector<Tensor> laid_out;
  laid_out.reserve(inputs.size());
  for (size_t index = 0; index < inputs.size(); ++index) {
    laid_out.push_back(inputs[index].in_layout(code.inputs[index].layout));
  }
  const DelayFork delay;
  const auto lock = instance_->lock_state();
  return instance_->session->run(code, laid_out);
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
