// Reads safetensors, for which no C++ library is packaged.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

struct Safetensors {
  // Copies the tensors out. Throws a std::exception if the bytes are malformed.
  static Safetensors parse(std::string_view bytes);

  std::map<std::string, std::string> metadata;
  std::map<std::string, Tensor> tensors;
};

}  // namespace torch_artifacts
