#include "torch_artifacts/manifest.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>
#include <set>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/json.h"
#include "torch_artifacts/migration.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

using nlohmann::json;

// The JSON library finds these by their names, in the namespace of their types.
static void from_json(const json& node, Dim& dim) {
  dim = {node.at("min"), node.at("typical"), node.at("max")};
}

static void from_json(const json& node, Axis& axis) {
  if (node.is_string()) {
    axis = {node, 1, 0};
  } else if (!node.is_object()) {
    axis.offset = node;
  } else if (node.contains("operator")) {
    node.at("operator").get_to(axis.operation);
    node.at("operands").get_to(axis.operands);
  } else if (node.contains("dim")) {
    axis = {node.at("dim"), node.at("scale"), node.at("offset")};
  } else if (!node.at("max").is_null()) {
    axis.max = node.at("max");
  }
}

static void from_json(const json& node, TensorSpec& spec) {
  const std::string layout = node.at("layout");
  if (layout != "contiguous" && layout != "channels_last") {
    throw std::invalid_argument(concat("unknown layout '", layout, "'"));
  }
  spec = {node.at("name"), parse_dtype(node.at("dtype").get<std::string>()), node.at("shape"),
          layout == "contiguous" ? Layout::kContiguous : Layout::kChannelsLast,
          node.value("optional", false)};
}

static void from_json(const json& node, Variant& variant) {
  variant = {node.at("name"), node.at("dims"), node.at("absent"), node.at("outputs")};
}

static void from_json(const json& node, MethodSignature& method) {
  method = {node.at("name"), node.at("inputs"), node.at("outputs"), node.at("state"),
            node.value("variants", json::array())};
}

static void from_json(const json& node, File& file) {
  file = {node.at("name"), node.at("size"), node.at("sha256"), node.at("role"),
          node.value("cpu", json()).is_null() ? "" : node.at("cpu")};
}

static void validate_files(const Manifest& manifest) {
  // A CPU level may have a file of code to itself, and all levels share the other files.
  using Kind = std::pair<std::string, std::string>;
  std::set<Kind> required = {{"code", ""}}, optional = {{"weights", ""}, {"state", ""}};
  for (const auto& [cpu, features] : manifest.target.variants) optional.emplace("code", cpu);
  bool are_roles_valid = true;
  for (const File& file : manifest.files) {
    for (const char* step : {"//", "/./", "/../"}) {
      if (concat("/", file.name, "/").find(step) == std::string::npos) continue;
      throw std::invalid_argument("its files must be in its folder, or below that");
    }
    const Kind kind{file.role, file.cpu};
    are_roles_valid &= kind == Kind("asset", "") || required.erase(kind) || optional.erase(kind);
  }
  if (!are_roles_valid || !required.empty()) {
    throw std::invalid_argument("a file's role is missing, repeated or unknown");
  }
}

static bool is_valid(const Axis& axis, const std::map<std::string, Dim>& dims) {
  if (!axis.dim.empty()) return axis.scale > 0 && axis.offset > INT32_MIN && dims.count(axis.dim);
  if (axis.operation.empty()) return axis.offset >= 0;
  const auto is_valid_operand = [&](const Axis& operand) {
    return (operand.dim.empty() && operand.operation.empty()) || is_valid(operand, dims);
  };
  return axis.operands.size() == 2 && is_valid_operand(axis.operands[0]) &&
         is_valid_operand(axis.operands[1]) &&
         (axis.operation != "//" || axis.operands[1].offset > 0);
}

// Throws unless the manifest has the properties that loading and the input checks rely on.
static void validate(const Manifest& manifest) {
  validate_files(manifest);
  for (const MethodSignature& method : manifest.signature.methods) {
    for (const TensorSpec& spec : method.inputs) {
      for (const Axis& axis : spec.shape) {
        if (is_valid(axis, manifest.signature.dims)) continue;
        throw std::invalid_argument(concat("'", spec.name, "' has a bad shape"));
      }
    }
  }
}

static std::string digest(const json& node) {
  return sha256_of(node.dump(-1, ' ', /*ensure_ascii=*/true));
}

// Checks the SHA-256. Compiled code trusts the manifest: a wider dim would overrun its buffers.
static void require_unchanged(json& root) {
  const std::string stated = root.at("sha256");
  root.erase("sha256");
  if (stated != digest(root)) {
    throw std::invalid_argument("it was edited or damaged, as its SHA-256 shows");
  }
}

std::string Manifest::details_for(const std::string& cpu) const {
  json details = json::parse(details_json);
  details.update(details.value("cpu_levels", json::object()).value(cpu, json::object()));
  return details.dump();
}

Shape TensorSpec::fixed_shape() const {
  Shape lengths;
  for (const Axis& axis : shape) lengths.push_back(axis.offset);
  return lengths;
}

Signature Signature::with_variants_as_methods() const {
  Signature compiled{dims, state, {}};
  for (const MethodSignature& method : methods) {
    if (method.variants.empty()) compiled.methods.push_back(method);
    for (const Variant& variant : method.variants) {
      compiled.methods.push_back({variant.name, method.inputs, variant.outputs, method.state});
      for (TensorSpec& spec : compiled.methods.back().inputs) {
        if (std::count(variant.absent.begin(), variant.absent.end(), spec.name)) {
          spec = {spec.name, spec.dtype, {Axis{"", 0, 0}}, Layout::kContiguous};
        }
      }
    }
  }
  return compiled;
}

const File* Manifest::file(std::string_view role, std::string_view cpu) const {
  for (const File& each : files) {
    if (each.role == role && each.cpu == cpu) return &each;
  }
  return cpu.empty() ? nullptr : file(role);
}

Manifest Manifest::read(const std::filesystem::path& path) {
  if (!std::ifstream(path)) {
    throw LoadError(concat("Cannot read ", path.string(), ": ", std::strerror(errno),
                           ". Keep the manifest beside its artifact."));
  }
  try {
    json root = parse_json(read_file(path, kMaxManifestBytes));
    const json version = root.at("format_version");
    if (version != 1 && version != kManifestFormatVersion) {
      throw LoadError(concat(path.string(), " has format version ", version.dump(),
                             ", but this runtime reads versions 1 to ", kManifestFormatVersion,
                             ". Upgrade the runtime."));
    }
    require_unchanged(root);
    if (version == 1) migrate_from_version_1(root);
    const json& target = root.at("target");
    const json& signature = root.at("signature");
    const Manifest manifest{
        root.at("backend"),
        root.at("versions"),
        {target.at("device"), target.at("architecture"), target.at("cpu"),
         target.at("cpu_features"), target.value("cuda_archs", std::vector<int>{}),
         target.value("later_gpus", false), target.value("variants", json::object())},
        root.at("precision"),
        root.at("quantize").is_null() ? "" : root.at("quantize"),
        digest(root.at("weights")),
        root.at("files"),
        {signature.at("dims"), signature.at("state"), signature.at("methods")},
        root.at("details").dump(),
    };
    validate(manifest);
    return manifest;
  } catch (const LoadError&) {
    throw;
  } catch (const std::exception& error) {
    throw LoadError(concat(path.string(), " is not a valid manifest (", error.what(),
                           "). Copy it from the build again."));
  }
}

}  // namespace torch_artifacts
