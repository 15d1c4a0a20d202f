// Keeps each instance's state, for back ends whose functions take the state as arguments.
#pragma once

#include <map>
#include <utility>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/recovery.h"

namespace torch_artifacts {

// Returns a copy on the CPU in the spec's layout, with room after it, which XNNPACK's kernels read.
Tensor copy_state_tensor(const TensorSpec& spec, const Tensor& tensor);

// Implements instances, reset, snapshots and recovery from failed calls on top of `run`. `Value` is
// the back end's tensor type. A subclass fills `initial_state_` in its constructor.
template <typename Value>
class BaseProgram : public Program {
 public:
  std::unique_ptr<Session> new_session() const final {
    std::unique_ptr<Session> session = std::make_unique<StateSession>(*this);
    if (!needs_recovery_) return session;
    return recoverable(std::move(session), state_specs_);
  }

 protected:
  // `needs_recovery` says whether `run` may fail after it has written to the state.
  BaseProgram(const Signature& signature, bool needs_recovery)
      : state_specs_(signature.state), needs_recovery_(needs_recovery) {}

  // Returns the outputs. `state` is in the order of `method.state`. It either writes to an
  // element's memory, or replaces the element with the new state.
  virtual std::vector<Tensor> run(const MethodSignature& method, std::vector<Value>& state,
                                  const std::vector<Tensor>& inputs) const = 0;

  // These copy a state tensor from the CPU into the form that `run` takes, and back.
  virtual Value copy_in(const TensorSpec& spec, const Tensor& tensor) const = 0;
  virtual Tensor copy_out(const TensorSpec& spec, const Value& value) const = 0;

  State initial_state_;

 private:
  class StateSession final : public Session {
   public:
    explicit StateSession(const BaseProgram& program) : program_(program) { reset(); }

    void reset() override { restore(program_.initial_state_); }

    State snapshot() const override {
      State copy;
      for (const TensorSpec& spec : program_.state_specs_) {
        copy.emplace(spec.name, program_.copy_out(spec, state_.at(spec.name)));
      }
      return copy;
    }

    void restore(const State& snapshot) override {
      std::map<std::string, Value> copy;
      for (const TensorSpec& spec : program_.state_specs_) {
        copy.emplace(spec.name, program_.copy_in(spec, snapshot.at(spec.name)));
      }
      // A model without state is called without a lock, so its session must not be written to.
      if (!copy.empty()) state_ = std::move(copy);
    }

    std::vector<Tensor> run(const MethodSignature& method,
                            const std::vector<Tensor>& inputs) override {
      std::vector<Value> values;
      for (const std::string& name : method.state) values.push_back(state_.at(name));
      std::vector<Tensor> outputs = program_.run(method, values, inputs);
      auto value = values.begin();
      for (const std::string& name : method.state) state_.at(name) = std::move(*value++);
      return outputs;
    }

   private:
    const BaseProgram& program_;
    std::map<std::string, Value> state_;
  };

  const std::vector<TensorSpec> state_specs_;
  const bool needs_recovery_;
};

}  // namespace torch_artifacts
