// Lets torch's CUDA kernels use TF32 during a call only if the artifact was built for it.
//
// By default cuDNN's float32 convolutions keep only 10 mantissa bits. torch's switches for this are
// process-wide, so calls that agree share a setting, others wait, and the last to end restores it.
#pragma once

#include <ATen/Context.h>

#include <array>
#include <condition_variable>
#include <mutex>

namespace torch_artifacts {

class Tf32Scope {
 public:
  explicit Tf32Scope(bool is_allowed) {
    std::unique_lock lock(mutex_);
    changed_.wait(lock, [&] { return !calls_ || is_allowed_ == is_allowed; });
    if (calls_++) return;
    is_allowed_ = is_allowed;
    for (size_t index = 0; index < kOperators.size(); ++index) {
      before_[index] = at::globalContext().float32Precision(kCuda, kOperators[index]);
    }
    const auto wanted = is_allowed ? at::Float32Precision::TF32 : at::Float32Precision::IEEE;
    switch_to({wanted, wanted, wanted});
  }
  Tf32Scope(const Tf32Scope&) = delete;
  Tf32Scope& operator=(const Tf32Scope&) = delete;

  ~Tf32Scope() {
    const std::lock_guard lock(mutex_);
    if (--calls_) return;
    switch_to(before_);
    changed_.notify_all();
  }

 private:
  using Precisions = std::array<at::Float32Precision, 3>;
  static constexpr at::Float32Backend kCuda = at::Float32Backend::CUDA;
  static constexpr std::array kOperators{at::Float32Op::CONV, at::Float32Op::RNN,
                                         at::Float32Op::MATMUL};

  static void switch_to(const Precisions& precisions) {
    // Reading one of the legacy switches throws if it disagrees with the newer ones.
    at::globalContext().setAllowTF32CuDNN(precisions[0] == at::Float32Precision::TF32);
    const bool matmul = precisions[2] == at::Float32Precision::TF32;
    const auto on_cpu =
        at::globalContext().float32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL);
    const char* level = on_cpu == at::Float32Precision::BF16 ? "medium" : "high";
    at::globalContext().setFloat32MatmulPrecision(matmul ? level : "highest");
    at::globalContext().setFloat32Precision(at::Float32Backend::MKLDNN, at::Float32Op::MATMUL,
                                            on_cpu);
    for (size_t index = 0; index < kOperators.size(); ++index) {
      at::globalContext().setFloat32Precision(kCuda, kOperators[index], precisions[index]);
    }
  }

  static inline std::mutex mutex_;
  static inline std::condition_variable changed_;
  static inline int calls_ = 0;
  static inline bool is_allowed_ = false;
  static inline Precisions before_;
};

}  // namespace torch_artifacts
