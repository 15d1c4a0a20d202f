// A temporary folder that is removed with its owner.
#pragma once

#include <stdlib.h>

#include <cerrno>
#include <filesystem>
#include <fstream>
#include <stdexcept>
#include <string>
#include <system_error>

namespace torch_artifacts {

class Scratch {
 public:
  Scratch() {
    std::string name = (std::filesystem::temp_directory_path() / "torch_artifacts_XXXXXX").string();
    if (!mkdtemp(name.data())) throw std::system_error(errno, std::generic_category(), name);
    folder_ = name;
  }
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch() {
    std::error_code ignored;
    std::filesystem::remove_all(folder_, ignored);
  }

  const std::filesystem::path& folder() const { return folder_; }

  // Creates a file, passes its stream to `fill`, and returns its path.
  template <typename Fill>
  std::string write(const std::string& name, const Fill& fill) const {
    const std::filesystem::path below = std::filesystem::path(name).lexically_normal();
    if (below.empty() || below.is_absolute() || *below.begin() == "..") {
      throw std::invalid_argument("the file '" + name + "' is outside its artifact");
    }
    std::filesystem::create_directories((folder_ / below).parent_path());
    const std::string path = (folder_ / below).string();
    std::ofstream file(path, std::ios::binary);
    fill(file);
    if (!file.flush()) throw std::system_error(errno, std::generic_category(), path);
    return path;
  }

 private:
  std::filesystem::path folder_;
};

}  // namespace torch_artifacts
