// Reads files and hashes their bytes.
#pragma once

#include <sys/stat.h>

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
  size_t size() const { return at_first_.st_size; }

  // Returns a path that leads to this very file.
  std::string path() const;

  // Returns whether nothing has written to it since it was opened.
  bool is_unchanged() const;

 private:
  const int descriptor_;
  struct stat at_first_{};
};

// Returns the digest in hexadecimal.
std::string sha256_of(std::string_view bytes);

}  // namespace torch_artifacts
