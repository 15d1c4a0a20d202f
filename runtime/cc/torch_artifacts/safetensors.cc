#include "torch_artifacts/safetensors.h"

#include <cstring>
#include <fstream>
#include <stdexcept>

#include "torch_artifacts/files.h"
#include "torch_artifacts/json.h"
#include "torch_artifacts/pages.h"

namespace torch_artifacts {
namespace {

constexpr size_t kAlignment = 64;  // The data starts on a cache line.

void require(bool condition) {
  if (!condition) throw std::invalid_argument("the safetensors data is truncated or damaged");
}

// Returns views into the bytes, which `owner` keeps alive.
Safetensors views_of(std::string_view bytes, const std::shared_ptr<void>& owner) {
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
    result.tensors.emplace(name, Tensor(view.dl_tensor(), owner));
  }
  return result;
}

}  // namespace

Safetensors Safetensors::parse(std::string_view bytes) {
  Safetensors result = views_of(bytes, nullptr);
  for (auto& [name, tensor] : result.tensors) tensor = tensor.clone();
  return result;
}

Safetensors Safetensors::read(const std::filesystem::path& path, bool mapped) {
  const OpenFile file(path);
  const size_t size = file.size();
  if (mapped) {
    const std::shared_ptr<char> pages = map_pages(size, file.descriptor());
    return views_of({pages.get(), size}, pages);
  }
  std::ifstream stream(file.path(), std::ios::binary);
  uint64_t header_size = 0;
  stream.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
  const std::shared_ptr<char> pages = map_pages(size + kAlignment);
  madvise(pages.get(), size, MADV_HUGEPAGE);  // It takes far fewer faults to fill.
  char* start = pages.get() + -(sizeof header_size + header_size) % kAlignment;
  require(!stream.seekg(0).read(start, size).fail());
  return views_of({start, size}, pages);
}

std::string Safetensors::serialize() const {
  nlohmann::json header = {{"__metadata__", metadata}};
  uint64_t offset = 0;
  for (const auto& [name, tensor] : tensors) {
    const uint64_t start = std::exchange(offset, offset + tensor.size_in_bytes());
    header[name] = {{"dtype", safetensors_name(tensor.dtype())},
                    {"shape", tensor.shape()},
                    {"data_offsets", {start, offset}}};
  }
  std::string text = header.dump();
  text.append(-(sizeof(uint64_t) + text.size()) % kAlignment, ' ');
  const uint64_t header_size = text.size();
  std::string bytes(reinterpret_cast<const char*>(&header_size), sizeof header_size);
  bytes.reserve(bytes.size() + text.size() + offset);
  bytes += text;
  for (const auto& [name, tensor] : tensors) {
    const Tensor ordered = tensor.in_layout(Layout::kContiguous);
    bytes.append(static_cast<const char*>(ordered.raw_data()), ordered.size_in_bytes());
  }
  return bytes;
}

}  // namespace torch_artifacts
