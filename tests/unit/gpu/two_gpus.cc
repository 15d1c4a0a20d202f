// Tests the C++ runtime on a host with two GPUs, which simulated_test.py simulates.

#include <gtest/gtest.h>

#include <future>

#include "torch_artifacts/artifact.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/gpu.h"

namespace torch_artifacts {
namespace {

Artifact decoder_on(const std::string& device) {
  LoadOptions options;
  options.device = device;
  return load("tests/unit/gpu/decoder_tvm_cuda.so", options);
}

Tensor decode(const Artifact& decoder, int64_t token) {
  return decoder.method("decode")({Tensor::view(&token, {}).to(decoder.device())})[0];
}

TEST(TwoGpus, EachArtifactStaysOnItsOwnWhicheverIsCurrent) {
  const Artifact first = decoder_on("cuda:0"), second = decoder_on("cuda:1");
  for (int current : {0, 1}) {
    const gpu::DeviceScope scope(current);
    const Tensor expected = decode(first, 3), actual = decode(second, 3);
    EXPECT_EQ(device_name(actual.device()), "cuda:1");
    EXPECT_EQ(actual.to_vector<float>(), expected.to_vector<float>());
    EXPECT_EQ(gpu::current_device(), current);
  }
}

TEST(TwoGpus, AnotherThreadCanCall) {
  const Artifact decoder = decoder_on("cuda:1");
  EXPECT_EQ(std::async(std::launch::async, decode, decoder, 3).get().to_vector<float>(),
            decode(decoder.new_instance(), 3).to_vector<float>());
}

TEST(TwoGpus, TheDefaultIsTheCurrentOne) {
  EXPECT_EQ(decoder_on("").device().device_id, 0);
  const gpu::DeviceScope scope(1);
  EXPECT_EQ(decoder_on("cuda").device().device_id, 1);
}

TEST(TwoGpus, OtherDevicesAreRefused) {
  for (const char* device : {"cuda:2", "cuda:-1", "cpu"}) {
    EXPECT_THROW(decoder_on(device), LoadError) << device;
  }
}

TEST(TwoGpus, AnInputOnAnotherDeviceIsRefused) {
  const int64_t token = 3;
  const Method method = decoder_on("cuda:1").method("decode");
  EXPECT_THROW(method({Tensor::view(&token, {})}), InputError);
  EXPECT_THROW(method({Tensor::view(&token, {}).to({kDLCUDA, 0})}), InputError);
}

TEST(TwoGpus, AnIndexOutOfRangeIsRefusedAndLeavesTheState) {
  const Artifact decoder = decoder_on("cuda:1");
  EXPECT_THROW(decode(decoder, 1'000'000'000'000), InputError);
  EXPECT_EQ(decode(decoder, 1).to_vector<float>(),
            decode(decoder.new_instance(), 1).to_vector<float>());
}

}  // namespace
}  // namespace torch_artifacts
