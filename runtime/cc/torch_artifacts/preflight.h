// The checks that run before any of an artifact's code does. Each throws LoadError.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "torch_artifacts/manifest.h"

namespace torch_artifacts {

void check_files(const Manifest& manifest, const std::filesystem::path& folder, bool digests);

// Returns the device to run on. An empty `device` accepts the artifact's own.
DLDevice check_hardware(const Target& target, const std::string& device);

// Returns the target's CPU levels that this machine can run, from the most demanding.
std::vector<std::string> runnable_cpus(const Target& target);

// Returns the CPU level to run: `asked`, or if that is empty the most demanding that this CPU can.
std::string choose_cpu(const Target& target, const std::string& asked);

// Checks that the running library has the major and minor version that built the artifact. Only
// patch releases keep the ABI. `allow_newer` is for formats that later releases still read.
void check_version(const Manifest& manifest, const std::string& library, const std::string& running,
                   bool allow_newer = false);

}  // namespace torch_artifacts
