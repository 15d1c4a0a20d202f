#include "torch_artifacts/files.h"

#include <sha2.h>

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

std::string sha256_of(std::string_view bytes) {
  char digest[SHA256_DIGEST_STRING_LENGTH];
  return SHA256Data(reinterpret_cast<const uint8_t*>(bytes.data()), bytes.size(), digest);
}

}  // namespace torch_artifacts
