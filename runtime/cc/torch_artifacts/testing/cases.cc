#include "torch_artifacts/testing/cases.h"

#include <stdexcept>

#include "torch_artifacts/files.h"
#include "torch_artifacts/json.h"
#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts::testing {
namespace {

using nlohmann::json;

constexpr int kFormatVersion = 1;

// Throws unless the values match the shape. If they did not, a comparison might check nothing.
void validate(const Expected& expected) {
  const int64_t numel = Tensor::view(nullptr, expected.values.dtype(), expected.shape).numel();
  const int64_t count = expected.values.numel();
  bool fits = expected.values.shape().size() == 1 && (expected.indices || count == numel);
  if (expected.indices) {
    fits = fits && count > 0 && expected.indices->shape() == expected.values.shape();
    for (const int64_t index : expected.indices->to_vector<int64_t>()) {
      fits = fits && index >= 0 && index < numel;
    }
  }
  if (!fits) {
    throw std::invalid_argument(concat("the values of '", expected.name, "' do not fit its shape"));
  }
}

Call read_call(const json& node, const std::map<std::string, Tensor>& tensors) {
  Call call{node.at("method"), {}, {}};
  for (const json& input : node.at("inputs")) {
    call.inputs.emplace(input.at("name"), tensors.at(input.at("values")));
  }
  for (const json& output : node.at("outputs")) {
    Expected expected{output.at("name"), output.at("shape"), tensors.at(output.at("values")), {}};
    if (!output.at("indices").is_null()) expected.indices = tensors.at(output.at("indices"));
    expected.rounding_error = output.value("rounding_error", 0.0);
    validate(expected);
    call.outputs.push_back(std::move(expected));
  }
  return call;
}

CaseFile parse(std::string_view bytes) {
  const Safetensors file = Safetensors::parse(bytes);
  const json root = parse_json(file.metadata.at("rules_torch_export"));
  if (root.at("format_version") != kFormatVersion) {
    throw std::invalid_argument(concat("it has format version ", root.at("format_version").dump(),
                                       ", not ", kFormatVersion));
  }
  CaseFile result{{}, root.at("skipped"), root.at("problems")};
  for (const json& node : root.at("cases")) {
    Case& added = result.cases.emplace_back(Case{node.at("name"), node.at("stored"), {}});
    for (const json& call : node.at("calls")) added.calls.push_back(read_call(call, file.tensors));
    if (added.calls.empty()) throw std::invalid_argument(concat("'", added.name, "' has no call"));
  }
  return result;
}

}  // namespace

CaseFile CaseFile::read(const std::filesystem::path& path) {
  try {
    return parse(read_file(path, kMaxCaseFileBytes));
  } catch (const std::exception& error) {
    throw std::invalid_argument(
        concat(path.string(), " is not a file of cases (", error.what(), ")"));
  }
}

}  // namespace torch_artifacts::testing
