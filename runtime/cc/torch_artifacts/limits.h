// Size limits for the files that we read. Keep runtime/python/torch_artifacts/limits.py in sync.
#pragma once

#include <cstdint>

namespace torch_artifacts {

inline constexpr uint64_t kMaxManifestBytes = uint64_t{16} << 20;
inline constexpr uint64_t kMaxCaseFileBytes = uint64_t{4} << 30;
inline constexpr int kMaxJsonDepth = 100;

}  // namespace torch_artifacts
