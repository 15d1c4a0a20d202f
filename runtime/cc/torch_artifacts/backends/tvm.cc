// Runs TVM libraries. A function takes state, inputs and weights, and returns the state last.
// State that it updates in place comes back as the same tensor.

#include <tvm/ffi/container/tensor.h>

#include <algorithm>
#include <nlohmann/json.hpp>
#include <set>

#include "torch_artifacts/backends/tvm_process.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/gpu.h"
#include "torch_artifacts/pages.h"
#include "torch_artifacts/preflight.h"
#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/state.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

namespace ffi = tvm::ffi;

constexpr int kPooledAllocator = 2;

// An allocator that gives TVM an existing tensor's memory.
struct BorrowingAllocator {
  void AllocData(DLTensor* tensor) const { tensor->data = borrowed.raw_data(); }
  void FreeData(DLTensor*) const {}

  Tensor borrowed;
};

// Returns a view for TVM, whose tensors are row-major: channels_last moves the channel axis.
ffi::Tensor to_tvm(const Tensor& tensor, Layout layout = Layout::kContiguous) {
  Shape shape = tensor.shape();
  if (layout == Layout::kChannelsLast)
    std::rotate(&shape[1], &shape[2], shape.data() + shape.size());
  return ffi::Tensor::FromNDAlloc(BorrowingAllocator{tensor}, {shape.data(), shape.size()},
                                  tensor.dtype(), tensor.device());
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

Tensor zeros(const TensorSpec& spec) {
  const Tensor shaped = Tensor::view(nullptr, spec.dtype, spec.fixed_shape());
  const std::shared_ptr<char> pages = map_pages(shaped.size_in_bytes());
  DLTensor tensor = shaped.dl_tensor();
  tensor.data = pages.get();
  return Tensor(tensor, pages);
}

// A virtual machine can run one call at a time.
struct VirtualMachine {
  ffi::Module module;
  std::map<std::string, ffi::Function> methods;
};

class TvmProgram final : public BaseProgram<ffi::Tensor> {
 public:
  TvmProgram(const LoadRequest& request, const nlohmann::json& details)
      : BaseProgram(request.manifest.signature, details.at("needs_recovery")),
        device_(request.manifest.target.device == "cuda" ? DLDevice{kDLCUDA, gpu::current_device()}
                                                         : kCpu),
        threads_(request.threads),
        library_(load_tvm_library(read_file(request.path("code")))) {
    const auto tensors = Safetensors::read(request.path("weights"), request.mmap).tensors;
    const auto zero_state = details.value("zero_state", std::set<std::string>());
    for (const TensorSpec& spec : request.manifest.signature.state) {
      if (zero_state.count(spec.name)) {
        initial_state_.emplace(spec.name, zeros(spec));
        continue;
      }
      const Tensor state = from_tvm(to_tvm(tensors.at(concat("state.", spec.name))), spec.layout);
      // For a GPU, a view would keep the whole file of weights in the host's memory.
      initial_state_.emplace(spec.name,
                             same_device(device_, kCpu) ? state : copy_state_tensor(spec, state));
    }
    std::map<std::string, ffi::Tensor> on_device;  // Methods share the weights.
    for (const auto& [method, entry] : details.at("methods").items()) {
      Function& function = functions_[method];
      entry.at("function").get_to(function.name);
      for (const std::string name : entry.at("weights")) {
        if (!on_device.count(name)) on_device.emplace(name, to_tvm(tensors.at(name).to(device_)));
        function.weights.push_back(on_device.at(name));
      }
    }
    idle_.push_back(new_vm());
  }

 private:
  ffi::Tensor copy_in(const TensorSpec& spec, const Tensor& tensor) const override {
    return to_tvm(copy_state_tensor(spec, tensor).to(device_), spec.layout);
  }

  Tensor copy_out(const TensorSpec& spec, const ffi::Tensor& value) const override {
    return copy_state_tensor(spec, from_tvm(value, spec.layout));
  }

  std::vector<Tensor> run(const MethodSignature& method, std::vector<ffi::Tensor>& state,
                          const std::vector<Tensor>& inputs) const override {
    std::vector<ffi::Tensor> arguments = state;
    for (size_t index = 0; index < inputs.size(); ++index) {
      arguments.push_back(to_tvm(inputs[index], method.inputs[index].layout));
    }
    const ffi::Array<ffi::Tensor> results = call(method.name, arguments);
    std::vector<Tensor> outputs;
    int64_t next = 0;
    for (const TensorSpec& spec : method.outputs) {
      outputs.push_back(from_tvm(results[next++], spec.layout));
    }
    for (ffi::Tensor& tensor : state) tensor = results[next++];
    return outputs;
  }

  ffi::Array<ffi::Tensor> call(const std::string& method,
                               const std::vector<ffi::Tensor>& tensors) const {
    torch_artifacts_use_threads(threads_ ? threads_ : default_tvm_threads(), available_cpus());
    const std::vector<ffi::Tensor>& weights = functions_.at(method).weights;
    std::vector<ffi::AnyView> arguments(tensors.begin(), tensors.end());
    arguments.insert(arguments.end(), weights.begin(), weights.end());
    VirtualMachine vm = take_idle_vm();
    ffi::Any results;
    try {
      vm.methods.at(method).CallPacked(arguments.data(), arguments.size(), &results);
    } catch (const ffi::Error& error) {
      const std::string message = concat(method, ": ", error.message());
      // The checks in the compiled code raise this kind.
      if (error.kind() == "ValueError") throw InputError(message);
      throw std::runtime_error(message);
    }
    const std::lock_guard lock(mutex_);
    idle_.push_back(std::move(vm));
    return results.cast<ffi::Array<ffi::Tensor>>();
  }

  struct Function {
    std::string name;
    std::vector<ffi::Tensor> weights;
  };

  VirtualMachine new_vm() const {
    VirtualMachine vm{library_->GetFunction("vm_load_executable").value()().cast<ffi::Module>(),
                      {}};
    const ffi::Function initialize = vm.module->GetFunction("vm_initialization").value();
    if (device_.device_type == kDLCPU) {
      initialize(int{kDLCPU}, 0, kPooledAllocator);
    } else {
      initialize(int{kDLCUDA}, device_.device_id, kPooledAllocator, int{kDLCPU}, 0,
                 kPooledAllocator);
    }
    for (const auto& [method, function] : functions_) {
      vm.methods.emplace(method, vm.module->GetFunction(function.name).value());
    }
    return vm;
  }

  VirtualMachine take_idle_vm() const {
    const std::lock_guard lock(mutex_);
    if (idle_.empty()) return new_vm();
    VirtualMachine vm = std::move(idle_.back());
    idle_.pop_back();
    return vm;
  }

  const DLDevice device_;
  const int threads_;
  const ffi::Module library_;
  std::map<std::string, Function> functions_;
  mutable std::mutex mutex_;
  mutable std::vector<VirtualMachine> idle_;
};

std::unique_ptr<Program> load_program(const LoadRequest& request) {
  const Manifest& manifest = request.manifest;
  check_version(manifest, "tvm", TVM_WHEEL_VERSION);
  if (manifest.target.device == "cuda") load_tvm_cuda();
  const auto details = nlohmann::json::parse(manifest.details_for(request.cpu));
  return std::make_unique<TvmProgram>(request, details);
}

const bool kRegistered = register_backend("tvm", load_program);

}  // namespace
}  // namespace torch_artifacts
