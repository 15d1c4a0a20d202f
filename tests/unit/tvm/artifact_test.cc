// Tests the parts of the C++ runtime that are specific to TVM.

#include "torch_artifacts/artifact.h"

#include <gtest/gtest.h>
#include <sched.h>

#include <future>

#include "torch_artifacts/errors.h"

namespace torch_artifacts {
namespace {

constexpr char kResnet[] = "models/pretrained/resnet18_tvm.so";

std::vector<float> logits(const Artifact& resnet, float pixel) {
  const std::vector<float> image(3 * 224 * 224, pixel);
  return resnet({Tensor::view(image.data(), {1, 3, 224, 224})})[0].to_vector<float>();
}

TEST(Tvm, AnIndexOutOfRangeIsRefusedAndLeavesTheState) {
  const Artifact decoder = load("models/decoder_tvm.so");
  const auto decode = [](const Artifact& instance, int64_t token) {
    return instance.method("decode")({Tensor::view(&token, {})})[0].to_vector<float>();
  };
  EXPECT_THROW(decode(decoder, 1'000'000), InputError);
  EXPECT_EQ(decode(decoder, 1), decode(decoder.new_instance(), 1));
}

TEST(Tvm, OutputsOutliveTheArtifact) {
  const Tensor count = load("tests/unit/tvm/counter_tvm.so")({})[0];
  load("tests/unit/tvm/counter_tvm.so").method("model_peek")({});
  EXPECT_EQ(*count.data<int64_t>(), 8);
}

TEST(Tvm, ThreadsCallOneArtifactAtOnce) {
  const Artifact resnet = load(kResnet);
  std::vector<std::future<std::vector<float>>> results;
  for (float pixel : {0, 1, 2, 3}) {
    results.push_back(std::async(std::launch::async, logits, resnet, pixel));
  }
  for (int pixel : {0, 1, 2, 3}) EXPECT_EQ(results[pixel].get(), logits(resnet, pixel));
}

TEST(Tvm, TheThreadCountChangesNeitherTheResultNorTheAffinity) {
  cpu_set_t before, after;
  ASSERT_EQ(sched_getaffinity(0, sizeof before, &before), 0);
  LoadOptions one, many;
  one.threads = 1;
  many.threads = 64;
  EXPECT_EQ(logits(load(kResnet, one), 1), logits(load(kResnet, many), 1));
  ASSERT_EQ(sched_getaffinity(0, sizeof after, &after), 0);
  EXPECT_TRUE(CPU_EQUAL(&before, &after));
}

TEST(Tvm, AForkedChildCanCallIt) {
  const Artifact resnet = load(kResnet);
  const std::vector<float> expected = logits(resnet, 1);
  EXPECT_EXIT(_exit(logits(resnet, 1) != expected), testing::ExitedWithCode(0), "");
}

}  // namespace
}  // namespace torch_artifacts
