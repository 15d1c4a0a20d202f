// How large our files may be. Keep runtime/python/torch_artifacts/limits.py in step.
#ifndef TORCH_ARTIFACTS_LIMITS_H_
#define TORCH_ARTIFACTS_LIMITS_H_

#include <cstdint>

namespace torch_artifacts {

inline constexpr uint64_t kMostManifestBytes = uint64_t{16} << 20;
inline constexpr uint64_t kMostCaseFileBytes = uint64_t{4} << 30;
inline constexpr int kMostJsonDepth = 100;

}  // namespace torch_artifacts

#endif  // TORCH_ARTIFACTS_LIMITS_H_
