// Undoes a failed call, for back ends that update their state in place.
//
// Copying the state before each call would cost more than the call, if that writes one row of a
// large KV cache. So the state is copied only now and then, and the inputs of the calls since are
// kept. The next call after a failure first restores the copy, and makes those calls again.
#ifndef TORCH_ARTIFACTS_RECOVERY_H_
#define TORCH_ARTIFACTS_RECOVERY_H_

#include <memory>
#include <vector>

#include "torch_artifacts/backend.h"

namespace torch_artifacts {

// Returns a session whose failed calls leave the state as it was.
std::unique_ptr<Session> recoverable(std::unique_ptr<Session> session,
                                     const std::vector<TensorSpec>& state);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_RECOVERY_H_
