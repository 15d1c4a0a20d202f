// Manages what TVM keeps outside any one artifact: loaded libraries and thread pools.
#pragma once

#include <dlfcn.h>
#include <pthread.h>
#include <sched.h>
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
#include <optional>
#include <string>
#include <system_error>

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
  return loaded.emplace(code, loader(path, "so").cast<tvm::ffi::Module>()).first->second;
}

// Loads TVM's CUDA runtime. Linking it would stop a program from starting without NVIDIA's driver.
inline void load_tvm_cuda() {
  if (!dlopen("libtvm_runtime_cuda.so", RTLD_NOW | RTLD_GLOBAL)) {
    throw LoadError(concat("Cannot load TVM's CUDA runtime (", dlerror(),
                           "). Depend on @rules_torch_export//runtime/cc:tvm_cuda."));
  }
}

// Returns the count in TVM's environment variables, or 0 for every CPU that this thread may use.
inline int default_tvm_threads() {
  for (const char* name : {"TVM_NUM_THREADS", "OMP_NUM_THREADS"}) {
    if (const char* value = std::getenv(name)) return std::max(std::atoi(value), 1);
  }
  return 0;
}

inline thread_local std::optional<int> tvm_pool_size;
inline thread_local bool tvm_pool_is_lost = false;

// A forked child has the pool, but not its threads. This is registered at start-up, since doing so
// in a call could deadlock with a fork that waits for that call.
inline const int kTvmWatchesForks =
    pthread_atfork(nullptr, nullptr, [] { tvm_pool_is_lost = tvm_pool_size.has_value(); });

// Sizes this thread's pool. By default it takes half of the CPUs, and pins the thread to those.
inline void use_tvm_threads(int count) {
  constexpr int kThreadsShareCpus = -3;
  if (tvm_pool_is_lost) count = 1;
  if (count == tvm_pool_size) return;
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) {
    throw std::system_error(errno, std::generic_category(), "sched_getaffinity");
  }
  tvm::ffi::Array<tvm::ffi::String> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(std::to_string(cpu));
  }
  tvm::ffi::Function::GetGlobalRequired("runtime.config_threadpool")(kThreadsShareCpus, count,
                                                                     cpus);
  tvm_pool_size = count;
}

}  // namespace torch_artifacts
