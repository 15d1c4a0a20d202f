// Tests that a forked child can use artifacts, as forking_test.py does from Python.

#include <gtest/gtest.h>
#include <sys/wait.h>
#include <unistd.h>

#include <atomic>
#include <cmath>
#include <thread>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {
namespace {

class Forking : public ::testing::TestWithParam<std::string> {};

TEST_P(Forking, AChildCanCallWhateverTheParentWasDoing) {
  const Artifact artifact = load("tests/unit/hazards/" + GetParam() + ".manifest.json", {"", 2});
  const std::vector<float> ones(512, 1);
  const auto is_right = [&] {
    const Tensor result = artifact.method("spread")({Tensor::view(ones.data(), {512})}).at(0);
    return std::abs(result.to_vector<float>().back() - 1024 / (1 + std::exp(-1.0))) < 0.1;
  };
  std::atomic<bool> is_done = false;
  std::thread caller([&] {
    while (!is_done) is_right();
  });
  for (int round = 0; round < 8; ++round) {
    EXPECT_TRUE(is_right());
    const pid_t child = fork();
    if (!child) {
      alarm(60);
      _exit(!is_right());
    }
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  is_done = true;
  caller.join();
}

INSTANTIATE_TEST_SUITE_P(, Forking, ::testing::Values("aoti", "executorch", "tvm"));

}  // namespace
}  // namespace torch_artifacts
