// A convolution or a linear layer, with the operators after it that are fused into it.
#pragma once

#include <omp.h>

#include <memory>

#include "vectors.h"

namespace {

constexpr int kPanel = 16;  // Weights are packed in panels of this many output channels.
constexpr int kTileRows = 6;
constexpr int64_t kLeastParallelWork = 1 << 17;  // In multiply-adds.

// Keep this in sync with packed_layers.py.
enum Activation { kNone, kClamp, kSilu, kGelu, kHardswish, kSigmoid };

// How a window slides along one axis of an image.
struct Axis {
  int64_t inputs, outputs, taps, stride, padding, dilation;

  // Returns the input position that a tap reads, or -1 in the padding.
  int64_t source(int64_t output, int64_t tap) const {
    const int64_t position = output * stride + tap * dilation - padding;
    return position >= 0 && position < inputs ? position : -1;
  }
};

// Images are (batch, row, column, channel). A linear layer has images of one pixel.
struct Layer {
  const float *x, *weights, *residual;  // There may be no residual.
  const float *scale, *shift;           // They hold the bias and the batch norm.
  const float* zeros;                   // A pixel of padding.
  float* out;
  int64_t batch, inputs, outputs, groups;  // `inputs` and `outputs` count all groups' channels.
  Axis down, across;
  Activation activation;
  float low, high;  // The bounds of kClamp.

  int64_t pixels() const { return batch * down.outputs * across.outputs; }
  int64_t taps() const { return down.taps * across.taps; }
  bool is_parallel() const {
    return pixels() * taps() * (inputs / groups) * outputs >= kLeastParallelWork;
  }

  const float* input(int64_t image, int64_t row, int64_t column) const {
    if (row < 0 || column < 0) return zeros;
    return x + ((image * down.inputs + row) * across.inputs + column) * inputs;
  }

  // Fills `table[tap * step + n]` with the input of that tap of the output pixel `first + n`.
  void find_windows(int64_t first, int64_t count, const float** table, int64_t step) const {
    int64_t column = first % across.outputs, row = first / across.outputs % down.outputs;
    int64_t image = first / across.outputs / down.outputs;
    for (int64_t n = 0; n < count; ++n) {
      const float** entry = table + n;
      for (int64_t y = 0; y < down.taps; ++y) {
        for (int64_t x = 0; x < across.taps; ++x, entry += step) {
          *entry = input(image, down.source(row, y), across.source(column, x));
        }
      }
      if (++column < across.outputs) continue;
      column = 0;
      if (++row == down.outputs) row = 0, ++image;
    }
  }
};

// Sums for `rows` consecutive output pixels, and for `columns` channels from `channel` on.
struct Sums {
  const float* values;  // Each row is padded to whole vectors.
  int64_t stride, pixel, rows, channel, columns;
};

template <typename Activate>
inline void finish_with(const Layer& layer, const Sums& sums, Activate activate) {
  const int64_t step = layer.outputs, rows = sums.rows, stride = sums.stride;
  for (int64_t column = 0; column < sums.columns; column += kLanes) {
    const int64_t channel = sums.channel + column, count = sums.columns - column;
    const Vector scale = load(layer.scale + channel), shift = load(layer.shift + channel);
    const float* values = sums.values + column;
    const float* residual = layer.residual ? layer.residual + sums.pixel * step + channel : nullptr;
    float* out = layer.out + sums.pixel * step + channel;
    int64_t row = 0;
    // Three rows at a time hide the latency of a function such as exp.
    for (; count >= kLanes && row + 3 <= rows; row += 3) {
      Vector y[3];
#pragma GCC unroll 3
      for (int n = 0; n < 3; ++n) y[n] = load(values + (row + n) * stride) * scale + shift;
#pragma GCC unroll 3
      for (int n = 0; residual && n < 3; ++n) y[n] += load(residual + (row + n) * step);
#pragma GCC unroll 3
      for (Vector& each : y) each = activate(each);
#pragma GCC unroll 3
      for (int n = 0; n < 3; ++n) store(out + (row + n) * step, y[n]);
    }
    for (; row < rows; ++row) {
      const Vector y = load(values + row * stride) * scale + shift;
      store(out + row * step, activate(residual ? y + load(residual + row * step, count) : y),
            count);
    }
  }
}

// Applies the fused operators, and writes the output.
__attribute__((noinline)) void finish(const Layer& layer, const Sums& sums) {
  const auto with = [&](auto activate) { finish_with(layer, sums, activate); };
  const float low = layer.low, high = layer.high;
  switch (layer.activation) {
    case kNone:
      return with([](Vector y) { return y; });
    case kClamp:
      return with([=](Vector y) { return clamp(y, low, high); });
    case kSilu:
      return with([](Vector y) { return y / sigmoid_denominator(y); });
    case kGelu:
      return with([](Vector y) { return y * 0.5f * (1 + erf(y * 0.707106781f)); });
    case kHardswish:
      return with([](Vector y) { return y * clamp(y + 3, 0, 6) / 6; });
    case kSigmoid:
      return with([](Vector y) { return 1 / sigmoid_denominator(y); });
  }
}

// Memory for each thread. It is allocated beforehand, since a parallel region cannot throw.
template <typename T>
class PerThread {
 public:
  PerThread(int threads, int64_t length)
      : length_((length + 31) / 16 * 16), memory_(new T[threads * length_]) {}

  // Returns this thread's part, which starts a cache line.
  T* mine() const {
    const uintptr_t start = uintptr_t(memory_.get() + omp_get_thread_num() * length_);
    return reinterpret_cast<T*>((start + 63) / 64 * 64);
  }

 private:
  const int64_t length_;
  const std::unique_ptr<T[]> memory_;
};

}  // namespace
