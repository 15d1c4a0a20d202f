// Parses JSON, with a limit on its depth.
#pragma once

#include <nlohmann/json.hpp>
#include <stdexcept>
#include <string_view>

#include "torch_artifacts/limits.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

inline void require_shallow(const nlohmann::json& node, int depth = 1) {
  if (depth > kMaxJsonDepth) {
    throw std::invalid_argument(concat("it is nested more than ", kMaxJsonDepth, " levels deep"));
  }
  if (!node.is_structured()) return;
  for (const nlohmann::json& item : node) require_shallow(item, depth + 1);
}

// Throws if the JSON is too deep, since copying or printing it would overflow the stack.
inline nlohmann::json parse_json(std::string_view text) {
  nlohmann::json root = nlohmann::json::parse(text);
  require_shallow(root);
  return root;
}

}  // namespace torch_artifacts
