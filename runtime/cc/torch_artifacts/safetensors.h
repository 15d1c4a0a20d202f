// Reads and writes safetensors, for which no C++ library is packaged.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <string_view>

#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

struct Safetensors {
  // Copies the tensors out. Throws a std::exception if the bytes are malformed.
  static Safetensors parse(std::string_view bytes);

  // Returns views of one copy of the file in memory, or else of a read-only mapping of the file.
  static Safetensors read(const std::filesystem::path& path, bool mapped = false);

  std::string serialize() const;

  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

}  // namespace torch_artifacts
