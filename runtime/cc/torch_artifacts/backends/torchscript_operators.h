#ifndef TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_
#define TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_

#include <string_view>

namespace torch_artifacts {

// TorchScript's interpreter keeps an exception's text, but not its type.
inline constexpr std::string_view kNestedInputError =
    "An artifact within the module refuses its input: ";

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_BACKENDS_TORCHSCRIPT_OPERATORS_H_
