// Runs one method's AOTInductor library. It borrows the constants, which all methods share.
#pragma once

#include <ATen/Parallel.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <ATen/ops/zeros.h>
#include <torch/csrc/inductor/aoti_runner/model_container_runner_cpu.h>

#include <algorithm>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <unordered_map>
#include <vector>

#include "torch_artifacts/cpus.h"
#include "torch_artifacts/tensor.h"

namespace torch_artifacts {

using AotiConstants = std::unordered_map<std::string, at::Tensor>;
using AotiRunner = torch::inductor::AOTIModelContainerRunnerCpu;

class AotiModel {
 public:
  AotiModel(const std::string& library, AotiConstants constants, const nlohmann::json& packing)
      : plain_(borrowing_runner(library, constants)),
        packed_threads_(at::get_num_threads()),
        packed_shapes_(packing.at("shapes").get<std::vector<Shape>>()) {
    for (const auto& [name, options] : packing.at("filters").items()) {
      constants[name] = filters_.emplace_back(pack(constants.at(name), options));
    }
    if (filters_.empty()) return;
    packed_ = borrowing_runner(library, constants);
    placeholder_ = at::zeros({1}, at::kFloat).to_mkldnn();
  }

  // Frees the packed weights' memory, since compiled code never releases a borrowed tensor.
  ~AotiModel() {
    for (at::Tensor& filter : filters_) filter.set_data(placeholder_);
  }

  std::vector<at::Tensor> run(const std::vector<at::Tensor>& arguments) const {
    // oneDNN packs convolution weights for one CPU, thread count and input shape.
    const bool use_packed =
        packed_ && at::get_num_threads() == packed_threads_ &&
        std::equal(arguments.begin(), arguments.end(), packed_shapes_.begin(), packed_shapes_.end(),
                   [](const at::Tensor& tensor, const Shape& shape) {
                     return tensor.sizes().equals(shape);
                   });
    return (use_packed ? packed_ : plain_)->run(arguments);
  }

 private:
  static std::unique_ptr<AotiRunner> borrowing_runner(const std::string& library,
                                                      const AotiConstants& constants) {
    auto runner = std::make_unique<AotiRunner>(library, /*num_models=*/available_cpus());
    AotiConstants borrowed;
    for (const auto& entry : runner->getConstantNamesToOriginalFQNs()) {
      borrowed.emplace(entry.first, constants.at(entry.first));
    }
    runner->update_constant_buffer(borrowed, /*use_inactive=*/false,
                                   /*validate_full_updates=*/true, /*user_managed=*/true);
    return runner;
  }

  static at::Tensor pack(const at::Tensor& filter, const nlohmann::json& options) {
    const auto list = [&](const char* key) { return options.at(key).get<Shape>(); };
    const int64_t groups = options.at("groups");
    torch::jit::Stack stack{filter,           list("padding"), list("stride"),
                            list("dilation"), groups,          list("input_size")};
    c10::Dispatcher::singleton()
        .findSchemaOrThrow("mkldnn::_reorder_convolution_weight", "")
        .callBoxed(stack);
    return stack.at(0).toTensor();
  }

  const std::unique_ptr<AotiRunner> plain_;
  const int packed_threads_;
  const std::vector<Shape> packed_shapes_;
  std::unique_ptr<AotiRunner> packed_;
  std::vector<at::Tensor> filters_;
  at::Tensor placeholder_;
};

}  // namespace torch_artifacts
