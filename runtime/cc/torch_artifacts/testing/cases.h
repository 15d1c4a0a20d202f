// Sequences of calls with their expected outputs. docs/formats.md describes the file.
#ifndef TORCH_ARTIFACTS_TESTING_CASES_H_
#define TORCH_ARTIFACTS_TESTING_CASES_H_

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torch_artifacts/tensor.h"

namespace torch_artifacts::testing {

// An output: all of its elements in row-major order, or those at `indices`.
struct Expected {
  std::string name;
  Shape shape;
  Tensor values;
  std::optional<Tensor> indices;
};

struct Call {
  std::string method;
  std::map<std::string, Tensor> inputs;
  std::vector<Expected> outputs;
};

// Calls that are made in order, starting from the initial state.
struct Case {
  std::string name;
  bool stored;  // It came from the references file, not from this build.
  std::vector<Call> calls;
};

struct CaseFile {
  // Every call must hold its inputs, as in the files that the build makes for tests.
  static CaseFile read(const std::filesystem::path& path);

  std::vector<Case> cases;
  std::map<std::string, std::string> skipped;  // The reason, by case.
  std::vector<std::string> problems;           // With the references.
};

}  // namespace torch_artifacts::testing

#endif  // TORCH_ARTIFACTS_TESTING_CASES_H_
