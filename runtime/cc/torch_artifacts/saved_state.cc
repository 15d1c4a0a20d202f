#include "torch_artifacts/saved_state.h"

#include "torch_artifacts/errors.h"
#include "torch_artifacts/safetensors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

constexpr char kFormatVersion[] = "1";

std::string describe(DLDataType dtype, const Shape& shape) {
  return concat(dtype_name(dtype), " [", join(shape), "]");
}

void require_same_tensors(const Signature& signature, const State& state) {
  struct Sides {
    std::string given = "absent", wanted = "absent";
  };
  std::map<std::string, Sides> all;
  for (const auto& [name, each] : state) all[name].given = describe(each.dtype(), each.shape());
  for (const TensorSpec& spec : signature.state) {
    all[spec.name].wanted = describe(spec.dtype, spec.fixed_shape());
  }
  for (const auto& [name, sides] : all) {
    if (sides.given == sides.wanted) continue;
    throw InputError(concat("load_state: it was saved by another model: '", name, "' is ",
                            sides.given, " there, but ", sides.wanted, " here"));
  }
}

}  // namespace

std::string serialize_state(const Manifest& manifest, const State& state) {
  return Safetensors{{{"format_version", kFormatVersion}, {"weights", manifest.weights_digest}},
                     state}
      .serialize();
}

State parse_state(const Manifest& manifest, std::string_view saved) {
  Safetensors file;
  std::string version, weights;
  try {
    file = Safetensors::parse(saved);
    version = file.metadata.at("format_version");
    weights = file.metadata.at("weights");
  } catch (const std::bad_alloc&) {
    throw;
  } catch (const std::exception&) {
    throw InputError(
        "load_state: these are not the bytes that save_state returned, or they were cut short");
  }
  if (version != kFormatVersion) {
    throw InputError(
        concat("load_state: it has format version ", version, ". Upgrade the runtime."));
  }
  require_same_tensors(manifest.signature, file.tensors);
  if (weights != manifest.weights_digest) {
    throw InputError(
        "load_state: it was saved by a model with other weights. Reset this instance, and repeat "
        "the calls that led to that state.");
  }
  return file.tensors;
}

}  // namespace torch_artifacts
