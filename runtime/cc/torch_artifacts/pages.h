// Memory that comes straight from the system, which provides each page only once it is written.
#pragma once

#include <sys/mman.h>

#include <cerrno>
#include <memory>
#include <system_error>

namespace torch_artifacts {

// Returns zeros, or else a read-only mapping of the file. Forked children share either.
inline std::shared_ptr<char> map_pages(size_t size, int file = -1) {
  const bool is_file = file >= 0;
  void* start = mmap(nullptr, size, is_file ? PROT_READ : PROT_READ | PROT_WRITE,
                     is_file ? MAP_SHARED : MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, file, 0);
  if (start == MAP_FAILED) throw std::system_error(errno, std::generic_category(), "mmap");
  return {static_cast<char*>(start), [size](char* pages) { munmap(pages, size); }};
}

}  // namespace torch_artifacts
