// Upgrades the JSON of a manifest in an earlier format. Keep migration.py in sync.
#pragma once

#include <nlohmann/json.hpp>

namespace torch_artifacts {

// Changes a manifest of format 1 into one of format 2. The artifact's files stay the same.
inline void migrate_from_version_1(nlohmann::json& manifest) {
  const std::string backend = manifest.at("backend");
  // The code came first, and any second file had a role that the back end implied.
  const char* role = "code";
  for (nlohmann::json& file : manifest.at("files")) {
    file["role"] = role;
    role = backend == "aoti_cuda" || backend == "tensorrt" ? "state" : "weights";
  }
  // An axis of unknown length was null, and had no bound.
  for (nlohmann::json& method : manifest.at("signature").at("methods")) {
    for (nlohmann::json& output : method.at("outputs")) {
      for (nlohmann::json& axis : output.at("shape")) {
        if (axis.is_null()) axis = {{"max", nullptr}};
      }
    }
  }
  // These back ends never wrote to their state in place.
  if (backend == "executorch" || backend == "tvm") manifest.at("details")["needs_recovery"] = false;
}

}  // namespace torch_artifacts
