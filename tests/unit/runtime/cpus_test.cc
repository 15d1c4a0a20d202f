// Tests reading the CPU quota. cpus_test.py reads the same cases.

#include "torch_artifacts/cpus.h"

#include <gtest/gtest.h>

#include <fstream>
#include <nlohmann/json.hpp>

#include "torch_artifacts/scratch.h"

namespace torch_artifacts {
namespace {

TEST(Cpus, Quotas) {
  for (const auto& each : nlohmann::json::parse(std::ifstream("tests/unit/runtime/cgroups.json"))) {
    const Scratch root;
    for (const auto& file : each.at("files").items()) {
      root.write(file.key(), [&](std::ostream& out) { out << file.value().get<std::string>(); });
    }
    EXPECT_EQ(nlohmann::json(cpu_quotas(root.folder())), each.at("quotas")) << each.at("name");
  }
}

}  // namespace
}  // namespace torch_artifacts
