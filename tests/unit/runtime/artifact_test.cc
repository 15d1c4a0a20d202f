// Tests loading and calling through the C++ runtime.

#include "torch_artifacts/artifact.h"

#include <gtest/gtest.h>

namespace torch_artifacts {
namespace {

constexpr char kLinear[] = "models/linear_aoti.pt2";
constexpr char kCounter[] = "tests/unit/aoti/counter_aoti.pt2";

template <typename Error, typename Action>
void expect_error(const std::string& text, Action action) {
  try {
    action();
    ADD_FAILURE() << "expected an error with: " << text;
  } catch (const Error& error) {
    EXPECT_NE(std::string(error.what()).find(text), std::string::npos) << error.what();
  }
}

int64_t count(const Method& method) { return *method({}).at(0).data<int64_t>(); }

TEST(Call, RefusesWrongNames) {
  const float memory[4] = {};
  const Tensor fitting = Tensor::view(memory, {1, 4});
  const Artifact linear = load(kLinear);
  expect_error<InputError>("got 0 inputs; it takes (input)", [&] { linear({}); });
  expect_error<InputError>("no method 'encode'", [&] { linear.method("encode"); });
  expect_error<InputError>("got the inputs (x); it takes (input)",
                           [&] { linear.method("forward").call_named({{"x", fitting}}); });
}

TEST(Call, AnyThreadCountGivesTheSameResult) {
  const std::vector<float> image(12 * 16, 0.5);
  const auto run = [&](int threads) {
    return load("tests/unit/aoti/convolutions_aoti.pt2",
                {"", threads})({Tensor::view(image.data(), {1, 1, 12, 16})})[0];
  };
  const std::vector<float> first = run(1).to_vector<float>(), second = run(3).to_vector<float>();
  ASSERT_EQ(first.size(), 64u * 3 * 4);
  for (size_t index = 0; index < first.size(); ++index)
    EXPECT_NEAR(first[index], second[index], 1e-5);
}

TEST(State, IsSharedByMethodsAndNotByInstances) {
  const Artifact counter = load(kCounter);
  for (int64_t expected : {8, 9, 10}) EXPECT_EQ(count(counter.method("forward")), expected);
  EXPECT_EQ(count(counter.new_instance().method("forward")), 8);
  EXPECT_EQ(count(counter.method("model_peek")), 10);
  counter.reset();
  EXPECT_EQ(count(counter.method("forward")), 8);
}

TEST(Load, RefusesAnotherDevice) {
  expect_error<LoadError>("built for device 'cpu', not 'cuda'", [] { load(kLinear, {"cuda"}); });
}

}  // namespace
}  // namespace torch_artifacts
