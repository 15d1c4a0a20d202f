// Tests how many threads calls use, as threads_test.py does from Python.

#include <gtest/gtest.h>
#include <sched.h>
#include <time.h>

#include <chrono>
#include <filesystem>
#include <thread>

#include "torch_artifacts/artifact.h"
#include "torch_artifacts/cpus.h"

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;

class Threads : public ::testing::TestWithParam<std::string> {
 protected:
  Artifact with_threads(int threads) const {
    return load("tests/unit/hazards/" + GetParam() + ".manifest.json", {"", threads});
  }

  static void spread(const Artifact& artifact) {
    static const std::vector<float> x(512, 0.5);
    artifact.method("spread")({Tensor::view(x.data(), {512})});
  }

  static int64_t thread_count() {
    return std::distance(fs::directory_iterator("/proc/self/task"), {});
  }

  static int64_t cpu_nanoseconds(clockid_t clock) {
    timespec time;
    clock_gettime(clock, &time);
    return time.tv_sec * 1'000'000'000 + time.tv_nsec;
  }

  // Returns whether the process has gone idle within a minute, with at most that many threads.
  static bool becomes_idle(int64_t threads) {
    for (int attempt = 0; attempt < 1200; ++attempt) {
      const int64_t before = cpu_nanoseconds(CLOCK_PROCESS_CPUTIME_ID);
      std::this_thread::sleep_for(std::chrono::milliseconds(50));
      const int64_t used = cpu_nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - before;
      if (used < 500'000 && thread_count() <= threads) return true;
    }
    return false;
  }
};

TEST_P(Threads, ShortLivedCallersLeaveNoThreadsAndAllThenSleep) {
  for (const int threads : {1, 2}) {
    const Artifact artifact = with_threads(threads);
    spread(artifact);
    const int64_t before = thread_count();
    for (int caller = 0; caller < 100; ++caller) std::thread(spread, artifact).join();
    EXPECT_TRUE(becomes_idle(before));
  }
}

TEST_P(Threads, TheDefaultCountFollowsTheAffinity) {
  cpu_set_t all, one;
  sched_getaffinity(0, sizeof all, &all);
  CPU_ZERO(&one);
  CPU_SET(sched_getcpu(), &one);
  sched_setaffinity(0, sizeof one, &one);
  const Artifact artifact = with_threads(0);
  ASSERT_TRUE(becomes_idle(thread_count()));
  const auto on_other_threads = [] {
    return cpu_nanoseconds(CLOCK_PROCESS_CPUTIME_ID) - cpu_nanoseconds(CLOCK_THREAD_CPUTIME_ID);
  };
  const int64_t before = on_other_threads();
  for (int call = 0; call < 30; ++call) spread(artifact);
  EXPECT_LT(on_other_threads() - before, 1'000'000);
  sched_setaffinity(0, sizeof all, &all);
  forget_available_cpus();
}

INSTANTIATE_TEST_SUITE_P(Backends, Threads, ::testing::Values("aoti", "executorch", "tvm"),
                         [](const auto& info) { return info.param; });

}  // namespace
}  // namespace torch_artifacts
