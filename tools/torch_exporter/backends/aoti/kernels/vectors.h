// SIMD vectors of float32, as wide as the target's registers, and activation functions on them.
#pragma once

#include <immintrin.h>

#include <cstdint>
#include <cstring>

namespace {

#ifdef __AVX512F__
constexpr int kLanes = 16;
#else
constexpr int kLanes = 8;
#endif
typedef float Vector __attribute__((vector_size(kLanes * 4)));
typedef uint32_t Bits __attribute__((vector_size(kLanes * 4)));

inline int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

inline Vector load(const float* source) {
  Vector vector;
  std::memcpy(&vector, source, sizeof vector);
  return vector;
}

inline void store(float* destination, Vector vector) {
  std::memcpy(destination, &vector, sizeof vector);
}

// These two touch no more than `count` numbers.
inline Vector load(const float* source, int64_t count) {
  if (count >= kLanes) return load(source);
  Vector vector{};
  std::memcpy(&vector, source, count * sizeof(float));
  return vector;
}

inline void store(float* destination, Vector vector, int64_t count) {
  if (count >= kLanes) return store(destination, vector);
  std::memcpy(destination, &vector, count * sizeof(float));
}

inline Vector magnitude(Vector x) { return Vector(Bits(x) & 0x7fffffff); }

inline float mean_of(Vector x) {
  float sum = 0;
#pragma GCC unroll 4
  for (int n = 0; n < kLanes; n += 4) sum += (x[n] + x[n + 1]) + (x[n + 2] + x[n + 3]);
  return sum / kLanes;
}

// These instructions return their second operand if it is NaN, and so keep it.
inline Vector clamp(Vector x, float low, float high) {
#ifdef __AVX512F__
  return _mm512_min_ps(_mm512_set1_ps(high), _mm512_max_ps(_mm512_set1_ps(low), x));
#else
  return _mm256_min_ps(_mm256_set1_ps(high), _mm256_max_ps(_mm256_set1_ps(low), x));
#endif
}

// The formulas from here on are those of torch_kernels/ir/vector_math.py, which explains them.
inline Vector sigmoid_denominator(Vector x) {
  constexpr float kRounder = 1.5f * (1 << 23) + 127;
  x = -clamp(x, -89, 30);
  const Vector shifted = x * 1.44269504f + kRounder;
  const Vector rest = x - (shifted - kRounder) * 0.693147181f, square = rest * rest;
  const Vector high = rest * 0.0082902295f + 0.0418983908f;
  const Vector middle = high * square + (rest * 0.166676401f + 0.499991461f);
  const Vector fraction = middle * square + (rest * 0.999999705f + 1);
  return fraction * Vector(Bits(shifted) << 23) + 1;
}

inline Vector erf(Vector x) {
  const Vector s = x * x;
  Vector above = (s * 1.98678243e-06f + 0.000284566834f) * s + 0.0038833697f;
  above = ((above * s + 0.0531018239f) * s + 0.193545614f) * s + 1.12837914f;
  Vector below = (s * 3.74202252e-05f + 0.00118557809f) * s + 0.0152073014f;
  below = ((below * s + 0.115350233f) * s + 0.50485789f) * s + 1;
  return clamp(s > 3.92f * 3.92f ? x : x * above / below, -1, 1);
}

}  // namespace
