// The state of back ends whose compiled code takes it as arguments, in libtorch's GPU memory.
#ifndef TORCH_ARTIFACTS_BACKENDS_GPU_STATE_H_
#define TORCH_ARTIFACTS_BACKENDS_GPU_STATE_H_

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <string>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/backends/libtorch.h"
#include "torch_artifacts/backends/tf32.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/safetensors.h"

namespace torch_artifacts::gpu_state {

// Takes state and inputs. Gives the outputs, and then the new state unless it updated the old.
// A method in the manifest's `flags_bad_index` also gives whether an index was out of range.
using Function = std::function<std::vector<at::Tensor>(std::vector<at::Tensor>)>;
using Functions = std::map<std::string, Function>;

inline at::Device device_of(const Manifest& manifest) {
  return manifest.target.device == "cuda" ? at::Device(at::kCUDA, gpu::current_device()) : at::kCPU;
}

inline at::Tensor in_layout(const at::Tensor& tensor, Layout layout) {
  const Shape strides = strides_for(tensor.sizes().vec(), layout);
  if (tensor.strides() == at::IntArrayRef(strides)) return tensor;
  return tensor.new_empty_strided(tensor.sizes(), strides).copy_(tensor);
}

class StateProgram : public Program {
 public:
  StateProgram(const Manifest& manifest, const std::filesystem::path& folder, Functions functions)
      : functions_(std::move(functions)) {
    const auto details = nlohmann::json::parse(manifest.details_json);
    flags_bad_index_ = details.value("flags_bad_index", flags_bad_index_);
    uses_tf32_ = details.value("tf32", false);
    const auto stored = Safetensors::parse(read_file(folder / manifest.files.at(1).name)).tensors;
    for (const TensorSpec& spec : manifest.signature.state) {
      const at::Tensor on_host = to_aten(stored.at(spec.name)).clone();
      initial_[spec.name] = {in_layout(on_host.to(device_of(manifest)), spec.layout), spec.layout};
    }
  }

  std::unique_ptr<Session> new_session() const override {
    return std::make_unique<StateSession>(*this);
  }

 private:
  class StateSession final : public Session {
   public:
    explicit StateSession(const StateProgram& program) : program_(program) { reset(); }

    void reset() override {
      for (const auto& [name, piece] : program_.initial_) state_[name] = piece.value.clone();
    }

    std::any snapshot() const override { return copies(state_); }

    void restore(const std::any& snapshot) override {
      if (!state_.empty()) state_ = copies(std::any_cast<const NamedTensors&>(snapshot));
    }

    std::vector<Tensor> run(const MethodSignature& method,
                            const std::vector<Tensor>& inputs) override {
      const at::NoGradGuard no_grad;
      const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
      std::vector<at::Tensor> arguments;
      for (const std::string& name : method.state) arguments.push_back(state_.at(name));
      for (const Tensor& input : inputs) arguments.push_back(to_aten(input));
      const auto results = program_.call(method.name, std::move(arguments));
      std::vector<Tensor> outputs;
      size_t next = 0;
      for (const TensorSpec& spec : method.outputs) {
        outputs.push_back(from_aten(in_layout(results.at(next++), spec.layout)));
      }
      for (size_t piece = 0; next < results.size(); ++piece) {
        const std::string& name = method.state.at(piece);
        state_.at(name) = in_layout(results[next++], program_.initial_.at(name).layout);
      }
      return outputs;
    }

   private:
    const StateProgram& program_;
    NamedTensors state_;
  };

  std::vector<at::Tensor> call(const std::string& method, std::vector<at::Tensor> arguments) const {
    std::vector<at::Tensor> results;
    try {
      const Tf32Scope tf32(uses_tf32_);
      results = functions_.at(method)(std::move(arguments));
    } catch (const std::exception& error) {
      throw_if_input_error(method, error.what());
      throw;
    }
    if (!flags_bad_index_.count(method)) return results;
    if (results.back().item<bool>()) throw InputError(method + ": an index is out of range");
    results.pop_back();
    return results;
  }

  struct Piece {
    at::Tensor value;
    Layout layout;
  };

  const Functions functions_;
  std::map<std::string, Piece> initial_;
  std::set<std::string> flags_bad_index_;
  bool uses_tf32_;
};

}  // namespace torch_artifacts::gpu_state

#endif  // TORCH_ARTIFACTS_BACKENDS_GPU_STATE_H_
