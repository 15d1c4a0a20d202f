// Rolls back a failed call, for back ends that may fail after writing to their state.
//
// Copying a large KV cache before each call would cost more than a call that writes one row of it.
// So a snapshot is taken only now and then, and the inputs of later calls are logged. The first
// call after a failure restores the snapshot and replays the log.
#pragma once

#include <memory>
#include <vector>

#include "torch_artifacts/backend.h"

namespace torch_artifacts {

// Returns a session whose failed calls leave the state as it was.
std::unique_ptr<Session> recoverable(std::unique_ptr<Session> session,
                                     const std::vector<TensorSpec>& state);

}  // namespace torch_artifacts
