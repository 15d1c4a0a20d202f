#include "torch_artifacts/manifest.h"

#include <algorithm>
#include <cerrno>
#include <cstring>
#include <fstream>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/json.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

using nlohmann::json;

// The JSON library finds these by their names, in the namespace of their types.
static void from_json(const json& node, Dim& dim) {
  dim = {node.at("min"), node.at("typical"), node.at("max")};
}

static void from_json(const json& node, Axis& axis) {
  if (node.is_object()) {
    axis = {node.at("dim"), node.at("scale"), node.at("offset")};
  } else if (!node.is_null()) {
    axis.offset = node;
  }
}

static void from_json(const json& node, TensorSpec& spec) {
  const std::string layout = node.at("layout");
  if (layout != "contiguous" && layout != "channels_last") {
    throw std::invalid_argument(concat("unknown layout '", layout, "'"));
  }
  spec = {node.at("name"), parse_dtype(node.at("dtype").get<std::string>()), node.at("shape"),
          layout == "contiguous" ? Layout::kContiguous : Layout::kChannelsLast};
}

static void from_json(const json& node, MethodSignature& method) {
  method = {node.at("name"), node.at("inputs"), node.at("outputs"), node.at("state")};
}

static void from_json(const json& node, File& file) {
  file = {node.at("name"), node.at("size"), node.at("sha256")};
}

// Throws unless the manifest has the properties that loading and the input checks rely on.
static void validate(const Manifest& manifest) {
  const auto elsewhere = [](const File& file) { return file.name.find('/') != std::string::npos; };
  if (manifest.files.empty() ||
      std::any_of(manifest.files.begin(), manifest.files.end(), elsewhere)) {
    throw std::invalid_argument("its files must be in the same folder");
  }
  for (const MethodSignature& method : manifest.signature.methods) {
    for (const TensorSpec& spec : method.inputs) {
      for (const Axis& axis : spec.shape) {
        const bool is_valid = axis.dim.empty() ? axis.offset >= 0
                                               : axis.scale > 0 && axis.offset > INT32_MIN &&
                                                     manifest.signature.dims.count(axis.dim);
        if (!is_valid) throw std::invalid_argument(concat("'", spec.name, "' has a bad shape"));
      }
    }
  }
}

// Checks the SHA-256. Compiled code trusts the manifest: a wider dim would overrun its buffers.
static void require_unchanged(json& root) {
  const std::string stated = root.at("sha256");
  root.erase("sha256");
  if (stated != sha256_of(root.dump(-1, ' ', /*ensure_ascii=*/true))) {
    throw std::invalid_argument("it was edited or damaged, as its SHA-256 shows");
  }
}

Manifest Manifest::read(const std::filesystem::path& path) {
  if (!std::ifstream(path)) {
    throw LoadError(concat("Cannot read ", path.string(), ": ", std::strerror(errno),
                           ". Keep the manifest beside its artifact."));
  }
  try {
    json root = parse_json(read_file(path, kMaxManifestBytes));
    if (root.at("format_version") != kManifestFormatVersion) {
      throw LoadError(concat(path.string(), " has format version ",
                             root.at("format_version").dump(), ", but this runtime reads version ",
                             kManifestFormatVersion, ". Upgrade the runtime."));
    }
    require_unchanged(root);
    const json& target = root.at("target");
    const json& signature = root.at("signature");
    const Manifest manifest{
        root.at("backend"),
        root.at("versions"),
        {target.at("device"), target.at("architecture"), target.at("cpu"),
         target.at("cpu_features"), target.value("cuda_archs", std::vector<int>{}),
         target.value("later_gpus", false)},
        root.at("precision"),
        root.at("quantize").is_null() ? "" : root.at("quantize"),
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
