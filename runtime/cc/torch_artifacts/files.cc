#include "torch_artifacts/files.h"

#include <fcntl.h>
#include <sha2.h>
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
  fstat(descriptor_, &at_first_);
}

OpenFile::~OpenFile() { close(descriptor_); }

std::string OpenFile::path() const { return concat("/proc/self/fd/", descriptor_); }

bool OpenFile::is_unchanged() const {
  struct stat now{};
  return fstat(descriptor_, &now) == 0 && now.st_size == at_first_.st_size &&
         now.st_mtim.tv_sec == at_first_.st_mtim.tv_sec &&
         now.st_mtim.tv_nsec == at_first_.st_mtim.tv_nsec;
}

std::string sha256_of(std::string_view bytes) {
  char digest[SHA256_DIGEST_STRING_LENGTH];
  return SHA256Data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest);
}

}  // namespace torch_artifacts
