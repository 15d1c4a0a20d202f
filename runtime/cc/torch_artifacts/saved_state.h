// The bytes that `save_state` returns. docs/reference/formats.md describes them.
#pragma once

#include <string>
#include <string_view>

#include "torch_artifacts/backend.h"

namespace torch_artifacts {

std::string serialize_state(const Manifest& manifest, const State& state);

// Returns a copy of the state. Throws InputError unless the bytes are state of this model.
State parse_state(const Manifest& manifest, std::string_view saved);

}  // namespace torch_artifacts
