// The program of the GPU back ends that run on libtorch: AOTInductor and TensorRT.
#pragma once

#include <ATen/core/grad_mode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <functional>
#include <map>
#include <nlohmann/json.hpp>
#include <optional>
#include <set>
#include <string>

#include "torch_artifacts/backends/libtorch.h"
#include "torch_artifacts/backends/tf32.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/safetensors.h"

namespace torch_artifacts::libtorch_gpu {

// A compiled method. It takes state and then inputs, and returns the outputs, followed by the new
// state unless that was updated in place. If the manifest lists it in `flags_bad_index`, a last
// result says whether an index was out of range.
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

class FunctionProgram final : public AtenProgram {
 public:
  FunctionProgram(const LoadRequest& request, Functions functions, bool needs_recovery)
      : AtenProgram(request.manifest.signature, needs_recovery, device_of(request.manifest)),
        functions_(std::move(functions)) {
    const auto details = nlohmann::json::parse(request.manifest.details_json);
    flags_bad_index_ = details.value("flags_bad_index", flags_bad_index_);
    uses_tf32_ = details.value("tf32", false);
    is_plain_engine_ = details.value("format", "") == "engine";
    initial_state_ = Safetensors::read(request.path("state")).tensors;
    for (const TensorSpec& spec : request.manifest.signature.state) {
      state_layouts_[spec.name] = spec.layout;
    }
  }

 private:
  std::vector<Tensor> run(const MethodSignature& method, std::vector<at::Tensor>& state,
                          const std::vector<Tensor>& inputs) const override {
    const at::NoGradGuard no_grad;
    const c10::impl::ExcludeDispatchKeyGuard no_autocast(c10::autocast_dispatch_keyset);
    const auto results = call(method.name, aten_arguments(state, inputs));
    std::vector<Tensor> outputs;
    size_t next = 0;
    for (const TensorSpec& spec : method.outputs) {
      outputs.push_back(from_aten(in_layout(results.at(next++), spec.layout)));
    }
    for (size_t index = 0; next < results.size(); ++index) {
      state.at(index) = in_layout(results[next++], state_layouts_.at(method.state.at(index)));
    }
    return outputs;
  }

  std::vector<at::Tensor> call(const std::string& method, std::vector<at::Tensor> arguments) const {
    std::vector<at::Tensor> results;
    try {
      // An engine without TorchScript runs none of torch's kernels, so it skips the TF32 switches.
      std::optional<Tf32Scope> tf32;
      if (!is_plain_engine_) tf32.emplace(uses_tf32_);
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

  const Functions functions_;
  std::map<std::string, Layout> state_layouts_;
  std::set<std::string> flags_bad_index_;
  bool uses_tf32_, is_plain_engine_;
};

}  // namespace torch_artifacts::libtorch_gpu
