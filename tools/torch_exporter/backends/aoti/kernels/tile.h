// The register tile of a matmul: a few rows times a few vectors of packed columns.
#pragma once

#include "layer.h"

namespace {

constexpr int kMostVectors = 4;
constexpr int kTileVectors = kLanes == 16 ? 4 : 2;  // A tile of all rows has registers for these.

struct Tile {
  const float* const* rows;  // Row `n` starts its segment `s` at `rows[s * step + n] + offset`.
  int64_t step, offset, segments, length;
  const float* weights;  // The first panel, which is (segment, position, kPanel).
  int64_t panel_size;
  const char* ahead;  // What to prefetch. It moves on by `ahead_step` bytes with each term.
  int64_t ahead_step;
  float* sums;
  int64_t sums_stride;
  bool accumulate;
};

template <int kRows, int kVectors>
void multiply(const Tile& tile, int64_t present) {
  Vector sums[kRows][kVectors] = {};
  if (tile.accumulate) {
#pragma GCC unroll 24
    for (int n = 0; n < kRows * kVectors; ++n) {
      sums[n / kVectors][n % kVectors] = load(
          tile.sums + least(n / kVectors, present - 1) * tile.sums_stride + n % kVectors * kLanes);
    }
  }
  const float* weights = tile.weights;
  const char* ahead = tile.ahead;
  const int64_t length = tile.length, panel_size = tile.panel_size, ahead_step = tile.ahead_step;
  for (int64_t segment = 0; segment < tile.segments; ++segment) {
    const float* rows[kRows];  // Rows past the end repeat the last one.
#pragma GCC unroll 6
    for (int row = 0; row < kRows; ++row) {
      rows[row] = tile.rows[segment * tile.step + least(row, present - 1)] + tile.offset;
    }
#pragma GCC unroll 2
    for (int64_t at = 0; at < length; ++at, weights += kPanel, ahead += ahead_step) {
      __builtin_prefetch(ahead, 0, 2);
      Vector columns[kVectors];
#pragma GCC unroll 4
      for (int n = 0; n < kVectors; ++n) {
        columns[n] = load(weights + n * kLanes / kPanel * panel_size + n * kLanes % kPanel);
      }
#pragma GCC unroll 24
      for (int n = 0; n < kRows * kVectors; ++n) {
        sums[n / kVectors][n % kVectors] += rows[n / kVectors][at] * columns[n % kVectors];
      }
    }
  }
#pragma GCC unroll 24
  for (int n = 0; n < kRows * kVectors; ++n) {
    if (n / kVectors >= present) break;
    store(tile.sums + n / kVectors * tile.sums_stride + n % kVectors * kLanes,
          sums[n / kVectors][n % kVectors]);
  }
}

template <int kRows, int kVectors>
inline void multiply_up_to(const Tile& tile, int64_t rows, int64_t vectors) {
  if constexpr (kVectors > 1) {
    if (vectors < kVectors) return multiply_up_to<kRows, kVectors - 1>(tile, rows, vectors);
  }
  multiply<kRows, kVectors>(tile, rows);
}

// Computes a tile. Only one of up to 2 rows may be wider than kTileVectors.
inline void multiply(const Tile& tile, int64_t rows, int64_t columns) {
  const int64_t vectors = ceil_div(columns, kLanes);
  if (rows <= 2) return multiply_up_to<2, kMostVectors>(tile, rows, vectors);
  if (rows <= 4) return multiply_up_to<4, kTileVectors>(tile, rows, vectors);
  multiply_up_to<kTileRows, kTileVectors>(tile, rows, vectors);
}

// Returns the height of the next tile. The last two share their rows, since a low tile is slow.
inline int64_t tile_height(int64_t remaining) {
  return remaining <= kTileRows ? remaining : least(kTileRows, remaining <= 8 ? 4 : remaining);
}

}  // namespace
