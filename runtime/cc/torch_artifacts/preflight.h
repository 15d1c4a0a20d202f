// The checks that come before any of an artifact's code runs. Each throws LoadError.
#ifndef TORCH_ARTIFACTS_PREFLIGHT_H_
#define TORCH_ARTIFACTS_PREFLIGHT_H_

#include <filesystem>
#include <string>

#include "torch_artifacts/manifest.h"

namespace torch_artifacts {

void check_files(const Manifest& manifest, const std::filesystem::path& folder, bool digests);

// Returns the device to run on. An empty `device` accepts the artifact's own.
DLDevice check_hardware(const Target& target, const std::string& device);

// Patch releases keep their binary interface; others may not, unless the format promises so.
void check_version(const Manifest& manifest, const std::string& library, const std::string& running,
                   bool later_will_do = false);

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_PREFLIGHT_H_
