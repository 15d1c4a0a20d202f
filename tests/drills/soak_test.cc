// Makes a million calls with mixed sizes, errors, loads and unloads. Nothing may grow meanwhile.
// soak_test.py does the same from Python.

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <random>
#include <thread>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {
namespace {

constexpr int kCalls = 1'000'000, kRounds = 20, kCallers = 2;
constexpr int64_t kAllowedGrowth = 1 << 22;  // That is 8 bytes for each call in between.
const std::vector<float> kOnes(512, 1);
const int64_t kIndices[] = {3, 1 << 14};

std::vector<Tensor> forward_inputs(int64_t batch) {
  const Tensor x = Tensor::view(kOnes.data(), {batch, 4});
  return {x, x, Tensor::view(kOnes.data(), {1, 2, 2, 3})};
}

void keep_calling(const Artifact& shared, const std::string& path, int seed) {
  std::mt19937 draw(seed);
  const Tensor good = Tensor::view(kIndices, {1}), bad = Tensor::view(kIndices + 1, {1});
  // Each caller loads an artifact of its own, which is unloaded when it ends.
  LoadOptions options{"", static_cast<int>(1 + draw() % 2)};
  options.mmap = draw() % 2;
  Artifact own = load(path, options);
  int64_t votes = 0;
  for (int call = 0; call < kCalls / (kRounds * kCallers); ++call) {
    const int64_t choice = draw() % 1000, batch = 1 + draw() % 16;
    if (choice < 700) {
      ASSERT_EQ((choice < 400 ? shared : own)(forward_inputs(batch))[0].shape()[0], batch);
    } else if (choice < 970) {
      ASSERT_EQ(*own.method("vote")({good, good})[0].data<int64_t>(), ++votes);
    } else if (choice < 980) {
      ASSERT_THROW(shared(forward_inputs(17)), InputError);
    } else if (choice < 990) {
      ASSERT_THROW(own.method("vote")({good, bad}), InputError);
    } else if (choice < 999) {
      const std::string saved = own.save_state();
      (own = own.new_instance()).load_state(saved);
    } else {
      own.method("spread")({Tensor::view(kOnes.data(), {512})});
    }
  }
}

int64_t entries(const char* folder) {
  return std::distance(std::filesystem::directory_iterator(folder), {});
}

int64_t resident_bytes() {
  int64_t total, resident;
  std::ifstream("/proc/self/statm") >> total >> resident;
  return resident * getpagesize();
}

// Pools fill during the first quarter. Threads take a moment to end, so each minimum counts.
int64_t growth(const std::vector<int64_t>& samples) {
  const auto second_quarter = samples.begin() + kRounds / 4;
  return *std::min_element(samples.end() - kRounds / 4, samples.end()) -
         *std::min_element(second_quarter, second_quarter + kRounds / 4);
}

class Soak : public ::testing::TestWithParam<std::string> {};

TEST_P(Soak, MemoryThreadsAndFilesStayFlat) {
  const std::string path = "tests/unit/hazards/" + GetParam() + ".manifest.json";
  const Artifact shared = load(path, {"", 1});
  std::vector<int64_t> bytes, threads, files;
  for (int round = 0; round < kRounds; ++round) {
    std::vector<std::thread> callers;
    for (int caller = 0; caller < kCallers; ++caller) {
      callers.emplace_back(keep_calling, shared, path, round * kCallers + caller);
    }
    for (std::thread& caller : callers) caller.join();
    bytes.push_back(resident_bytes());
    threads.push_back(entries("/proc/self/task"));
    files.push_back(entries("/proc/self/fd"));
  }
  std::cout << "Memory grew by " << growth(bytes) << " bytes, to " << bytes.back() << ".\n";
  EXPECT_LT(growth(bytes), kAllowedGrowth);
  EXPECT_LE(growth(threads), 0);
  EXPECT_LE(growth(files), 0);
}

INSTANTIATE_TEST_SUITE_P(Backends, Soak, ::testing::Values("aoti", "executorch", "tvm"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace torch_artifacts
