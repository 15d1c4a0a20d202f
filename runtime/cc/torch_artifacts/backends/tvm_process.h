// Manages what TVM keeps outside any one artifact: its libraries, and their thread pool.
#pragma once

#include <dlfcn.h>
#include <sys/mman.h>
#include <tvm/ffi/container/array.h>
#include <tvm/ffi/extra/module.h>
#include <tvm/ffi/function.h>

#include <algorithm>
#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <system_error>

#include "torch_artifacts/backends/tvm_pool.h"
#include "torch_artifacts/cpus.h"
#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

namespace torch_artifacts {

// Loads from a memory file that is never closed, since dlopen caches code by its path.
inline tvm::ffi::Module load_tvm_library(const std::string& code) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::string, tvm::ffi::Module>;
  const std::lock_guard lock(mutex);
  if (const auto found = loaded.find(code); found != loaded.end()) return found->second;

  const int descriptor = memfd_create("tvm_module", MFD_CLOEXEC);
  if (descriptor < 0) throw std::system_error(errno, std::generic_category(), "memfd_create");
  const std::string path = concat("/proc/self/fd/", descriptor);
  if (!(std::ofstream(path, std::ios::binary) << code << std::flush)) {
    throw std::system_error(errno, std::generic_category(), path);
  }
  const auto loader = tvm::ffi::Function::GetGlobalRequired("ffi.Module.load_from_file.so");
  const auto module = loader(path, "so").cast<tvm::ffi::Module>();
  // A library without parallel loops lacks this pointer.
  void* symbols = dlopen(path.c_str(), RTLD_LAZY | RTLD_NOLOAD);
  if (void* launch = symbols ? dlsym(symbols, "__TVMBackendParallelLaunch") : nullptr) {
    *static_cast<decltype(&torch_artifacts_parallel_launch)*>(launch) =
        torch_artifacts_parallel_launch;
  }
  return loaded.emplace(code, module).first->second;
}

// Loads TVM's CUDA runtime. Linking it would stop a program from starting without NVIDIA's driver.
inline void load_tvm_cuda() {
  if (!dlopen("libtvm_runtime_cuda.so", RTLD_NOW | RTLD_GLOBAL)) {
    throw LoadError(concat("Cannot load TVM's CUDA runtime (", dlerror(),
                           "). Depend on @rules_torch_export//runtime/cc:tvm_cuda."));
  }
}

// Returns the count in TVM's environment variable, or else the default of all back ends.
inline int default_tvm_threads() {
  const char* variable = std::getenv("TVM_NUM_THREADS");
  return variable ? std::clamp(std::atoi(variable), 1, available_cpus()) : default_threads();
}

}  // namespace torch_artifacts
