#include "torch_artifacts/testing/cases.h"

#include <fstream>
#include <nlohmann/json.hpp>
#include <sstream>
#include <stdexcept>

#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts::testing {
namespace {

using nlohmann::json;

constexpr int kFormatVersion = 1;

Call read_call(const json& node, const std::map<std::string, Tensor>& tensors) {
  Call call{node.at("method"), {}, {}};
  for (const json& input : node.at("inputs")) {
    call.inputs.emplace(input.at("name"), tensors.at(input.at("values")));
  }
  for (const json& output : node.at("outputs")) {
    Expected expected{output.at("name"), output.at("shape"), tensors.at(output.at("values")), {}};
    if (!output.at("indices").is_null()) expected.indices = tensors.at(output.at("indices"));
    call.outputs.push_back(std::move(expected));
  }
  return call;
}

}  // namespace

CaseFile CaseFile::read(const std::filesystem::path& path) {
  std::ostringstream bytes;
  bytes << std::ifstream(path, std::ios::binary).rdbuf();
  const Safetensors file = Safetensors::parse(bytes.str());
  const json root = json::parse(file.metadata.at("rules_torch_export"));
  if (root.at("format_version") != kFormatVersion) {
    throw std::invalid_argument(concat(path.string(), " has format version ",
                                       root.at("format_version").dump(), ", not ", kFormatVersion));
  }
  CaseFile result{{}, root.at("skipped"), root.at("problems")};
  for (const json& node : root.at("cases")) {
    Case& added = result.cases.emplace_back(Case{node.at("name"), node.at("stored"), {}});
    for (const json& call : node.at("calls")) added.calls.push_back(read_call(call, file.tensors));
  }
  return result;
}

}  // namespace torch_artifacts::testing
