#ifndef TORCH_ARTIFACTS_FILES_H_
#define TORCH_ARTIFACTS_FILES_H_

#include <filesystem>
#include <fstream>
#include <string>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

inline std::string read_file(const std::filesystem::path& path) {
  std::string bytes(std::filesystem::file_size(path), '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size())) {
    throw LoadError(concat("Cannot read ", path.string(), "."));
  }
  return bytes;
}

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_FILES_H_
