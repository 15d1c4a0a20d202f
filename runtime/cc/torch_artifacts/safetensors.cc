#include "torch_artifacts/safetensors.h"

#include <cstring>
#include <stdexcept>

#include "torch_artifacts/json.h"

namespace torch_artifacts {
namespace {

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the safetensors data is truncated or damaged");
}

}  // namespace

Safetensors Safetensors::parse(std::string_view bytes) {
  uint64_t header_size = 0;
  require(bytes.size() >= sizeof header_size);
  std::memcpy(&header_size, bytes.data(), sizeof header_size);
  bytes.remove_prefix(sizeof header_size);
  require(header_size <= bytes.size());
  const auto header = parse_json(bytes.substr(0, header_size));
  bytes.remove_prefix(header_size);

  require(header.is_object());
  Safetensors result;
  uint64_t unclaimed = bytes.size();  // Overlapping tensors could otherwise exhaust memory.
  for (const auto& [name, entry] : header.items()) {
    if (name == "__metadata__") {
      entry.get_to(result.metadata);
      continue;
    }
    const auto [begin, end] = entry.at("data_offsets").get<std::pair<uint64_t, uint64_t>>();
    require(begin <= end && end <= bytes.size() && end - begin <= unclaimed);
    unclaimed -= end - begin;
    const DLDataType dtype = parse_dtype(entry.at("dtype").get<std::string>());
    const Tensor view = Tensor::view(bytes.data() + begin, dtype, entry.at("shape"));
    require((end - begin) / (dtype.bits / 8) == static_cast<uint64_t>(view.numel()));
    result.tensors.emplace(name, view.clone());
  }
  return result;
}

}  // namespace torch_artifacts
