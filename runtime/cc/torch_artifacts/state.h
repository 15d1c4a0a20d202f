// Keeps each instance's state, for back ends whose functions take the state as arguments.
#pragma once

#include <map>
#include <utility>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/recovery.h"

namespace torch_artifacts {

// Implements instances, reset, snapshots and recovery from failed calls on top of `run`. `Value` is
// the back end's tensor type. A subclass fills `initial_state_` in its constructor.
template <typename Value>
class BaseProgram : public Program {
 public:
  std::unique_ptr<Session> new_session() const final {
    std::unique_ptr<Session> session = std::make_unique<StateSession>(*this);
    if (!updates_in_place_) return session;
    return recoverable(std::move(session), state_specs_);
  }

 protected:
  using State = std::map<std::string, Value>;

  BaseProgram(const Signature& signature, bool updates_in_place)
      : state_specs_(signature.state), updates_in_place_(updates_in_place) {}

  // Returns the outputs. `state` is in the order of `method.state`. It either replaces those
  // elements with the new state, or writes to their memory if it updates in place.
  virtual std::vector<Tensor> run(const MethodSignature& method, std::vector<Value>& state,
                                  const std::vector<Tensor>& inputs) const = 0;

  // Returns a copy that calls do not change, for a reset, a snapshot or a restore.
  virtual State copy_state(const State& state) const = 0;

  State initial_state_;

 private:
  class StateSession final : public Session {
   public:
    explicit StateSession(const BaseProgram& program)
        : program_(program), state_(program.copy_state(program.initial_state_)) {}

    void reset() override { assign(program_.initial_state_); }
    std::any snapshot() const override { return program_.copy_state(state_); }
    void restore(const std::any& from) override { assign(std::any_cast<const State&>(from)); }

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
    void assign(const State& state) {
      // A model without state is called without a lock, so its session must not be written to.
      if (!state_.empty()) state_ = program_.copy_state(state);
    }

    const BaseProgram& program_;
    State state_;
  };

  const std::vector<TensorSpec> state_specs_;
  const bool updates_in_place_;
};

}  // namespace torch_artifacts
