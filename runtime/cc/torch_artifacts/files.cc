#include "torch_artifacts/files.h"

#include <fcntl.h>
#include <sha2.h>
#include <sys/stat.h>
#include <unistd.h>

#include <cerrno>
#include <cstring>
#include <fstream>
#include <stdexcept>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

std::string read_file(const std::filesystem::path& path, uint64_t max_bytes) {
  const uint64_t size = std::filesystem::file_size(path);
  if (size > max_bytes) {
    throw std::invalid_argument(concat("it is larger than the limit of ", max_bytes >> 20, " MiB"));
  }
  std::string bytes(size, '\0');
  if (!std::ifstream(path, std::ios::binary).read(bytes.data(), bytes.size())) {
    throw LoadError(concat("Cannot read ", path.string(), "."));
  }
  return bytes;
}

OpenFile::OpenFile(const std::filesystem::path& path)
    : descriptor_(open(path.c_str(), O_RDONLY | O_CLOEXEC)) {
  if (descriptor_ < 0) {
    throw LoadError(concat("Cannot read ", path.string(), ": ", std::strerror(errno), "."));
  }
}

OpenFile::~OpenFile() { close(descriptor_); }

std::string OpenFile::path() const { return concat("/proc/self/fd/", descriptor_); }

size_t OpenFile::size() const { return std::filesystem::file_size(path()); }

int64_t OpenFile::change_time() const {
  struct stat status{};
  fstat(descriptor_, &status);
  return status.st_ctim.tv_sec * 1'000'000'000 + status.st_ctim.tv_nsec;
}

std::string sha256_of_file(const std::string& path) {
  char digest[SHA256_DIGEST_STRING_LENGTH];
  return SHA256File(path.c_str(), digest) ? digest : "";
}

std::string sha256_of(std::string_view bytes) {
  char digest[SHA256_DIGEST_STRING_LENGTH];
  return SHA256Data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest);
}

}  // namespace torch_artifacts
