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

inline constexpr int kManifestFormatVersion = 2;
inline constexpr std::string_view kManifestSuffix = ".manifest.json";

// A size that may differ from call to call. Both bounds are inclusive.
struct Dim {
  int64_t min, typical, max;
};

// A length of `scale * dim + offset`. With no dim it is `offset`, or kUnknown until the call ends.
// An input's axis may instead be derived from two operands, as `past + seq` and `n // 2` are.
struct Axis {
  static constexpr int64_t kUnknown = -1;

  std::string dim;
  int64_t scale = 0;
  int64_t offset = kUnknown;
  int64_t max = kUnknown;      // An upper bound on an unknown length, if there is one.
  std::string operation = {};  // "+", "*" or "//", if it is derived.
  std::vector<Axis> operands = {};
};

struct TensorSpec {
  // Returns the shape of a tensor that has no dims, as state does.
  Shape fixed_shape() const;

  std::string name;
  DLDataType dtype;
  std::vector<Axis> shape;
  Layout layout;
  bool optional = false;  // Whether a call may pass a tensor of shape {0}, which stands for None.
};

// The code for some of a method's calls. To a back end, each variant is a method of its own.
struct Variant {
  std::string name;
  std::map<std::string, Dim> dims;  // The sizes that it takes.
  std::vector<std::string> absent;  // The optional inputs that its calls leave out.
  std::vector<TensorSpec> outputs;
};

// Inputs and outputs are the leaves of pytrees, named by their paths: "features.dense".
struct MethodSignature {
  std::string name;
  std::vector<TensorSpec> inputs;
  std::vector<TensorSpec> outputs;
  std::vector<std::string> state;      // The model's state that this method reads or writes.
  std::vector<Variant> variants = {};  // There are none if one graph serves every call.
};

struct Signature {
  // Returns the signature as a back end's loader sees it.
  Signature with_variants_as_methods() const;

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
  // Further CPU levels that it has code for, with the features that each needs.
  std::map<std::string, std::vector<std::string>> variants;
};

struct File {
  std::string name;  // Its path from the manifest's folder.
  uint64_t size;
  std::string sha256;
  std::string role;  // "code", "weights", "state" or "asset".
  std::string cpu;   // For a variant of the code, its level in `Target::variants`.
};

struct Manifest {
  // Throws LoadError.
  static Manifest read(const std::filesystem::path& path);

  // Returns the code, weights or state file, preferring the variant for that CPU level, or null.
  const File* file(std::string_view role, std::string_view cpu = "") const;

  // Returns `details_json`, with the entries of that CPU level in place of the lowest's.
  std::string details_for(const std::string& cpu) const;

  std::string backend;
  std::map<std::string, std::string> versions;
  Target target;
  std::string precision;       // The least precise float type that it computes in.
  std::string quantize;        // Empty if it is not quantized.
  std::string weights_digest;  // The SHA-256 of the record of where the weights came from.
  std::vector<File> files;
  Signature signature;
  std::string details_json;  // Whatever else the back end's loader needs.
};

}  // namespace torch_artifacts
