// Checks a call against a method's signature. Compiled code itself checks nothing.
#ifndef TORCH_ARTIFACTS_ARGUMENTS_H_
#define TORCH_ARTIFACTS_ARGUMENTS_H_

#include <map>
#include <string>
#include <vector>

#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

// Throws InputError, in the words of the Python runtime.
void check_inputs(const MethodSignature& method, const std::map<std::string, Dim>& dims,
                  const std::vector<Tensor>& inputs, DLDevice device);

// The inputs in the signature's order. Throws InputError unless the names are just its own.
std::vector<Tensor> order_inputs(const MethodSignature& method,
                                 const std::map<std::string, Tensor>& inputs);

std::vector<std::string> names_of(const std::vector<TensorSpec>& specs);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_ARGUMENTS_H_
