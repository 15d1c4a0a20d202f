// Test cases: calls and their expected outputs. docs/reference/formats.md describes the file.
#pragma once

#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "torch_artifacts/tensor.h"

namespace torch_artifacts::testing {

// An expected output: all of its elements in row-major order, or those at `indices`.
struct Expected {
  std::string name;
  Shape shape;
  Tensor values;
  std::optional<Tensor> indices;
  double rounding_error = 0;  // How far simulated rounding moved any element, if that was measured.
};

struct Call {
  std::string method;
  std::map<std::string, Tensor> inputs;
  std::vector<Expected> outputs;
};

// Calls that are made in order, starting from the initial state.
struct Case {
  std::string name;
  bool stored;  // Whether it came from the references file, and not from this build.
  std::vector<Call> calls;
};

struct CaseFile {
  // Every call must hold its inputs, as in the files that the build makes for tests.
  static CaseFile read(const std::filesystem::path& path);

  std::vector<Case> cases;
  std::map<std::string, std::string> skipped;  // Maps a case to the reason.
  std::vector<std::string> problems;           // Faults in the references.
};

}  // namespace torch_artifacts::testing
