// Reads files and hashes their bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace torch_artifacts {

std::string read_file(const std::filesystem::path& path, uint64_t max_bytes = UINT64_MAX);

// Returns the digest in hexadecimal.
std::string sha256_of(std::string_view bytes);

}  // namespace torch_artifacts
