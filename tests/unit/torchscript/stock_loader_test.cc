// Tests loading and calling the file of a torchscript_module from C++.

#include <ATen/ops/ones.h>
#include <gtest/gtest.h>
#include <torch/csrc/jit/serialization/import.h>

#include "tests/unit/torchscript/greedy_cc.h"

namespace {

TEST(TorchScript, TheStockLoaderOpensAFileThatWasMovedAlone) {
  const std::string moved = testing::TempDir() + "/elsewhere.pt";
  std::filesystem::copy_file("models/linear_traced.pt", moved);
  torch::jit::Module module = torch::jit::load(moved);
  const at::Tensor x = at::ones({3, 4}), y = module.forward({x}).toTensor();
  const auto input = torch_artifacts::Tensor::view(x.data_ptr<float>(), {3, 4});
  EXPECT_EQ(std::vector(y.data_ptr<float>(), y.data_ptr<float>() + 18),
            torch_artifacts::load("models/linear_traced.pt")({input})[0].to_vector<float>());
  EXPECT_THROW(module.forward({at::ones({3, 5})}), std::exception);
}

TEST(TorchScript, InstancesHaveTheirOwnState) {
  const GreedyCc greedy = GreedyCc::load();
  const int64_t token = 3;
  const auto calls = [&](const GreedyCc& each) {
    return *each.forward({{&token, {}}}).calls.data();
  };
  EXPECT_EQ(calls(greedy), 8);
  EXPECT_EQ(calls(greedy.new_instance()), 8);
  EXPECT_EQ(calls(greedy), 9);
  const int64_t unknown = 1000000;  // The module has counted the call by the time that it fails.
  EXPECT_THROW(greedy.forward({{&unknown, {}}}), torch_artifacts::InputError);
  EXPECT_EQ(calls(greedy), 10);
}

}  // namespace
