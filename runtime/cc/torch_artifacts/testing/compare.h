// Compares an output with its reference, by the rules of Python's torch_artifacts.testing.compare.
#ifndef TORCH_ARTIFACTS_TESTING_COMPARE_H_
#define TORCH_ARTIFACTS_TESTING_COMPARE_H_

#include <optional>
#include <string>

#include "torch_artifacts/tensor.h"
#include "torch_artifacts/testing/cases.h"

namespace torch_artifacts::testing {

// For one output. What is not set follows `precision`.
struct Tolerance {
  std::string precision;
  std::optional<double> rtol;
  std::optional<double> atol;
  std::optional<double> min_cosine;
  bool is_quantized = false;
};

// What is wrong with the output, if anything.
std::optional<std::string> mismatch(const Tensor& actual, const Expected& expected,
                                    const Tolerance& tolerance);

}  // namespace torch_artifacts::testing

#endif  // TORCH_ARTIFACTS_TESTING_COMPARE_H_
