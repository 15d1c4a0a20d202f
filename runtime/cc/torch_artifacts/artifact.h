// Loads the artifacts that rules_torch_export builds, and checks every call against the manifest.
#ifndef TORCH_ARTIFACTS_ARTIFACT_H_
#define TORCH_ARTIFACTS_ARTIFACT_H_

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

struct LoadOptions {
  std::string device;  // Such as "cuda:1". Empty for the CPU or the current GPU, as built.
  int threads = 0;     // For each call. 0 leaves the back end's own setting.
  bool verify = true;  // Whether to check each file's SHA-256. Sizes are always checked.
};

struct Instance;
class Session;

// One method of an artifact, bound to that instance's state, which it keeps alive.
class Method {
 public:
  const MethodSignature& signature() const { return *signature_; }

  // Inputs and outputs are in the signature's order. Throws InputError.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;

  // The same, by the names in the signature.
  std::map<std::string, Tensor> call_named(const std::map<std::string, Tensor>& inputs) const;

 private:
  friend class Artifact;
  Method(std::shared_ptr<Instance> instance, const MethodSignature& signature);

  std::shared_ptr<Instance> instance_;
  const MethodSignature* signature_;
};

// A handle: its copies share one state. Any number of threads may call it.
class Artifact {
 public:
  const Manifest& manifest() const;

  // Where its inputs and outputs are.
  DLDevice device() const;

  // Calls `forward`, or the only method.
  std::vector<Tensor> operator()(const std::vector<Tensor>& inputs) const;

  // Throws InputError if there is none.
  Method method(std::string_view name) const;

  // Puts the state back to its initial value.
  void reset() const;

  // Another instance over the same code and weights, with its own initial state.
  Artifact new_instance() const;

 private:
  friend Artifact load(const std::filesystem::path& path, const LoadOptions& options);
  friend Session& session_of(const Artifact& artifact);
  explicit Artifact(std::shared_ptr<Instance> instance);

  std::shared_ptr<Instance> instance_;
};

// Takes the artifact or its manifest, which lie in one folder. Throws LoadError.
Artifact load(const std::filesystem::path& path, const LoadOptions& options = {});

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_ARTIFACT_H_
