// Checks a call against a method's signature. Compiled code itself checks nothing.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "torch_artifacts/manifest.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

// Throws InputError unless the inputs match the signature. The messages are the same as Python's.
void check_inputs(const MethodSignature& method, const std::map<std::string, Dim>& dims,
                  const std::vector<Tensor>& inputs, DLDevice device);

// Returns the name of the variant that runs a call which has passed those checks.
const std::string& variant_for(const MethodSignature& method, const std::vector<Tensor>& inputs);

// Returns the inputs in the signature's order. Throws InputError for a missing or unknown name.
std::vector<Tensor> order_inputs(const MethodSignature& method,
                                 const std::map<std::string, Tensor>& inputs);

std::vector<std::string> names_of(const std::vector<TensorSpec>& specs);

}  // namespace torch_artifacts
