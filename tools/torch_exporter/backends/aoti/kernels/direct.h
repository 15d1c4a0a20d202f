// Convolution as a matmul. A table of pointers to each window's pixels takes the place of im2col.
#pragma once

#include "tile.h"

namespace {

constexpr int64_t kBlockBytes = 192 << 10;       // This much of the input meets each panel in turn.
constexpr int64_t kMostCachedBytes = 128 << 10;  // Smaller weights stay in the L2 cache anyway.
constexpr int64_t kFewChannels = 8;  // With fewer, a pointer for each tap costs more than im2col.

void convolve_directly(const Layer& layer) {
  const int64_t pixels = layer.pixels(), taps = layer.taps();
  const int64_t channels = layer.inputs / layer.groups, columns = layer.outputs / layer.groups;
  const int64_t depth = taps * channels, panels = ceil_div(columns, kPanel);
  const bool copies = channels < kFewChannels && taps > 1 && layer.groups == 1;
  const bool is_cached = depth * layer.outputs * 4 <= kMostCachedBytes;
  const int threads = layer.is_parallel() ? omp_get_max_threads() : 1;

  const int64_t width = (pixels <= 2 ? kMostVectors : kTileVectors) * kLanes;
  const int64_t runs = ceil_div(columns, width), tiles = ceil_div(pixels, kTileRows);
  const int64_t fresh = least(taps, layer.down.stride * layer.across.stride) * layer.inputs;
  int64_t block_tiles = is_cached ? 2 : ceil_div(kBlockBytes, kTileRows * fresh * 4);
  block_tiles = least(block_tiles, ceil_div(tiles * runs * layer.groups, 4 * threads));
  block_tiles = ceil_div(tiles, ceil_div(tiles, block_tiles));
  const int64_t block = block_tiles * kTileRows, blocks = ceil_div(pixels, block);

  const PerThread<const float*> tables(threads, taps * block);
  const PerThread<float> patches(threads, copies ? block * depth + kFewChannels : 0);
#pragma omp parallel num_threads(threads)
  {
    const float** table = tables.mine();
    alignas(64) float sums[kTileRows * kMostVectors * kLanes];
    Tile tile{table, block, 0, copies ? 1 : taps, copies ? depth : channels};
    tile.panel_size = depth * kPanel, tile.sums = sums, tile.sums_stride = width;
    int64_t prepared = -1;
#pragma omp for schedule(static) collapse(3) nowait
    for (int64_t number = 0; number < blocks; ++number) {
      for (int64_t group = 0; group < layer.groups; ++group) {
        for (int64_t run = 0; run < runs; ++run) {
          const int64_t first = number * block, count = least(block, pixels - first);
          if (number != prepared) layer.find_windows(first, count, table, block);
          for (int64_t n = 0; copies && number != prepared && n < count; ++n) {
            float* patch = patches.mine() + n * depth;
            for (int64_t tap = 0; tap < taps; ++tap) {
              const float* pixel = table[tap * block + n];
              for (int64_t at = 0; at < channels; ++at) patch[tap * channels + at] = pixel[at];
            }
            table[n] = patch;
          }
          prepared = number;

          const int64_t column = run * width, present = least(width, columns - column);
          tile.offset = group * channels;
          tile.weights = layer.weights + (group * panels + column / kPanel) * tile.panel_size;
          // The block's tiles each prefetch their share of the next columns.
          tile.ahead = reinterpret_cast<const char*>(tile.weights + depth * width);
          tile.ahead_step = is_cached ? 0 : least(ceil_div(width * 4, block_tiles), 64);
          for (int64_t row = 0, height; row < count; row += height) {
            tile.rows = table + row, height = tile_height(count - row);
            multiply(tile, height, present);
            finish(layer, {sums, width, first + row, height, group * columns + column, present});
            tile.ahead += depth * tile.ahead_step;
          }
        }
      }
    }
  }
}

}  // namespace
