#ifndef TORCH_ARTIFACTS_ON_GPU_H_
#define TORCH_ARTIFACTS_ON_GPU_H_

#include <functional>
#include <memory>

#include "torch_artifacts/backend.h"

namespace torch_artifacts {

// Ties a back end's program to one GPU, whichever its callers have chosen. Each call waits for it.
std::unique_ptr<Program> on_gpu(const std::function<std::unique_ptr<Program>()>& load, int device);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_ON_GPU_H_
