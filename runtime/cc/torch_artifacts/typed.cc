#include "torch_artifacts/typed.h"

#include <algorithm>
#include <cstdlib>

#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;

std::string describe(const ExpectedMethod& method) {
  const auto listed = [](const std::vector<ExpectedTensor>& tensors) {
    std::vector<std::string> words;
    for (const auto& [name, dtype] : tensors) words.push_back(concat(name, ": ", dtype));
    return join(words);
  };
  return concat(method.name, "(", listed(method.inputs), ") -> (", listed(method.outputs), ")");
}

std::vector<ExpectedTensor> as_expected(const std::vector<TensorSpec>& specs) {
  std::vector<ExpectedTensor> tensors;
  for (const TensorSpec& spec : specs) tensors.emplace_back(spec.name, dtype_name(spec.dtype));
  return tensors;
}

}  // namespace

fs::path find_runfile(const std::string& path) {
  std::error_code ignored;
  std::vector<std::string> roots{fs::read_symlink("/proc/self/exe", ignored).string() +
                                 ".runfiles"};
  for (const char* variable : {"RUNFILES_DIR", "TEST_SRCDIR"}) {
    if (const char* root = std::getenv(variable)) roots.push_back(root);
  }
  for (const fs::path root : roots) {
    if (fs::exists(root / path, ignored)) return root / path;
  }
  throw LoadError(concat("Cannot find ", path, " under ", join(roots),
                         ". Ship the program with artifact_bundle, or call load_from(folder)."));
}

Artifact load_typed(const fs::path& manifest, const LoadOptions& options,
                    const std::vector<ExpectedMethod>& methods) {
  std::vector<std::string> present;
  for (const MethodSignature& each : Manifest::read(manifest).signature.methods) {
    present.push_back(describe({each.name, as_expected(each.inputs), as_expected(each.outputs)}));
  }
  for (const ExpectedMethod& method : methods) {
    if (std::find(present.begin(), present.end(), describe(method)) == present.end()) {
      throw LoadError(concat("This program was built for ", describe(method), ", but ",
                             manifest.string(), " has ", join(present), ". Build them together."));
    }
  }
  return load(manifest, options);
}

std::vector<Tensor> call_typed(const Artifact& artifact, const std::string& method,
                               std::vector<Tensor> inputs) {
  bool all_on_cpu = true;
  for (Tensor& input : inputs) {
    if (same_device(input.device(), kCpu)) {
      input = input.to(artifact.device());
    } else {
      all_on_cpu = false;
    }
  }
  std::vector<Tensor> outputs = artifact.method(method)(inputs);
  if (all_on_cpu) {
    for (Tensor& output : outputs) output = output.to(kCpu);
  }
  return outputs;
}

}  // namespace torch_artifacts
