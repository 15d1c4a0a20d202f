#include "torch_artifacts/artifact.h"

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>
#include <numeric>
#include <thread>

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;

constexpr char kLinear[] = "models/linear_aoti.pt2";
constexpr char kCounter[] = "tests/aoti/counter_aoti.pt2";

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

TEST(Call, RefusesBadTensors) {
  const Artifact linear = load(kLinear);
  const std::vector<double> memory(5000);
  const auto refuses = [&](DLDataType dtype, const Shape& shape, const std::string& text) {
    expect_error<InputError>(text, [&] { linear({Tensor::view(memory.data(), dtype, shape)}); });
  };
  refuses(dtype_of<double>(), {3, 4}, "forward: input 'input' must be float32, got float64");
  refuses(dtype_of<float>(), {3, 5}, "must have shape (batch, 4), got (3, 5)");
  refuses(dtype_of<float>(), {4}, "must have shape (batch, 4), got (4)");
  refuses(dtype_of<float>(), {0, 4}, "dim 'batch' must be from 1 to 1024");
  refuses(dtype_of<float>(), {1025, 4}, "makes it 1025");
  expect_error<InputError>("got 0 inputs; it takes (input)", [&] { linear({}); });
  expect_error<InputError>("no method 'encode'", [&] { linear.method("encode"); });
  expect_error<InputError>("null data", [&] { linear({Tensor::view<float>(nullptr, {1, 4})}); });

  const Tensor fitting = Tensor::view(memory.data(), dtype_of<float>(), {1, 4});
  DLTensor on_gpu = fitting.dl_tensor();
  on_gpu.device = {kDLCUDA, 0};
  expect_error<InputError>("must be on cpu", [&] { linear({on_gpu}); });
  expect_error<InputError>("got the inputs (x); it takes (input)",
                           [&] { linear.method("forward").call_named({{"x", fitting}}); });
}

TEST(Call, RefusesInputsThatDisagreeOnADim) {
  const std::vector<int64_t> memory(100);
  const auto floats = [&](Shape shape) {
    return Tensor::view(memory.data(), dtype_of<float>(), shape);
  };
  expect_error<InputError>("is 3 in input 'features.dense' but 2 in input 'pairs.0'", [&] {
    load("tests/aoti/awkward_aoti.pt2")(
        {floats({3, 4}), Tensor::view(memory.data(), {3, 2}), floats({4, 4}), floats({0, 2})});
  });
}

TEST(Call, TakesAnyStrides) {
  const Artifact linear = load(kLinear);
  const float rows[] = {1, 2, 3, 4, -5, 6, -7, 8};
  float padded_columns[] = {0, 1, -5, 2, 6, 3, -7, 4, 8};
  int64_t shape[] = {2, 4}, strides[] = {1, 2};
  const DLTensor transposed{padded_columns, {kDLCPU, 0},  2, dtype_of<float>(), shape,
                            strides,        sizeof(float)};
  EXPECT_EQ(linear({transposed})[0].to_vector<float>(),
            linear({Tensor::view(rows, {2, 4})})[0].to_vector<float>());
}

TEST(Call, OutputsOutliveTheArtifact) {
  const std::vector<float> image(12 * 16, 0.5);
  const auto run = [&](int threads) {
    return load("tests/aoti/convolutions_aoti.pt2",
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

TEST(Threads, LoadAndCallAtOnce) {
  const Artifact counter = load(kCounter), shared = load(kLinear);
  std::vector<std::thread> threads;
  for (int index = 0; index < 8; ++index) {
    threads.emplace_back([&, index] {
      std::vector<float> values(4 * (index + 1));
      std::iota(values.begin(), values.end(), -index);
      const Tensor input = Tensor::view(values.data(), {index + 1, 4});
      const std::vector<float> expected = load(kLinear)({input})[0].to_vector<float>();
      for (int call = 0; call < 100; ++call) {
        EXPECT_EQ(shared({input})[0].to_vector<float>(), expected);
        counter({});
      }
    });
  }
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(count(counter.method("model_peek")), 807);
}

class Load : public ::testing::Test {
 protected:
  void SetUp() override {
    std::ofstream(package_) << std::ifstream(kLinear).rdbuf();
    write_manifest_with(nlohmann::json::object());
  }

  void write_manifest_with(const nlohmann::json& changes) {
    auto manifest = nlohmann::json::parse(std::ifstream("models/linear_aoti.manifest.json"));
    manifest.merge_patch(changes);
    std::ofstream(manifest_) << manifest;
  }

  void refuses(const std::string& text, const LoadOptions& options = {}) {
    expect_error<LoadError>(text, [&] { load(package_, options); });
  }

  const fs::path package_ = fs::path(::testing::TempDir()) / "linear_aoti.pt2";
  const fs::path manifest_ = fs::path(::testing::TempDir()) / "linear_aoti.manifest.json";
};

TEST_F(Load, RefusesDamagedFiles) {
  EXPECT_EQ(load(manifest_).manifest().backend, "aoti");
  std::fstream(package_).seekp(5000) << "altered";
  refuses("SHA-256");
  fs::resize_file(package_, 100);
  refuses("has 100 bytes", {"", 0, false});
  fs::resize_file(manifest_, 100);
  refuses("not a valid manifest");
  fs::remove(manifest_);
  refuses("Keep the manifest beside");
}

TEST_F(Load, RefusesArtifactsForAnotherMachine) {
  refuses("built for device 'cpu', not 'cuda'", {"cuda"});
  for (const auto& [changes, text] : {
           std::pair{R"({"format_version": 2})", "Upgrade the runtime"},
           {R"({"backend": "other"})", "back end 'other' is not linked in"},
           {R"({"versions": {"torch": "2.0.1"}})", "built with torch 2.0.1"},
           {R"({"target": {"cpu_features": ["future"]}})", "this CPU lacks future"},
       }) {
    write_manifest_with(nlohmann::json::parse(changes));
    refuses(text);
  }
}

}  // namespace
}  // namespace torch_artifacts
