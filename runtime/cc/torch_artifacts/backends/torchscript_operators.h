// What the TorchScript loader needs from the operators that call the artifacts within a module.
#pragma once

#include <ATen/core/Tensor.h>

#include <string_view>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {

// This prefix marks an InputError, since TorchScript keeps an exception's text but not its type.
inline constexpr std::string_view kNestedInputError =
    "An artifact within the module refuses its input: ";

// Returns the artifact that a handle owns.
const Artifact& artifact_of(const at::Tensor& handle);

}  // namespace torch_artifacts
