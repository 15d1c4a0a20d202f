// Loads an ExecuTorch program, and lends it to one call at a time.
#pragma once

#include <executorch/extension/module/module.h>

#include <condition_variable>
#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "torch_artifacts/backend.h"
#include "torch_artifacts/backends/executorch_process.h"
#include "torch_artifacts/cpus.h"
#include "torch_artifacts/files.h"
#include "torch_artifacts/pages.h"

namespace torch_artifacts {

// A loaded program. It has its own working memory, and so runs one call at a time.
class ExecutorchModule {
  using Module = executorch::extension::Module;

 public:
  ExecutorchModule(const ExecutorchScope& scope, const std::deque<OpenFile>& files, bool mapped,
                   const std::vector<std::string>& methods)
      : module_(files.front().path(), files.size() > 1 ? files.back().path() : "",
                mapped ? Module::LoadMode::Mmap : Module::LoadMode::File) {
    // By default, all programs share XNNPACK's workspace, and wait for each other to use it.
    constexpr int kWorkspaceForEachProgram = 1;
    executorch::runtime::BackendOptions<1> xnnpack;
    xnnpack.set_option("workspace_sharing_mode", kWorkspaceForEachProgram);
    executorch::runtime::LoadBackendOptionsMap options;
    options.set_options("XnnpackBackend", xnnpack.view());
    for (const std::string& method : methods) {
      const auto meta = module_.method_meta(method);
      scope.check(meta.error(), method);
      scope.check(module_.load_method(method, planned_memory(*meta), nullptr, &options), method);
    }
  }

  Module* operator->() { return &module_; }

 private:
  // Reserves memory for the largest sizes. The system provides only the pages in use.
  executorch::runtime::HierarchicalAllocator* planned_memory(
      const executorch::runtime::MethodMeta& meta) {
    constexpr size_t kPadding = 64;  // XNNPACK's kernels read a little past the end of a tensor.
    std::vector<Buffer>& buffers = buffers_.emplace_back();
    for (size_t index = 0; index < meta.num_memory_planned_buffers(); ++index) {
      const size_t size = meta.memory_planned_buffer_size(index).get();
      char* start = pages_.emplace_back(map_pages(size + kPadding)).get();
      buffers.emplace_back(reinterpret_cast<uint8_t*>(start), size);
    }
    return &allocators_.emplace_back(executorch::runtime::Span(buffers.data(), buffers.size()));
  }

  using Buffer = executorch::runtime::Span<uint8_t>;
  std::vector<std::shared_ptr<char>> pages_;
  std::deque<std::vector<Buffer>> buffers_;
  std::deque<executorch::runtime::HierarchicalAllocator> allocators_;
  Module module_;
};

// Lends each call a module. With one thread for each call, it loads more as callers overlap.
class ExecutorchModules {
 public:
  using Loan = std::unique_ptr<ExecutorchModule, std::function<void(ExecutorchModule*)>>;

  ExecutorchModules(const LoadRequest& request, std::vector<std::string> methods, int threads)
      : methods_(std::move(methods)),
        mapped_(request.mmap),
        spare_(threads == 1 ? available_cpus() - 1 : 0) {
    for (const char* role : {"code", "weights"}) {
      const File* file = request.manifest.file(role, request.cpu);
      if (!file) continue;
      files_.emplace_back(request.path(role));
      digests_.push_back(file->sha256);
    }
    first_change_times_ = change_times();
    idle_.push_back(load(ExecutorchScope(threads)));
  }

  Loan borrow(const ExecutorchScope& scope) {
    return Loan(take(scope).release(), [this](ExecutorchModule* module) {
      const std::lock_guard lock(mutex_);
      idle_.emplace_back(module);
      returned_.notify_one();
    });
  }

 private:
  std::unique_ptr<ExecutorchModule> load(const ExecutorchScope& scope) const {
    return std::make_unique<ExecutorchModule>(scope, files_, mapped_, methods_);
  }

  std::vector<int64_t> change_times() const {
    std::vector<int64_t> times;
    for (const OpenFile& file : files_) times.push_back(file.change_time());
    return times;
  }

  // Returns a new module, or null if a file has been overwritten.
  std::unique_ptr<ExecutorchModule> load_another(const ExecutorchScope& scope) const {
    const std::vector<int64_t> times = change_times();
    for (size_t index = 0; times != first_change_times_ && index < files_.size(); ++index) {
      if (sha256_of_file(files_[index].path()) != digests_[index]) return nullptr;
    }
    try {
      std::unique_ptr<ExecutorchModule> module = load(scope);
      if (change_times() == times) return module;
    } catch (const std::exception&) {  // One module is enough to go on.
    }
    return nullptr;
  }

  std::unique_ptr<ExecutorchModule> take(const ExecutorchScope& scope) {
    std::unique_lock lock(mutex_);
    if (idle_.empty() && spare_ > 0) {
      --spare_;
      lock.unlock();
      if (auto module = load_another(scope)) return module;
      lock.lock();
    }
    returned_.wait(lock, [&] { return !idle_.empty(); });
    std::unique_ptr<ExecutorchModule> module = std::move(idle_.back());
    idle_.pop_back();
    return module;
  }

  const std::vector<std::string> methods_;
  const bool mapped_;
  std::deque<OpenFile> files_;  // The program, and then any separate weights.
  std::vector<std::string> digests_;
  std::vector<int64_t> first_change_times_;
  std::mutex mutex_;
  std::condition_variable returned_;
  std::vector<std::unique_ptr<ExecutorchModule>> idle_;
  int spare_;  // How many more modules may be loaded.
};

}  // namespace torch_artifacts
