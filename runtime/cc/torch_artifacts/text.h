// Builds error messages.
#pragma once

#include <locale>
#include <sstream>
#include <string>

namespace torch_artifacts {

template <typename... Parts>
std::string concat(const Parts&... parts) {
  std::ostringstream text;
  text.imbue(std::locale::classic());
  (text << ... << parts);
  return text.str();
}

// Returns the items with ", " between them.
template <typename Items>
std::string join(const Items& items) {
  std::string text;
  const char* separator = "";
  for (const auto& item : items) {
    text += concat(separator, item);
    separator = ", ";
  }
  return text;
}

}  // namespace torch_artifacts
