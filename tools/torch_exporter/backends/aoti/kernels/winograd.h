// 3x3 convolution by Winograd's method, with tiles of 4x4 outputs. torch_kernels/cpu/winograd.py
// has the same algorithm, and winograd_transforms.py derives these transforms.
#pragma once

#include "tile.h"

namespace {

constexpr int kSide = 6, kPoints = kSide * kSide;
constexpr int64_t kWidth = 2 * kLanes;         // Output channels at a time.
constexpr int64_t kChunk = 1024 / kWidth;      // Input channels at a time.
constexpr int64_t kMostTiles = 1344 / kWidth;  // Their products fill about 192 KiB.
constexpr int64_t kStagger = 16;               // It keeps the points in different cache sets.
constexpr float kA = 0.625f, kB = 1.5f, kAA = kA * kA, kBB = kB * kB;

inline void transform_input(const Vector (&x)[kSide], float* out, int64_t step) {
  const Vector even_a = x[4] - kBB * x[2], odd_a = x[3] - kBB * x[1];
  const Vector even_b = x[4] - kAA * x[2], odd_b = x[3] - kAA * x[1];
  store(out, x[4] - (kAA + kBB) * x[2] + kAA * kBB * x[0]);
  store(out + step, even_a + kA * odd_a);
  store(out + 2 * step, even_a - kA * odd_a);
  store(out + 3 * step, even_b + kB * odd_b);
  store(out + 4 * step, even_b - kB * odd_b);
  store(out + 5 * step, x[5] - (kAA + kBB) * x[3] + kAA * kBB * x[1]);
}

inline void transform_filter(Vector a, Vector b, Vector c, float* out, int64_t step) {
  const Vector even_a = a + kAA * c, even_b = a + kBB * c;
  store(out, a);
  store(out + step, even_a + kA * b);
  store(out + 2 * step, even_a - kA * b);
  store(out + 3 * step, even_b + kB * b);
  store(out + 4 * step, even_b - kB * b);
  store(out + 5 * step, c);
}

inline void transform_output(const float* in, int64_t in_step, float* out, int64_t step) {
  constexpr float a = 1 / (2 * kAA * (kAA - kBB)), b = 1 / (2 * kBB * (kBB - kAA));
  const auto at = [&](int n) { return load(in + n * in_step); };
  const Vector even_a = at(1) + at(2), odd_a = at(1) - at(2);
  const Vector even_b = at(3) + at(4), odd_b = at(3) - at(4);
  store(out, at(0) * (1 / (kAA * kBB)) + a * even_a + b * even_b);
  store(out + step, a * kA * odd_a + b * kB * odd_b);
  store(out + 2 * step, a * kAA * even_a + b * kBB * even_b);
  store(out + 3 * step, at(5) + a * kA * kAA * odd_a + b * kB * kBB * odd_b);
}

// Returns whether a tile's outputs are free of the errors that a NaN, an infinity or a huge input
// spreads through the transforms. `sums` has a vector for each of the 4x4 pixels.
inline bool is_sound(const float* sums, int64_t rows, int64_t columns) {
  constexpr float kMostContrast = 64;  // As in winograd.py.
  Vector total{};
#pragma GCC unroll 16
  for (int pixel = 0; pixel < 16; ++pixel) total += magnitude(load(sums + pixel * kWidth));
  const float mean = mean_of(total) / 16;
  for (int64_t n = 0; !(mean <= kMostContrast) && n < rows * columns; ++n) {
    const float own = mean_of(magnitude(load(sums + (n / columns * 4 + n % columns) * kWidth)));
    if (!(mean / kMostContrast <= own) || mean == __builtin_inff()) return false;
  }
  return true;
}

class Winograd {
 public:
  explicit Winograd(const Layer& layer)
      : layer_(layer),
        channels_(layer.inputs / layer.groups),
        columns_(layer.outputs / layer.groups),
        down_(ceil_div(layer.down.outputs, 4)),
        across_(ceil_div(layer.across.outputs, 4)),
        tiles_(layer.batch * down_ * across_),
        block_(ceil_div(tiles_, ceil_div(tiles_, kMostTiles))),
        input_plane_(block_ * kChunk + kStagger),
        product_plane_(block_ * kWidth + kStagger) {}

  // Returns whether it applies, and costs less than direct convolution. The weights are those of
  // `default_tile` in winograd.py.
  bool is_faster() const {
    for (const Axis& axis : {layer_.down, layer_.across}) {
      if (axis.taps != 3 || axis.stride != 1 || axis.dilation != 1) return false;
    }
    const int64_t filters = channels_ * columns_;
    const int64_t cost = (tiles_ + 5) * filters + 12 * tiles_ * (channels_ + columns_);
    return channels_ % kLanes == 0 && cost * kPoints < layer_.pixels() * 9 * filters;
  }

  void run() const {
    const int threads = layer_.is_parallel() ? omp_get_max_threads() : 1;
    const int64_t blocks = ceil_div(tiles_, block_), runs = ceil_div(columns_, kWidth);
    const PerThread<float> inputs(threads, ceil_div(channels_, kChunk) * kPoints * input_plane_);
    const PerThread<float> filters(threads, kPoints * kFilterPlane);
    const PerThread<float> products(threads, kPoints * product_plane_);
    int64_t prepared = -1;
#pragma omp parallel for num_threads(threads) schedule(static) firstprivate(prepared)
    for (int64_t task = 0; task < blocks * layer_.groups * runs; ++task) {
      const int64_t first = task / runs / layer_.groups * block_,
                    group = task / runs % layer_.groups;
      const int64_t count = least(block_, tiles_ - first), column = task % runs * kWidth;
      for (int64_t n = 0; task / runs != prepared && n < count; ++n) {
        transform_tile(first + n, group, inputs.mine() + n * kChunk);
      }
      prepared = task / runs;
      for (int64_t start = 0; start < channels_; start += kChunk) {
        transform_filters(group, column, start, filters.mine());
        multiply_points(inputs.mine() + start / kChunk * kPoints * input_plane_, filters.mine(),
                        products.mine(), count, start, least(kWidth, columns_ - column));
      }
      for (int64_t n = 0; n < count; ++n) {
        finish_tile(first + n, group, column, products.mine() + n * kWidth);
      }
    }
  }

 private:
  static constexpr int64_t kFilterPlane = kChunk * kWidth + kStagger;

  // Fills `pixels` with the tile's inputs, from the group's first channel.
  void find_pixels(int64_t tile, int64_t group, const float* (&pixels)[kSide][kSide]) const {
    const int64_t left = tile % across_ * 4, top = tile / across_ % down_ * 4;
    const int64_t image = tile / across_ / down_;
    for (int y = 0; y < kSide; ++y) {
      for (int x = 0; x < kSide; ++x) {
        const int64_t row = layer_.down.source(top, y), column = layer_.across.source(left, x);
        pixels[y][x] = layer_.input(image, row, column) + group * channels_;
      }
    }
  }

  void transform_tile(int64_t tile, int64_t group, float* out) const {
    const float* pixels[kSide][kSide];
    find_pixels(tile, group, pixels);
    for (int64_t start = 0; start < channels_; start += kChunk, out += kPoints * input_plane_) {
      alignas(64) float between[kSide][kSide][kChunk];
      const int64_t count = least(kChunk, channels_ - start);
      for (int x = 0; x < kSide; ++x) {
        for (int64_t at = 0; at < count; at += kLanes) {
          const auto in = [&](int y) { return load(pixels[y][x] + start + at); };
          transform_input({in(0), in(1), in(2), in(3), in(4), in(5)}, &between[0][x][at],
                          kSide * kChunk);
        }
      }
      for (int y = 0; y < kSide; ++y) {
        for (int64_t at = 0; at < count; at += kLanes) {
          const auto in = [&](int x) { return load(&between[y][x][at]); };
          transform_input({in(0), in(1), in(2), in(3), in(4), in(5)},
                          out + y * kSide * input_plane_ + at, input_plane_);
        }
      }
    }
  }

  // Returns the weights of a vector of columns, which are (tap, channel, kPanel).
  const float* weights_of(int64_t group, int64_t column) const {
    const int64_t panel = group * ceil_div(columns_, kPanel) + column / kPanel;
    return layer_.weights + panel * 9 * channels_ * kPanel + column % kPanel;
  }

  // Writes each point's filters as panels.
  void transform_filters(int64_t group, int64_t column, int64_t start, float* out) const {
    const int64_t tap_step = channels_ * kPanel;
    for (int64_t channel = 0; channel < least(kChunk, channels_ - start); ++channel) {
      for (int64_t at = 0; at < least(kWidth, columns_ - column); at += kLanes) {
        const float* weights = weights_of(group, column + at) + (start + channel) * kPanel;
        alignas(64) float between[kSide][3][kLanes];
#pragma GCC unroll 3
        for (int x = 0; x < 3; ++x) {
          const auto in = [&](int y) { return load(weights + (3 * y + x) * tap_step); };
          transform_filter(in(0), in(1), in(2), between[0][x], 3 * kLanes);
        }
        float* first = out + (at / kPanel * kChunk + channel) * kPanel + at % kPanel;
#pragma GCC unroll 6
        for (int y = 0; y < kSide; ++y) {
          const auto in = [&](int x) { return load(between[y][x]); };
          transform_filter(in(0), in(1), in(2), first + y * kSide * kFilterPlane, kFilterPlane);
        }
      }
    }
  }

  void multiply_points(const float* inputs, const float* filters, float* products, int64_t count,
                       int64_t start, int64_t columns) const {
    const float* rows[kMostTiles];
    for (int64_t n = 0; n < count; ++n) rows[n] = inputs + n * kChunk;
    Tile tile{rows, 0, 0, 1, least(kChunk, channels_ - start)};
    tile.panel_size = kChunk * kPanel, tile.sums_stride = kWidth, tile.accumulate = start > 0;
    for (int point = 0; point < kPoints; ++point) {
      tile.offset = point * input_plane_, tile.weights = filters + point * kFilterPlane;
      for (int64_t row = 0, height; row < count; row += height) {
        tile.rows = rows + row, height = tile_height(count - row);
        tile.sums = products + point * product_plane_ + row * kWidth;
        tile.ahead = reinterpret_cast<const char*>(rows[row] + tile.offset + input_plane_);
        tile.ahead_step = height * sizeof(float);
        multiply(tile, height, columns);
      }
    }
  }

  void finish_tile(int64_t tile, int64_t group, int64_t column, const float* products) const {
    const int64_t present = least(kWidth, columns_ - column);
    const int64_t left = tile % across_ * 4, top = tile / across_ % down_ * 4;
    const int64_t height = layer_.down.outputs, width = layer_.across.outputs;
    alignas(64) float between[4][kSide][kLanes], sums[4][4][kWidth];
    for (int64_t at = 0; at < present; at += kLanes) {
      for (int x = 0; x < kSide; ++x) {
        transform_output(products + x * product_plane_ + at, kSide * product_plane_, between[0][x],
                         kSide * kLanes);
      }
      for (int y = 0; y < 4; ++y) transform_output(between[y][0], kLanes, &sums[y][0][at], kWidth);
      if (!is_sound(&sums[0][0][at], least(4, height - top), least(4, width - left))) {
        sum_directly(tile, group, column + at, &sums[0][0][at]);
      }
    }
    for (int64_t y = 0; y < least(4, height - top); ++y) {
      const int64_t pixel = (tile / across_ / down_ * height + top + y) * width + left;
      finish(layer_, {sums[y][0], kWidth, pixel, least(4, width - left), group * columns_ + column,
                      present});
    }
  }

  void sum_directly(int64_t tile, int64_t group, int64_t column, float* sums) const {
    const float* pixels[kSide][kSide];
    find_pixels(tile, group, pixels);
    for (int place = 0; place < 16; ++place) {
      const float* weights = weights_of(group, column);
      Vector total{};
      for (int tap = 0; tap < 9; ++tap) {
        const float* pixel = pixels[place / 4 + tap / 3][place % 4 + tap % 3];
        for (int64_t at = 0; at < channels_; ++at, weights += kPanel)
          total += pixel[at] * load(weights);
      }
      store(sums + place * kWidth, total);
    }
  }

  const Layer& layer_;
  const int64_t channels_, columns_;  // The inputs and outputs of one group.
  const int64_t down_, across_, tiles_, block_;
  const int64_t input_plane_, product_plane_;  // The distance between two points' matrices.
};

}  // namespace
