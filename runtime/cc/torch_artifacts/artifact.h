// Loads the artifacts that rules_torch_export builds, and checks every call against the manifest.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/generation.h"
#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

struct LoadOptions {
  std::string device;  // Such as "cuda:1". A GPU artifact defaults to the current GPU.
  int threads = 0;     // How many threads a call uses. 0 means the CPUs that the process may use.
  bool verify = true;  // Whether to check each file's SHA-256. Sizes are always checked.
  // Whether to map the weights, so that all processes which load them share one copy. The files
  // must then not be overwritten while the artifact is loaded.
  bool mmap = false;
  std::string cpu;  // The CPU level to run. By default, the best that the artifact and CPU have.
};

struct Instance;
class Session;

// One method of an artifact, bound to that instance's state, which it keeps alive.
class Method {
 public:
  const MethodSignature& signature() const { return *signature_; }

  // Calls the method. Inputs and outputs are in the signature's order. Throws InputError.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;

  // Calls the method, with inputs and outputs keyed by their names in the signature.
  std::map<std::string, Tensor> call_named(const std::map<std::string, Tensor>& inputs) const;

 private:
  friend class Artifact;
  Method(std::shared_ptr<Instance> instance, const MethodSignature& signature);

  std::shared_ptr<Instance> instance_;
  const MethodSignature* signature_;
};

// A handle to a loaded model. Copies share one state. Any number of threads may call it.
class Artifact {
 public:
  const Manifest& manifest() const;

  // Returns the device of its inputs and outputs.
  DLDevice device() const;

  // Returns the CPU level of the code that it runs.
  const std::string& cpu_level() const;

  // Returns the content of each asset, by its file's name.
  const std::map<std::string, std::string>& assets() const;

  // Calls `forward`, or the only method.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;

  // Returns the model's method of that name, or throws InputError.
  Method method(std::string_view name) const;

  // Returns the tokens that a huggingface_model generates after a prompt, or from its encoder's
  // input. Each call has a KV cache of its own. Throws InputError.
  Tokens generate(const Tokens& input_ids, const GenerateOptions& options = {},
                  const TokenCallback& on_token = nullptr) const;

  // Does the same for each prompt. As many are decoded together as the model's `batch` dim allows.
  std::vector<Tokens> generate_batch(const std::vector<Tokens>& prompts,
                                     const GenerateOptions& options = {},
                                     const BatchTokenCallback& on_token = nullptr) const;

  // Does what `generate` does for a speech model, given the features of one sound.
  Tokens generate_from_features(const Tensor& input_features, const GenerateOptions& options,
                                const TokenCallback& on_token = nullptr) const;

  // Restores the initial state.
  void reset() const;

  // Returns a copy of the state, which any artifact of the same model can load.
  std::string save_state() const;

  // Replaces the state with what `save_state` returned, or throws InputError.
  void load_state(std::string_view saved) const;

  // Returns another instance that shares the code and weights, with its own initial state.
  Artifact new_instance() const;

 private:
  friend Artifact load(const std::filesystem::path& path, const LoadOptions& options);
  friend Session& session_of(const Artifact& artifact);
  explicit Artifact(std::shared_ptr<Instance> instance);

  std::shared_ptr<Instance> instance_;
};

// Loads an artifact by its own path or its manifest's, which is beside it. Throws LoadError.
Artifact load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace torch_artifacts
