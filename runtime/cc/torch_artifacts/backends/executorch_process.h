// Guards ExecuTorch's process-wide resources: its thread pool and its log.
#pragma once

#include <executorch/extension/threadpool/threadpool_guard.h>
#include <executorch/runtime/core/error.h>
#include <executorch/runtime/platform/platform.h>
#include <executorch/runtime/platform/runtime.h>

#include <mutex>
#include <optional>
#include <stdexcept>
#include <string>

#include "torch_artifacts/errors.h"
#include "torch_artifacts/text.h"

// From libexecutorch_threadpool, whose wheel has no headers for them.
struct pthreadpool;
extern "C" size_t pthreadpool_get_threads_count(pthreadpool* pool);
extern "C" size_t pthreadpool_set_threads_count(pthreadpool* pool, size_t threads);
namespace executorch::extension::threadpool {
pthreadpool* get_pthreadpool();
}

// If the program links libtorch too, ExecuTorch's matmuls run on its MKL, which has its own
// threads.
extern "C" int MKL_Set_Num_Threads_Local(int threads) __attribute__((weak));

namespace torch_artifacts {

// Makes ExecuTorch use that many threads, for what this thread loads or calls. Meanwhile this
// thread's log goes into exceptions, and not to stderr.
class ExecutorchScope {
 public:
  // One thread bypasses the pool. Otherwise this holds the pool and resizes it, since ExecuTorch's
  // own setter would free the one that every loaded program still points to.
  explicit ExecutorchScope(int threads) {
    [[maybe_unused]] static const bool captures_log = start_capturing_log();
    log_ = &errors_;
    if (MKL_Set_Num_Threads_Local) mkl_before_ = MKL_Set_Num_Threads_Local(threads);
    if (threads == 1) {
      no_pool_.emplace();
      return;
    }
    lock_ = std::unique_lock(pool_mutex_);
    pool_ = executorch::extension::threadpool::get_pthreadpool();
    if (!pool_) return;
    threads_before_ = pthreadpool_get_threads_count(pool_);
    pthreadpool_set_threads_count(pool_, threads);
  }

  ~ExecutorchScope() {
    if (pool_) pthreadpool_set_threads_count(pool_, threads_before_);
    if (MKL_Set_Num_Threads_Local) MKL_Set_Num_Threads_Local(mkl_before_);
    log_ = nullptr;
  }

  void check(executorch::runtime::Error error, const std::string& method) const {
    if (error == executorch::runtime::Error::Ok) return;
    throw std::runtime_error(
        concat(method, ": ExecuTorch error ", static_cast<int>(error), errors_));
  }

  // Checks a call's status. Shapes and dtypes were checked, so only values can be invalid.
  void check_call(executorch::runtime::Error error, const std::string& method) const {
    if (error == executorch::runtime::Error::InvalidArgument) {
      throw InputError(concat(method,
                              ": an index is out of range, an integer is divided by zero, or a "
                              "check of the model fails"));
    }
    check(error, method);
  }

 private:
  static bool start_capturing_log() {
    executorch::runtime::runtime_init();
    executorch::runtime::PalImpl platform = *executorch::runtime::get_pal_impl();
    print_ = platform.emit_log_message;
    platform.emit_log_message = capture_log;
    return executorch::runtime::register_pal(platform);
  }

  static void capture_log(et_timestamp_t time, et_pal_log_level_t level, const char* file,
                          const char* function, size_t line, const char* message, size_t length) {
    if (!log_ || level == kFatal) {
      print_(time, level, file, function, line, message, length);
    } else if (level == kError) {
      log_->append("\n").append(message, length);
    }
  }

  static inline std::mutex pool_mutex_;
  static inline pal_emit_log_message_method print_ = nullptr;
  static inline thread_local std::string* log_ = nullptr;

  std::optional<executorch::extension::threadpool::NoThreadPoolGuard> no_pool_;
  std::unique_lock<std::mutex> lock_;
  mutable std::string errors_;
  pthreadpool* pool_ = nullptr;
  size_t threads_before_ = 0;
  int mkl_before_ = 0;
};

}  // namespace torch_artifacts
