// Tests bad inputs, state and threads on each CPU back end, as calls_test.py does from Python.
// This also runs under the sanitizers.

#include <gtest/gtest.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <numeric>
#include <thread>

#include "torch_artifacts/artifact.h"

namespace torch_artifacts {
namespace {

const float kImage[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11};

class Calls : public ::testing::TestWithParam<std::string> {
 protected:
  // Loads with one thread, since the thread sanitizer cannot see into the back ends' thread pools.
  Artifact fresh() const {
    return load("tests/unit/hazards/" + GetParam() + ".manifest.json", {"", 1});
  }

  static Tensor image() { return Tensor::view(kImage, {1, 2, 2, 3}); }

  static void check_forward(const Artifact& artifact, const Tensor& x) {
    const std::vector<float> ones(x.numel(), 1);
    const std::vector<Tensor> results =
        artifact({x, Tensor::view(ones.data(), x.shape()), image()});
    std::vector<float> expected = x.to_vector<float>(), doubled = image().to_vector<float>();
    for (float& value : expected) value = value / 2 - 1;
    for (float& value : doubled) value *= 2;
    EXPECT_EQ(results.at(0).to_vector<float>(), expected);
    EXPECT_EQ(results.at(1).to_vector<float>(), doubled);
  }

  static void check_forward(const Artifact& artifact, int64_t batch) {
    std::vector<float> x(4 * batch);
    std::iota(x.begin(), x.end(), batch);
    check_forward(artifact, Tensor::view(x.data(), {batch, 4}));
  }

  static int64_t count(const Artifact& artifact) {
    static const int64_t zeros[2] = {};
    std::vector<Tensor> inputs;
    const Method method = artifact.method("count");
    for (const TensorSpec& spec : method.signature().inputs) {
      inputs.push_back(Tensor::view(zeros, spec.dtype, spec.fixed_shape()));
    }
    return *method(inputs).back().data<int64_t>();
  }

  const Artifact artifact_ = fresh();
};

TEST_P(Calls, RefusesBadTensors) {
  const std::vector<double> memory(100);
  const auto floats = [&](Shape shape) {
    return Tensor::view(memory.data(), dtype_of<float>(), shape);
  };
  const Tensor fitting = floats({3, 4});
  DLTensor on_gpu = fitting.dl_tensor();
  on_gpu.device = {kDLCUDA, 0};
  const std::pair<Tensor, std::string> refusals[] = {
      {Tensor::view(memory.data(), {3, 4}), "input 'x' must be float32, got float64"},
      {floats({3, 5}), "input 'x' must have shape (batch, 4), got (3, 5)"},
      {floats({4}), "input 'x' must have shape (batch, 4), got (4)"},
      {on_gpu, "input 'x' must be on cpu, got cuda:0"},
      {Tensor::view<float>(nullptr, {3, 4}), "input 'x' has a null data pointer"},
      {floats({0, 4}), "dim 'batch' must be from 1 to 16, but input 'x' makes it 0"},
      {floats({17, 4}), "dim 'batch' must be from 1 to 16, but input 'x' makes it 17"},
      {floats({2, 4}), "dim 'batch' (1 to 16) is 2 in input 'x' but 3 in input 'y'"},
  };
  for (const auto& [x, message] : refusals) {
    try {
      artifact_({x, fitting, image()});
      ADD_FAILURE() << "expected: " << message;
    } catch (const InputError& error) {
      EXPECT_EQ(error.what(), "forward: " + message);
    }
  }
}

TEST_P(Calls, TakesAnyStrides) {
  std::vector<float> memory(32);
  std::iota(memory.begin(), memory.end(), 0);
  int64_t shape[] = {3, 4};
  for (Shape strides : {Shape{4, 1}, {1, 3}, {8, 2}, {0, 1}, {-4, 1}}) {
    const uint64_t offset = 9 * sizeof(float);
    check_forward(artifact_, DLTensor{memory.data(), kCpu, 2, dtype_of<float>(), shape,
                                      strides.data(), offset});
  }
}

TEST_P(Calls, OutputsOutliveTheArtifact) {
  const Tensor x = Tensor::view(kImage, {1, 4});
  const std::vector<Tensor> results = fresh()({x, x, image()});
  EXPECT_EQ(results.at(0).to_vector<float>(), (std::vector<float>{0, -0.5, -1, -1.5}));
}

TEST_P(Calls, NewInstancesAndResetGiveTheInitialState) {
  for (int64_t expected : {8, 9, 10}) EXPECT_EQ(count(artifact_), expected);
  EXPECT_EQ(count(artifact_.new_instance()), 8);
  artifact_.reset();
  for (int64_t expected : {8, 9, 10}) EXPECT_EQ(count(artifact_), expected);
}

TEST_P(Calls, SavedStateForksAnInstanceOnAnyBackend) {
  count(artifact_);
  const std::string saved = artifact_.save_state();
  EXPECT_EQ(count(artifact_), 9);
  for (const Artifact& fork :
       {artifact_.new_instance(), artifact_, load("tests/unit/hazards/tvm.so", {"", 1})}) {
    fork.load_state(saved);
    EXPECT_EQ(fork.save_state(), saved);
    EXPECT_EQ(count(fork), 9);
  }
}

TEST_P(Calls, RefusesOtherBytesAsState) {
  const std::string saved = artifact_.save_state();
  const auto replaced = [&](const std::string& from, const std::string& to) {
    return std::string(saved).replace(saved.find(from), from.size(), to);
  };
  count(artifact_);
  const std::pair<std::string, std::string> refusals[] = {
      {saved.substr(0, saved.size() - 1), "were cut short"},
      {"", "not the bytes that save_state returned"},
      {replaced("version\":\"1", "version\":\"2"), "format version 2. Upgrade"},
      {replaced("tally", "tallz"), "'tally' is absent there, but int64 [16384] here"},
      {replaced(artifact_.manifest().weights_digest, std::string(64, '0')), "other weights"},
  };
  for (const auto& [bytes, message] : refusals) {
    try {
      artifact_.load_state(bytes);
      ADD_FAILURE() << "expected: " << message;
    } catch (const InputError& error) {
      EXPECT_NE(std::string(error.what()).find(message), std::string::npos) << error.what();
    }
  }
  EXPECT_EQ(count(artifact_), 9);
}

TEST_P(Calls, LoadsWithItsFilesMapped) {
  LoadOptions options{"", 1};
  options.mmap = true;
  const Artifact mapped = load("tests/unit/hazards/" + GetParam() + ".manifest.json", options);
  check_forward(mapped, 3);
  EXPECT_EQ(count(mapped), 8);
}

TEST_P(Calls, EightThreadsLoadAndCallAtOnce) {
  std::vector<std::thread> threads;
  for (int index = 1; index <= 8; ++index) {
    threads.emplace_back([&, index] {
      check_forward(fresh(), index);
      const Artifact instance = artifact_.new_instance();
      for (int call = 0; call < 50; ++call) {
        check_forward(artifact_, index);
        count(artifact_);
        EXPECT_EQ(count(instance), 8 + call);
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(count(artifact_), 408);
}

TEST_P(Calls, RepeatedLoadsLeakNoFilesOrMappings) {
  const auto held = [&] {
    check_forward(fresh(), 1);
    std::ifstream maps("/proc/self/maps");
    int64_t count = std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
    for (std::string line; std::getline(maps, line);) count += line.find("(deleted)") != line.npos;
    return count;
  };
  const int64_t first = held();
  for (int load = 1; load < 8; ++load) EXPECT_EQ(held(), first);
}

TEST_P(Calls, ACallThatFailsHalfWayLeavesTheStateAsItWas) {
  const Method vote = fresh().method("vote");
  const int64_t indices[] = {3, 1 << 14};
  const Tensor good = Tensor::view(indices, {1}), bad = Tensor::view(indices + 1, {1});
  for (int64_t votes = 1; votes < 300; ++votes) {
    ASSERT_EQ(*vote({good, good}).at(0).data<int64_t>(), votes);
    if (votes % 97 < 2) {
      EXPECT_THROW(vote({good, bad}), InputError);
    }
  }
}

TEST_P(Calls, ALoadedArtifactDoesNotDependOnItsFiles) {
  namespace fs = std::filesystem;
  const fs::path folder = std::getenv("TEST_TMPDIR");
  std::vector<std::string> names = {GetParam() + ".manifest.json"};
  const Artifact original = fresh();
  for (const File& file : original.manifest().files) names.push_back(file.name);
  for (const std::string& name : names) {
    fs::create_directories((folder / name).parent_path());
    std::ofstream(folder / name) << std::ifstream("tests/unit/hazards/" + name).rdbuf();
  }
  const Artifact artifact = load(folder / names[0], {"", 1});
  for (const std::string& name : names) fs::resize_file(folder / name, 0);
  check_forward(artifact, 3);
  EXPECT_EQ(count(artifact.new_instance()), 8);
  EXPECT_EQ(artifact.assets().at("labels.txt"), "first\nsecond\n");
}

// The sanitizers can see into this pool, since it is ours.
TEST(TvmPool, ServesManyCallersWithAnyThreadCounts) {
  std::vector<float> x(512);
  std::iota(x.begin(), x.end(), 0);
  const auto spread = [&](int threads) {
    const Artifact artifact = load("tests/unit/hazards/tvm.so", {"", threads});
    return artifact.method("spread")({Tensor::view(x.data(), {512})}).at(0).to_vector<float>();
  };
  const std::vector<float> expected = spread(1);
  std::vector<std::thread> threads;
  for (int count = 1; count <= 6; ++count) {
    threads.emplace_back([&, count] {
      for (int call = 0; call < 5; ++call) EXPECT_EQ(spread(count), expected);
    });
  }
  for (std::thread& thread : threads) thread.join();
}

INSTANTIATE_TEST_SUITE_P(Backends, Calls, ::testing::Values("aoti", "executorch", "tvm"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace torch_artifacts
