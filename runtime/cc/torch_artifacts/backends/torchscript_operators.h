#ifndef TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_
#define TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_

#include <ATen/core/Tensor.h>

#include <string_view>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {

// TorchScript's interpreter keeps an exception's text, but not its type.
inline constexpr std::string_view kNestedInputError =
    "An artifact within the module refuses its input: ";

// Returns the artifact that a handle owns.
const Artifact& artifact_of(const at::Tensor& handle);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_
