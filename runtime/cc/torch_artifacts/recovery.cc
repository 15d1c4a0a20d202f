#include "torch_artifacts/recovery.h"

#include <chrono>
#include <optional>
#include <utility>

namespace torch_artifacts {
namespace {

// How long calls may run between two snapshots, for each byte of state. Snapshots then take about
// 2% of the time. Keep runtime/python/torch_artifacts/backends/recovery.py in sync.
constexpr std::chrono::nanoseconds kTimePerByte{25};
constexpr int64_t kTensorOverhead = 512;  // The bytes of a logged tensor, besides its elements.
constexpr int64_t kSnapshotOverhead = 1 << 16;  // Even a tiny one costs as much as these bytes.

class RecoverableSession final : public Session {
 public:
  RecoverableSession(std::unique_ptr<Session> session, int64_t state_bytes)
      : session_(std::move(session)), state_bytes_(state_bytes) {}

  std::vector<Tensor> run(const MethodSignature& method,
                          const std::vector<Tensor>& inputs) override {
    // Take a new snapshot, so that a run of bad requests does not replay the same log.
    if (has_failed_) start_from(snapshot());
    has_failed_ = true;  // This stays set unless the call both returns and is logged.
    const auto start = std::chrono::steady_clock::now();
    std::vector<Tensor> outputs = session_->run(method, inputs);
    time_ += std::chrono::steady_clock::now() - start;
    bytes_ += kTensorOverhead;
    for (const Tensor& input : inputs) bytes_ += input.size_in_bytes();
    bytes_ += kTensorOverhead * inputs.size();
    if (bytes_ > state_bytes_ || time_ > state_bytes_ * kTimePerByte) {
      start_from(session_->snapshot());
    } else {
      std::vector<Tensor> kept;
      for (const Tensor& input : inputs) {
        kept.push_back(input.clone(method.inputs[kept.size()].layout));
      }
      log_.emplace_back(&method, std::move(kept));
    }
    has_failed_ = false;
    return outputs;
  }

  void reset() override {
    session_->reset();
    start_from(std::nullopt);
  }

  State snapshot() const override {
    if (has_failed_) {
      snapshot_.has_value() ? session_->restore(*snapshot_) : session_->reset();
      for (const auto& [method, inputs] : log_) session_->run(*method, inputs);
    }
    return session_->snapshot();
  }

  void restore(const State& snapshot) override {
    session_->restore(snapshot);
    start_from(snapshot);
  }

 private:
  // Starts an empty log at the snapshot. Without one, it starts from the initial state.
  void start_from(std::optional<State> snapshot) {
    snapshot_ = std::move(snapshot);
    log_.clear();
    bytes_ = 0;
    time_ = {};
    has_failed_ = false;
  }

  const std::unique_ptr<Session> session_;
  const int64_t state_bytes_;
  std::optional<State> snapshot_;
  std::vector<std::pair<const MethodSignature*, std::vector<Tensor>>> log_;
  int64_t bytes_ = 0;
  std::chrono::nanoseconds time_{};
  bool has_failed_ = false;
};

}  // namespace

std::unique_ptr<Session> recoverable(std::unique_ptr<Session> session,
                                     const std::vector<TensorSpec>& state) {
  if (state.empty()) return session;
  int64_t state_bytes = kSnapshotOverhead;
  for (const TensorSpec& spec : state) {
    int64_t bytes = spec.dtype.bits / 8;
    for (const Axis& axis : spec.shape) bytes *= axis.offset;
    state_bytes += bytes;
  }
  return std::make_unique<RecoverableSession>(std::move(session), state_bytes);
}

}  // namespace torch_artifacts
