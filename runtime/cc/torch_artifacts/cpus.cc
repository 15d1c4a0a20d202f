#include "torch_artifacts/cpus.h"

#include <pthread.h>
#include <sched.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cstdlib>
#include <fstream>
#include <string>
#include <thread>

// From OpenMP, if the program links it.
extern "C" int omp_get_num_places() __attribute__((weak));
extern "C" int omp_get_num_procs() __attribute__((weak));

namespace torch_artifacts {
namespace {

namespace fs = std::filesystem;

std::atomic<int> known_count;
[[maybe_unused]] const int kWatchesForks = pthread_atfork(nullptr, nullptr, forget_available_cpus);

// Returns one cgroup's quota, or 0 if its files are absent or say "max" or -1.
int quota_of(const fs::path& group, bool is_v2) {
  int64_t quota = 0, period = 0;
  if (is_v2) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota + period - 1) / period : 0;
}

}  // namespace

int default_threads() {
  const char* variable = std::getenv("OMP_NUM_THREADS");
  const int asked = variable ? std::atoi(variable) : 0;
  return asked > 0 ? std::min(asked, available_cpus()) : available_cpus();
}

int available_cpus() {
  if (const int known = known_count) return known;
  cpu_set_t allowed;
  const bool has_affinity = sched_getaffinity(getpid(), sizeof allowed, &allowed) == 0;
  int count = has_affinity ? CPU_COUNT(&allowed) : std::thread::hardware_concurrency();
  // With OMP_PROC_BIND, OpenMP has pinned the main thread, and only it knows the old count.
  if (omp_get_num_places && omp_get_num_places()) count = omp_get_num_procs();
  for (const int quota : cpu_quotas("/")) count = std::min(count, quota);
  return known_count = std::max(count, 1);
}

void forget_available_cpus() { known_count = 0; }

std::vector<int> cpu_quotas(const fs::path& root) {
  std::vector<int> quotas;
  std::ifstream lines(root / "proc/self/cgroup");
  for (std::string number, controllers, path; std::getline(lines, number, ':') &&
                                              std::getline(lines, controllers, ':') &&
                                              std::getline(lines, path);) {
    const bool is_v2 = controllers.empty();
    if (!is_v2 && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    const fs::path mount = root / (is_v2 ? "sys/fs/cgroup" : "sys/fs/cgroup/cpu");
    // A container may see its own cgroup at the mount point, and not under its path.
    for (fs::path group = fs::path(path).relative_path();; group = group.parent_path()) {
      if (const int quota = quota_of(mount / group, is_v2)) quotas.push_back(quota);
      if (group.empty()) break;
    }
  }
  return quotas;
}

}  // namespace torch_artifacts
