// Tests the classes of cc_artifact_library.

#include <gtest/gtest.h>

#include <type_traits>

#include "models/linear_cc.h"
#include "tests/unit/services/linear_et_cc.h"
#include "tests/unit/services/odd_cc.h"

namespace {

using acme::v1::Odd;
using torch_artifacts::TensorOf;

static_assert(!std::is_constructible_v<TensorOf<float>, const double*, torch_artifacts::Shape>);
static_assert(!std::is_constructible_v<TensorOf<float>, TensorOf<int64_t>>);
static_assert(!std::is_default_constructible_v<Odd::ResetInputs>);

constexpr float kValues[] = {0, 10, 20, 30, 40, 50, 60, 70, 80, 0.5};

TensorOf<float> value(int index) { return {kValues + index, {1}}; }

template <typename Linear>
std::vector<float> apply(const Linear& linear) {
  return linear.forward({{kValues, {2, 4}}}).output.to_vector();
}

TEST(Typed, TheSameCodeServesEachBackend) {
  const std::vector<float> aoti = apply(LinearCc::load()), et = apply(LinearEtCc::load());
  ASSERT_EQ(aoti.size(), 12u);
  EXPECT_GT(*std::max_element(aoti.begin(), aoti.end()), 1);
  for (size_t index = 0; index < aoti.size(); ++index) EXPECT_NEAR(aoti[index], et[index], 1e-4);
}

TEST(Typed, EachFieldIsTheTensorOfItsName) {
  const Odd::ForwardOutputs result =
      Odd::load().forward({value(0), value(1), value(2), value(3), value(4), value(5), value(6),
                           value(7), value(8), value(9)});
  const std::vector<float> found{
      *result.item.data(),   *result.line_break.data(), *result.class_.data(),
      *result.a_b_.data(),   *result.a_b.data(),        *result.gr_e.data(),
      *result.errno_.data(), *result.item_1st.data(),   *result.item_0_s.data()};
  EXPECT_EQ(found, (std::vector<float>{0.5, 11.5, 22.5, 33.5, 44.5, 55.5, 66.5, 77.5, 88.5}));
}

TEST(Typed, AMethodMayBeNamedLikeOneOfArtifact) {
  const Odd odd = Odd::load_from("tests/unit/services");
  const int64_t scale = 10;
  const Odd::ResetInputs inputs{{kValues, {2}}, {&scale, {}}};
  EXPECT_EQ(odd.reset_(inputs).low.to_vector()[1].bits, 0x4900);
  EXPECT_EQ(*odd.reset_(inputs).high.data(), 20);
  EXPECT_EQ(*odd.new_instance().reset_(inputs).high.data(), 10);
  odd.reset();
  EXPECT_EQ(*odd.reset_(inputs).high.data(), 10);
}

TEST(Typed, AWrongShapeIsRefused) {
  EXPECT_THROW(LinearCc::load().forward({{kValues, {2, 5}}}), torch_artifacts::InputError);
}

TEST(Typed, AFolderWithAnotherModelIsRefused) {
  const std::filesystem::path folder = testing::TempDir();
  for (const char* name : {"odd_tvm.so", "odd_tvm.weights.safetensors"}) {
    std::filesystem::copy_file(std::string("tests/unit/services/") + name, folder / name);
  }
  std::filesystem::copy_file("tests/unit/services/odd_tvm.manifest.json",
                             folder / "linear_aoti.manifest.json");
  EXPECT_THROW(LinearCc::load_from(folder), torch_artifacts::LoadError);
}

}  // namespace
