// Runs TVM libraries. A function takes state, inputs and weights, and returns the state last.

#include <tvm/ffi/container/tensor.h>

#include <algorithm>
#include <nlohmann/json.hpp>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/backends/tvm_process.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

namespace ffi = tvm::ffi;
namespace fs = std::filesystem;

constexpr int kPooledAllocator = 2;

// Stands in for an allocator, to lend TVM a tensor's memory.
struct Lender {
  void AllocData(DLTensor* tensor) const { tensor->data = lent.raw_data(); }
  void FreeData(DLTensor*) const {}

  Tensor lent;
};

// TVM's tensors are row-major, so a channels_last one has its channel axis last.
ffi::Tensor to_tvm(const Tensor& tensor, Layout layout = Layout::kContiguous) {
  Shape shape = tensor.shape();
  if (layout == Layout::kChannelsLast)
    std::rotate(&shape[1], &shape[2], shape.data() + shape.size());
  return ffi::Tensor::FromNDAlloc(Lender{tensor}, {shape.data(), shape.size()}, tensor.dtype(),
                                  tensor.device());
}

Tensor from_tvm(const ffi::Tensor& tensor, Layout layout) {
  DLTensor view = *tensor.GetDLTensorPtr();
  Shape shape(view.shape, view.shape + view.ndim);
  if (layout == Layout::kChannelsLast) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
  Shape strides = strides_for(shape, layout);
  view.shape = shape.data();
  view.strides = strides.data();
  return Tensor(view, std::make_shared<ffi::Tensor>(tensor));
}

// A virtual machine. It runs one call at a time.
struct Machine {
  ffi::Module module;
  std::map<std::string, ffi::Function> methods;
};

class TvmProgram final : public Program {
 public:
  TvmProgram(const Manifest& manifest, const fs::path& folder, int threads)
      : device_(manifest.target.device == "cuda" ? DLDevice{kDLCUDA, gpu::current_device()} : kCpu),
        threads_(threads ? threads : default_tvm_threads()),
        library_(load_tvm_library(read_file(folder / manifest.files.at(0).name))) {
    const auto tensors = Safetensors::parse(read_file(folder / manifest.files.at(1).name)).tensors;
    for (const TensorSpec& spec : manifest.signature.state) {
      initial_state.emplace(spec.name, to_tvm(tensors.at(concat("state.", spec.name)).to(device_)));
    }
    std::map<std::string, ffi::Tensor> placed;  // Methods share them.
    const auto details = nlohmann::json::parse(manifest.details_json);
    for (const auto& [method, entry] : details.at("methods").items()) {
      Function& function = functions_[method];
      entry.at("function").get_to(function.name);
      for (const std::string name : entry.at("weights")) {
        if (!placed.count(name)) placed.emplace(name, to_tvm(tensors.at(name).to(device_)));
        function.weights.push_back(placed.at(name));
      }
    }
    idle_.push_back(new_machine());
  }

  std::unique_ptr<Session> new_session() const override;

  ffi::Array<ffi::Tensor> call(const std::string& method,
                               const std::vector<ffi::Tensor>& tensors) const {
    if (device_.device_type == kDLCPU) use_tvm_threads(threads_);
    const std::vector<ffi::Tensor>& weights = functions_.at(method).weights;
    std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
    arguments.insert(arguments.end(), weights.begin(), weights.end());
    Machine machine = idle_machine();
    ffi::Any results;
    try {
      machine.methods.at(method).CallPacked(arguments.data(), arguments.size(), &results);
    } catch (const ffi::Error& error) {
      const std::string message = concat(method, ": ", error.message());
      // The checks in the compiled code raise this kind.
      if (error.kind() == "ValueError") throw InputError(message);
      throw std::runtime_error(message);
    }
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(machine));
    return results.cast<ffi::Array<ffi::Tensor>>();
  }

  std::map<std::string, ffi::Tensor> initial_state;

 private:
  struct Function {
    std::string name;
    std::vector<ffi::Tensor> weights;
  };

  Machine new_machine() const {
    Machine machine{library_->GetFunction("vm_load_executable").value()().cast<ffi::Module>(), {}};
    const ffi::Function initialize = machine.module->GetFunction("vm_initialization").value();
    if (device_.device_type == kDLCPU) {
      initialize(int{kDLCPU}, 0, kPooledAllocator);
    } else {
      initialize(int{kDLCUDA}, device_.device_id, kPooledAllocator, int{kDLCPU}, 0,
                 kPooledAllocator);
    }
    for (const auto& [method, function] : functions_) {
      machine.methods.emplace(method, machine.module->GetFunction(function.name).value());
    }
    return machine;
  }

  Machine idle_machine() const {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return new_machine();
    Machine machine = std::move(idle_.back());
    idle_.pop_back();
    return machine;
  }

  const DLDevice device_;
  const int threads_;
  const ffi::Module library_;
  std::map<std::string, Function> functions_;
  mutable std::mutex mutex_;
  mutable std::vector<Machine> idle_;
};

class TvmSession final : public Session {
 public:
  explicit TvmSession(const TvmProgram& program)
      : program_(program), state_(program.initial_state) {}

  void reset() override {
    if (!state_.empty()) state_ = program_.initial_state;
  }

  // A call replaces these tensors, and never writes to them.
  std::any snapshot() const override { return state_; }

  void restore(const std::any& snapshot) override {
    if (!state_.empty()) state_ = std::any_cast<decltype(state_)>(snapshot);
  }

  std::vector<Tensor> run(const MethodSignature& method,
                          const std::vector<Tensor>& inputs) override {
    std::vector<ffi::Tensor> arguments;
    for (const std::string& name : method.state) arguments.push_back(state_.at(name));
    for (size_t index = 0; index < inputs.size(); ++index) {
      arguments.push_back(to_tvm(inputs[index], method.inputs[index].layout));
    }
    const ffi::Array<ffi::Tensor> results = program_.call(method.name, arguments);
    std::vector<Tensor> outputs;
    int64_t next = 0;
    for (const TensorSpec& spec : method.outputs) {
      outputs.push_back(from_tvm(results[next++], spec.layout));
    }
    for (const std::string& name : method.state) state_.at(name) = results[next++];
    return outputs;
  }

 private:
  const TvmProgram& program_;
  std::map<std::string, ffi::Tensor> state_;
};

std::unique_ptr<Session> TvmProgram::new_session() const {
  return std::make_unique<TvmSession>(*this);
}

std::unique_ptr<Program> load_program(const Manifest& manifest, const fs::path& folder,
                                      int threads) {
  check_version(manifest, "tvm", TVM_WHEEL_VERSION);
  if (manifest.target.device == "cuda") load_tvm_cuda();
  return std::make_unique<TvmProgram>(manifest, folder, threads);
}

const bool kRegistered = register_backend("tvm", load_program);

}  // namespace
}  // namespace torch_artifacts
