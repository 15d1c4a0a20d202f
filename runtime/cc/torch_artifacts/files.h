// Reads files and hashes their bytes.
#pragma once

#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>

namespace torch_artifacts {

std::string read_file(const std::filesystem::path& path, uint64_t max_bytes = UINT64_MAX);

// A file that stays readable if it is deleted or replaced.
class OpenFile {
 public:
  explicit OpenFile(const std::filesystem::path& path);
  OpenFile(const OpenFile&) = delete;
  OpenFile& operator=(const OpenFile&) = delete;
  ~OpenFile();

  int descriptor() const { return descriptor_; }
  size_t size() const;

  // Returns a path that leads to this very file.
  std::string path() const;

  // Returns when its content or its metadata last changed, in nanoseconds.
  int64_t change_time() const;

 private:
  const int descriptor_;
};

// Returns the digest in hexadecimal.
std::string sha256_of(std::string_view bytes);

// Returns the digest of a file, or an empty string if it cannot be read, as errno then says.
std::string sha256_of_file(const std::string& path);

}  // namespace torch_artifacts
