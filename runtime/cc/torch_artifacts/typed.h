// What the classes of cc_artifact_library are made of.
#ifndef TORCH_ARTIFACTS_TYPED_H_
#define TORCH_ARTIFACTS_TYPED_H_

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {

// A Tensor whose element type the compiler knows. That of one made from a Tensor is checked in use.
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

// What a class was generated for.
struct ExpectedTensor {
  ExpectedTensor(std::string name, std::string dtype)
      : name(std::move(name)), dtype(std::move(dtype)) {}

  std::string name, dtype;
};

struct ExpectedMethod {
  std::string name;
  std::vector<ExpectedTensor> inputs, outputs;
};

// Looks beside the program, and then where Bazel's variables point. Throws LoadError.
std::filesystem::path find_runfile(const std::string& path);

// Also throws LoadError if the artifact's methods are not those.
Artifact load_typed(const std::filesystem::path& manifest, const LoadOptions& options,
                    const std::vector<ExpectedMethod>& methods);

// If all inputs are on the CPU, so are the outputs, wherever the artifact runs.
std::vector<Tensor> call_typed(const Artifact& artifact, const std::string& method,
                               std::vector<Tensor> inputs);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_TYPED_H_
