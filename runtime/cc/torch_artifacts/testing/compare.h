// Compares an output with its reference, by the rules of Python's torch_artifacts.testing.compare.
#pragma once

#include <optional>
#include <string>

#include "torch_artifacts/tensor.h"
#include "torch_artifacts/testing/cases.h"

namespace torch_artifacts::testing {

// The tolerance for one output. Fields that are not set default by `precision`.
struct Tolerance {
  std::string precision;
  std::optional<double> rtol;
  std::optional<double> atol;
  std::optional<double> min_cosine;
  std::string quantize = {};  // As in the manifest.
};

// Returns what is wrong with the output, or nothing if it is within tolerance.
std::optional<std::string> mismatch(const Tensor& actual, const Expected& expected,
                                    const Tolerance& tolerance);

}  // namespace torch_artifacts::testing
