// Tests the comparison of outputs with references. compare_test.py runs the same table.

#include "torch_artifacts/testing/compare.h"

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

namespace torch_artifacts::testing {
namespace {

using nlohmann::json;

template <typename T>
Tensor tensor_of(const json& items) {
  std::vector<T> values;
  for (const json& item : items) {
    values.push_back(item.is_string() ? T(std::stod(item.get<std::string>())) : item.get<T>());
  }
  return Tensor::view(values.data(), {int64_t(values.size())}).clone();
}

TEST(Compare, Table) {
  const json table = json::parse(std::ifstream("tests/unit/runtime/comparisons.json"));
  ASSERT_FALSE(table.empty());
  for (const json& row : table) {
    SCOPED_TRACE(row.dump());
    const auto make = row.contains("dtype") ? tensor_of<int64_t> : tensor_of<float>;
    const auto setting = [&](const char* key) {
      return row.contains(key) ? std::optional(row.at(key).get<double>()) : std::nullopt;
    };
    const Tensor want = make(row.at("want"));
    const auto problem = mismatch(
        make(row.at("got")), {"output", want.shape(), want, {}, row.value("rounding_error", 0.0)},
        {"float32", setting("rtol"), setting("atol"), setting("min_cosine"),
         row.value("quantize", "")});
    ASSERT_EQ(problem.has_value(), !row.at("problem").is_null());
    if (problem) {
      EXPECT_NE(problem->find(row.at("problem").get<std::string>()), std::string::npos) << *problem;
    }
  }
}

TEST(Compare, ReadsHalfTypes) {
  const uint16_t one_and_a_half = 0x3e00, minus_two = 0xc000;
  const auto problem =
      mismatch(Tensor::view(&one_and_a_half, kFloat16, {}),
               {"y", {}, Tensor::view(&minus_two, kFloat16, {1}), {}}, {"float16"});
  EXPECT_NE(problem.value().find("is 1.5, expected -2"), std::string::npos) << *problem;
}

}  // namespace
}  // namespace torch_artifacts::testing
