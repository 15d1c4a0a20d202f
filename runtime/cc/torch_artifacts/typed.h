// Support code for the classes that cc_artifact_library generates.
#pragma once

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {

// A Tensor with a static element type. If made from a plain Tensor, its dtype is checked on use.
template <typename T>
class TensorOf : public Tensor {
 public:
  // Borrows row-major CPU memory.
  TensorOf(const T* data, Shape shape) : Tensor(Tensor::view(data, std::move(shape))) {}
  TensorOf(const Tensor& tensor) : Tensor(tensor) {}
  TensorOf(const DLTensor& tensor) : Tensor(tensor) {}
  template <typename Other>
  TensorOf(const TensorOf<Other>&) = delete;

  const T* data() const { return Tensor::data<T>(); }
  std::vector<T> to_vector() const { return Tensor::to_vector<T>(); }
};

// These two describe the signature that a class was generated for.
struct ExpectedTensor {
  ExpectedTensor(std::string name, std::string dtype)
      : name(std::move(name)), dtype(std::move(dtype)) {}

  std::string name, dtype;
};

struct ExpectedMethod {
  std::string name;
  std::vector<ExpectedTensor> inputs, outputs;
};

// Finds a file in the runfiles beside the program, or else by Bazel's variables. Throws LoadError.
std::filesystem::path find_runfile(const std::string& path);

// Loads an artifact, and throws LoadError unless it has the expected methods.
Artifact load_typed(const std::filesystem::path& manifest, const LoadOptions& options,
                    const std::vector<ExpectedMethod>& methods);

// Calls a method. If all inputs are on the CPU, so are the outputs, wherever the artifact runs.
std::vector<Tensor> call_typed(const Artifact& artifact, const std::string& method,
                               std::vector<Tensor> inputs);

}  // namespace torch_artifacts
