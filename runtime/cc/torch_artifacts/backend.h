// The interface of a back end's runtime. Linking one into a program registers it.
// A back end for GPUs uses the calling thread's current one.
#ifndef TORCH_ARTIFACTS_BACKEND_H_
#define TORCH_ARTIFACTS_BACKEND_H_

#include <any>
#include <filesystem>
#include <memory>
#include <string>
#include <vector>

#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

// One copy of the state. If there is any, its calls come one at a time.
class Session {
 public:
  virtual ~Session() = default;

  // Takes checked inputs in their compiled layout. The outputs own their memory. A call that fails
  // leaves the state as it was.
  virtual std::vector<Tensor> run(const MethodSignature& method,
                                  const std::vector<Tensor>& inputs) = 0;
  virtual void reset() = 0;

  // Returns the state, in a form that later calls do not change.
  virtual std::any snapshot() const = 0;
  virtual void restore(const std::any& snapshot) = 0;
};

// Code and weights. It outlives its sessions.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Session> new_session() const = 0;
};

// `threads` is 0 for the back end's own setting.
using ProgramLoader = std::unique_ptr<Program> (*)(const Manifest& manifest,
                                                   const std::filesystem::path& folder,
                                                   int threads);

class Artifact;

// For a back end that holds other artifacts, and makes their calls one at a time.
Session& session_of(const Artifact& artifact);

// Returns true, so that it can initialize a global.
bool register_backend(const std::string& name, ProgramLoader loader);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_BACKEND_H_
