#include "torch_artifacts/on_gpu.h"

#include <mutex>
#include <utility>

#include "torch_artifacts/gpu.h"

namespace torch_artifacts {
namespace {

constexpr uintptr_t kAlignment = 256;  // In bytes, as TensorRT requires. Triton needs only 16.

class GpuProgram final : public Program {
 public:
  GpuProgram(const std::function<std::unique_ptr<Program>()>& load, int device) : device_(device) {
    enter([&] { program_ = load(); });
  }

  template <typename Work>
  void enter(const Work& work) const {
    const std::lock_guard lock(mutex_);
    const gpu::DeviceScope scope(device_);
    work();
    scope.synchronize();
  }

  std::unique_ptr<Session> new_session() const override;

 private:
  const int device_;
  mutable std::mutex mutex_;  // An engine holds the addresses of one call at a time.
  std::unique_ptr<Program> program_;
};

class GpuSession final : public Session {
 public:
  GpuSession(const GpuProgram& gpu, const Program& program) : gpu_(gpu) {
    gpu_.enter([&] { session_ = program.new_session(); });
  }

  void reset() override {
    gpu_.enter([&] { session_->reset(); });
  }

  State snapshot() const override {
    State state;
    gpu_.enter([&] { state = session_->snapshot(); });
    return state;
  }

  void restore(const State& snapshot) override {
    gpu_.enter([&] { session_->restore(snapshot); });
  }

  std::vector<Tensor> run(const MethodSignature& method,
                          const std::vector<Tensor>& inputs) override {
    std::vector<Tensor> aligned = inputs, outputs;
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (reinterpret_cast<uintptr_t>(inputs[index].raw_data()) % kAlignment) {
        aligned[index] = inputs[index].clone(method.inputs[index].layout);
      }
    }
    gpu_.enter([&] { outputs = session_->run(method, aligned); });
    return outputs;
  }

 private:
  const GpuProgram& gpu_;
  std::unique_ptr<Session> session_;
};

std::unique_ptr<Session> GpuProgram::new_session() const {
  return std::make_unique<GpuSession>(*this, *program_);
}

}  // namespace

std::unique_ptr<Program> on_gpu(const std::function<std::unique_ptr<Program>()>& load, int device) {
  return std::make_unique<GpuProgram>(load, device);
}

}  // namespace torch_artifacts
