// Reads an artifact's `<name>.manifest.json`. docs/reference/formats.md describes it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <map>
#include <string>
#include <string_view>
#include <vector>

#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

inline constexpr int kManifestFormatVersion = 1;
inline constexpr std::string_view kManifestSuffix = ".manifest.json";

// A size that may differ from call to call. Both bounds are inclusive.
struct Dim {
  int64_t min, typical, max;
};

// A length of `scale * dim + offset`. With no dim it is `offset`, or kUnknown until the call ends.
struct Axis {
  static constexpr int64_t kUnknown = -1;

  std::string dim;
  int64_t scale = 0;
  int64_t offset = kUnknown;
};

struct TensorSpec {
  std::string name;
  DLDataType dtype;
  std::vector<Axis> shape;
  Layout layout;
};

// Inputs and outputs are the leaves of pytrees, named by their paths: "features.dense".
struct MethodSignature {
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<std::string> state;  // The model's state that this method reads or writes.
};

struct Signature {
  std::map<std::string, Dim> dims;
  std::vector<TensorSpec> state;
  std::vector<MethodSignature> methods;
};

struct Target {
  std::string device;
  std::string architecture;
  std::string cpu;
  std::vector<std::string> cpu_features;  // Spelt as in /proc/cpuinfo.
  std::vector<int> cuda_archs;            // 86 for SM 8.6.
  bool later_gpus = false;  // Whether it also runs on any GPU newer than the oldest of those.
};

struct File {
  std::string name;
  uint64_t size;
  std::string sha256;
};

struct Manifest {
  // Throws LoadError.
  static Manifest read(const std::filesystem::path& path);

  std::string backend;
  std::map<std::string, std::string> versions;
  Target target;
  std::string precision;    // The least precise float type that it computes in.
  std::string quantize;     // Empty if it is not quantized.
  std::vector<File> files;  // The artifact itself comes first.
  Signature signature;
  std::string details_json;  // Whatever else the back end's loader needs.
};

}  // namespace torch_artifacts
