// Linking this lets torch::jit::load open a torchscript_module. Such a file holds its artifacts'
// bytes, and reaches them through these operators. A handle is a tensor that owns an artifact.

#include "torch_artifacts/backends/torchscript_operators.h"

#include <torch/library.h>

#include "torch_artifacts/artifact.h"
#include "torch_artifacts/backends/libtorch.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/scratch.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

void release(void* artifact) { delete static_cast<Artifact*>(artifact); }

// Loads an artifact from its files' bytes, the manifest first, and returns a handle.
at::Tensor open_files(const std::vector<std::string>& names, const std::vector<at::Tensor>& files) {
  const Scratch scratch;
  std::vector<std::string> paths;
  for (size_t index = 0; index < names.size(); ++index) {
    const at::Tensor content = files.at(index).cpu().contiguous();
    paths.push_back(scratch.write(names[index], [&](std::ostream& file) {
      file.write(static_cast<const char*>(content.const_data_ptr()), content.nbytes());
    }));
  }
  auto* artifact = new Artifact(load(paths.at(0)));
  return at::for_blob(artifact, {0}).context(artifact, release).make_tensor();
}

// Calls a method, and returns its outputs on the device of the inputs.
std::vector<at::Tensor> call(at::Tensor& handle, const std::string& method,
                             const std::vector<at::Tensor>& inputs) {
  const Artifact& artifact = artifact_of(handle);
  std::vector<Tensor> moved;
  for (const at::Tensor& input : inputs) {
    moved.push_back(from_aten(input.resolve_neg()).to(artifact.device()));
  }
  const DLDevice input_device = inputs.empty() ? kCpu : from_aten(inputs.front()).device();
  try {
    std::vector<at::Tensor> outputs;
    for (const Tensor& output : artifact.method(method)(moved)) {
      outputs.push_back(to_aten(output.to(input_device)).clone());
    }
    return outputs;
  } catch (const InputError& error) {
    throw InputError(concat(kNestedInputError, error.what()));
  }
}

void reset(at::Tensor& handle) { artifact_of(handle).reset(); }

TORCH_LIBRARY(torch_artifacts, library) {
  library.def("open(str[] names, Tensor[] files) -> Tensor", open_files);
  library.def("call(Tensor(a!) handle, str method, Tensor[] inputs) -> Tensor[]", call);
  library.def("reset(Tensor(a!) handle) -> ()", reset);
}

}  // namespace

const Artifact& artifact_of(const at::Tensor& handle) {
  const auto* artifact = handle.storage().data_ptr().cast_context<Artifact>(release);
  if (!artifact) throw LoadError("This tensor is not an artifact's handle. Load the file again.");
  return *artifact;
}

}  // namespace torch_artifacts
