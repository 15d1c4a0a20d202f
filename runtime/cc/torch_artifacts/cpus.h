// Counts the CPUs that this process may use. The Python runtime's cpus.py does the same.
#pragma once

#include <filesystem>
#include <vector>

namespace torch_artifacts {

// Returns how many threads a call uses if `threads` was not given.
int default_threads();

// Returns the size of the process's CPU affinity, or its cgroup's quota if that is lower.
int available_cpus();

// Clears the count. Each load and each fork does so, since a worker may pin itself to some CPUs.
void forget_available_cpus();

// Returns the CPU quota, rounded up, of the process's cgroup and of each one above it.
std::vector<int> cpu_quotas(const std::filesystem::path& root);

}  // namespace torch_artifacts
