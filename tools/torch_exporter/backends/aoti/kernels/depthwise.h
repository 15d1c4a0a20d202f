// Depthwise convolution of at least kLanes channels. Its weights are (tap, channel).
#pragma once

#include "layer.h"

namespace {

constexpr int64_t kChannelsAtATime = 256;  // Their sums wait in the L1 cache for `finish`.

// Sums a vector of channels at each of two offsets, for the pixels of `table`.
inline void sum_taps(const Layer& layer, const float* const* table, const int64_t (&offsets)[2],
                     float* results) {
  Vector sums[2 * kTileRows] = {};
  const float* weights = layer.weights;
  for (int64_t tap = layer.taps(); tap > 0; --tap, table += kTileRows, weights += layer.outputs) {
    const Vector factors[] = {load(weights + offsets[0]), load(weights + offsets[1])};
#pragma GCC unroll 12
    for (int n = 0; n < 2 * kTileRows; ++n) {
      sums[n] += load(table[n / 2] + offsets[n % 2]) * factors[n % 2];
    }
  }
#pragma GCC unroll 12
  for (int n = 0; n < 2 * kTileRows; ++n) {
    store(results + n / 2 * kChannelsAtATime + n % 2 * (offsets[1] - offsets[0]), sums[n]);
  }
}

void convolve_depthwise(const Layer& layer) {
  const int64_t pixels = layer.pixels(), channels = layer.outputs, taps = layer.taps();
  const int threads = layer.is_parallel() ? omp_get_max_threads() : 1;
  const PerThread<const float*> tables(threads, taps * kTileRows);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int64_t first = 0; first < pixels; first += kTileRows) {
    const int64_t count = least(kTileRows, pixels - first);
    const float** table = tables.mine();
    for (int64_t n = 0; count < kTileRows && n < taps * kTileRows; ++n) table[n] = layer.zeros;
    layer.find_windows(first, count, table, kTileRows);
    // A run or a vector that would pass the last channel starts earlier instead.
    for (int64_t next = 0; next < channels; next += kChannelsAtATime) {
      const int64_t start = least(next, channels - kLanes);
      const int64_t end = least(start + kChannelsAtATime, channels), last = end - kLanes;
      alignas(64) float sums[kTileRows * kChannelsAtATime];
      for (int64_t at = start; at < end; at += 2 * kLanes) {
        const int64_t offsets[] = {least(at, last), least(at + kLanes, last)};
        sum_taps(layer, table, offsets, sums + offsets[0] - start);
      }
      finish(layer, {sums, kChannelsAtATime, first, count, start, end - start});
    }
  }
}

}  // namespace
