// What the runtime needs from a back end: a Program, which makes a Session for each instance. Most
// back ends subclass BaseProgram in state.h. Each calls register_backend when its library is linked
// in, and runs on the calling thread's current GPU if it uses one.
#pragma once

#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

using State = std::map<std::string, Tensor>;  // By name in the signature. It is on the CPU.

// One instance's state. If the model has state, the runtime makes one call at a time.
class Session {
 public:
  virtual ~Session() = default;

  // Takes checked inputs in their compiled layout. The outputs own their memory. A call that fails
  // leaves the state as it was.
  virtual std::vector<Tensor> run(const MethodSignature& method,
                                  const std::vector<Tensor>& inputs) = 0;
  virtual void reset() = 0;

  // These return a copy of the state, and replace the state with a copy of such a snapshot.
  virtual State snapshot() const = 0;
  virtual void restore(const State& snapshot) = 0;
};

// The loaded code and weights, which all instances share. It outlives its sessions.
class Program {
 public:
  virtual ~Program() = default;
  virtual std::unique_ptr<Session> new_session() const = 0;
};

struct LoadRequest {
  // Returns the path of the artifact's code, weights or state.
  std::filesystem::path path(const std::string& role) const;

  const Manifest& manifest;
  std::filesystem::path folder;
  int threads;      // 0 stands for `default_threads()`.
  bool mmap;        // Whether the program may keep its files mapped.
  std::string cpu;  // The CPU level whose code to load.
};

using ProgramLoader = std::unique_ptr<Program> (*)(const LoadRequest& request);

class Artifact;

// Returns an artifact's session, for a back end that holds artifacts. Access to it is not locked.
Session& session_of(const Artifact& artifact);

// Registers the loader for a manifest's `backend`. Returns true, so it can initialize a global.
bool register_backend(const std::string& name, ProgramLoader loader);

}  // namespace torch_artifacts
