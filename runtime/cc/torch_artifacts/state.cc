#include "torch_artifacts/state.h"

#include <cstdlib>
#include <cstring>
#include <new>

namespace torch_artifacts {

Tensor copy_state_tensor(const TensorSpec& spec, const Tensor& tensor) {
  constexpr size_t kAlignment = 64;
  const Tensor source = tensor.to(kCpu).in_layout(spec.layout);
  const size_t size = source.size_in_bytes();
  const std::shared_ptr<void> memory(std::calloc(size + 2 * kAlignment, 1), std::free);
  if (!memory) throw std::bad_alloc();
  DLTensor copy = source.dl_tensor();
  copy.data =
      static_cast<char*>(memory.get()) + -reinterpret_cast<uintptr_t>(memory.get()) % kAlignment;
  // The system provides a page only once it is written, so an empty KV cache takes no memory.
  const char* bytes = static_cast<const char*>(source.raw_data());
  if (size && (bytes[0] || std::memcmp(bytes, bytes + 1, size - 1))) {
    std::memcpy(copy.data, bytes, size);
  }
  return Tensor(copy, memory);
}

}  // namespace torch_artifacts
