// The runtime's exceptions.
#pragma once

#include <stdexcept>

namespace torch_artifacts {

// A call does not match the signature, or an index is out of range. The state is unchanged.
class InputError : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

// The artifact is damaged, or cannot run on this machine.
class LoadError : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

}  // namespace torch_artifacts
