// Feeds seeded mutations of real files to our parsers. FUZZ_ROUNDS sets how many.

#include <gtest/gtest.h>

#include <cstring>
#include <fstream>
#include <nlohmann/json.hpp>
#include <random>

#include "torch_artifacts/arguments.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/testing/cases.h"
#include "torch_artifacts/testing/compare.h"

namespace torch_artifacts {
namespace {

using nlohmann::json;

class Fuzz : public ::testing::Test {
 protected:
  size_t below(size_t count) { return random_() % count; }

  std::string damaged(std::string bytes) {
    for (size_t count = 1 + below(3); count--;) {
      const size_t place = below(bytes.size());
      if (below(4)) {
        bytes[place] = below(2) ? "0-9,[{\""[below(7)] : below(256);
      } else {
        bytes.resize(place + 1);
      }
    }
    return bytes;
  }

  // Mutates one JSON node, since mutated bytes seldom get past the JSON parser.
  json changed(json root) {
    static const json odd = json::parse(R"([null, true, "", "batch", "I64", [], {}, [[0]], 0, 1, -1,
        1.5, 1e300, 4294967296, 4611686018427387904, 9223372036854775807, -9223372036854775808,
        18446744073709551615, [4611686018427387904, 4], [0, 4611686018427387904]])");
    std::vector<json*> nodes{&root};
    for (size_t index = 0; index < nodes.size(); ++index) {
      if (!nodes[index]->is_structured()) continue;
      for (json& item : *nodes[index]) nodes.push_back(&item);
    }
    json& node = *nodes[below(nodes.size())];
    if (node.is_structured() && !node.empty() && below(2)) {
      node.erase(std::next(node.begin(), below(node.size())));
    } else {
      node = json(below(4) ? odd[below(odd.size())] : *nodes[below(nodes.size())]);
    }
    return root;
  }

  // Passes mutated files from `make` to `use`, which throws if it rejects one. Both outcomes must
  // occur, or the mutations test too little.
  template <typename Refusal, typename Make, typename Use>
  void run(Make make, Use use) {
    const char* asked = std::getenv("FUZZ_ROUNDS");
    const int rounds = asked ? std::stoi(asked) : 200;
    const std::string path = ::testing::TempDir() + "/fuzzed";
    int refused = 0;
    for (int round = 0; round < rounds; ++round) {
      const std::string bytes = make();
      std::ofstream(path, std::ios::binary) << (below(4) ? bytes : damaged(bytes));
      try {
        use(path);
      } catch (const Refusal&) {
        ++refused;
      }
    }
    EXPECT_GT(refused, rounds / 10);
    EXPECT_LT(refused, rounds - rounds / 20);
  }

  std::mt19937_64 random_{0};
};

TEST_F(Fuzz, Manifests) {
  json original = json::parse(read_file("tests/unit/hazards/aoti.manifest.json"));
  original.erase("sha256");
  const float memory[12] = {};
  const Tensor x = Tensor::view(memory, {3, 4}), image = Tensor::view(memory, {1, 2, 2, 3});
  run<LoadError>(
      [&] {
        json root = changed(original);
        if (root.is_object()) root["sha256"] = sha256_of(root.dump(-1, ' ', true));
        return root.dump();
      },
      [&](const std::string& path) {
        const Signature signature = Manifest::read(path).signature;
        for (const MethodSignature& method : signature.methods) {
          try {
            check_inputs(method, signature.dims, {x, x, image}, kCpu);
          } catch (const InputError&) {
          }
        }
      });
}

TEST_F(Fuzz, CasesAndTheirSafetensors) {
  const std::string original = read_file("tests/unit/hazards/hazards.cases.safetensors");
  uint64_t size;
  std::memcpy(&size, original.data(), sizeof size);
  const json header = json::parse(original.substr(sizeof size, size));
  const json::json_pointer place("/__metadata__/rules_torch_export");
  const json cases = json::parse(header.at(place).get<std::string>());
  run<std::invalid_argument>(
      [&] {
        json root = header;
        root[place] = changed(cases).dump();
        const std::string text = (below(2) ? root : changed(header)).dump();
        const uint64_t length = text.size();
        return std::string(reinterpret_cast<const char*>(&length), sizeof length) + text +
               original.substr(sizeof size + size);
      },
      [](const std::string& path) {
        for (const testing::Case& each : testing::CaseFile::read(path).cases) {
          for (const testing::Expected& expected : each.calls.at(0).outputs) {
            if (expected.indices) continue;
            const Tensor& values = expected.values;
            const Tensor same = Tensor::view(values.raw_data(), values.dtype(), expected.shape);
            EXPECT_EQ(testing::mismatch(same, expected, {"float32"}), std::nullopt);
          }
        }
      });
}

}  // namespace
}  // namespace torch_artifacts
