// Ties a back end's program to one GPU, whichever device its callers have chosen.
#pragma once

#include <functional>
#include <memory>

#include "torch_artifacts/backend.h"

namespace torch_artifacts {

// Returns a program that loads and runs on that GPU. Each call waits for the GPU to finish.
std::unique_ptr<Program> on_gpu(const std::function<std::unique_ptr<Program>()>& load, int device);

}  // namespace torch_artifacts
