#ifndef TORCH_ARTIFACTS_FILES_H_
#define TORCH_ARTIFACTS_FILES_H_

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace torch_artifacts {

std::string read_file(const std::filesystem::path& path, uint64_t most_bytes = UINT64_MAX);

// In hexadecimal.
std::string sha256_of(std::string_view bytes);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_FILES_H_
