#include "torch_artifacts/testing/compare.h"

#include <algorithm>
#include <cmath>
#include <cstring>
#include <iomanip>
#include <limits>
#include <map>
#include <vector>

#include "torch_artifacts/text.h"

namespace torch_artifacts::testing {
namespace {

// Holds every int64 and every float64 exactly.
using Number = long double;
static_assert(std::numeric_limits<Number>::digits >= 64);

// compare.py gives the reasons for these.
struct QuantizedLimits {
  double min_cosine, max_rms_ratio, max_std_ratio;
};
constexpr QuantizedLimits kInt8{0.99, 0.2, 0.5}, kInt4{-INFINITY, 2, 0.8};
constexpr double kRoundingMargin = 4;
constexpr size_t kMinSampleSize = 4;

double default_rtol(const std::string& precision) {
  static const std::map<std::string, double> defaults = {
      {"float64", 1e-9}, {"float32", 1e-4}, {"tf32", 1e-2}, {"float16", 1e-2}, {"bfloat16", 5e-2}};
  return defaults.at(precision);
}

bool is_float(DLDataType dtype) { return dtype.code == kDLFloat || dtype.code == kDLBfloat; }

// Decodes the bits of a float16 or a bfloat16, which differ only in their fraction's width.
Number from_half(uint16_t bits, int fraction_bits) {
  const int largest_exponent = 0x7fff >> fraction_bits;
  const int exponent = (bits & 0x7fff) >> fraction_bits;
  const int fraction = bits & ((1 << fraction_bits) - 1);
  const int shift = std::max(exponent, 1) - largest_exponent / 2 - fraction_bits;
  Number magnitude = std::ldexp(Number(fraction | (exponent ? 1 << fraction_bits : 0)), shift);
  if (exponent == largest_exponent) magnitude = fraction ? NAN : INFINITY;
  return bits & 0x8000 ? -magnitude : magnitude;
}

// Returns an element of a contiguous tensor.
Number element(const Tensor& tensor, int64_t index) {
  if (index < 0 || index >= tensor.numel())
    throw std::out_of_range("a sampled index is out of range");
  const auto read = [&](auto zero) {
    return static_cast<decltype(zero)*>(tensor.raw_data())[index];
  };
  const DLDataType dtype = tensor.dtype();
  if (same_dtype(dtype, kFloat16)) return from_half(read(uint16_t{}), 10);
  if (same_dtype(dtype, kBFloat16)) return from_half(read(uint16_t{}), 7);
  if (dtype.code == kDLFloat) return dtype.bits == 32 ? read(float{}) : read(double{});
  if (dtype.code != kDLInt) return read(uint8_t{});
  if (dtype.bits == 8) return read(int8_t{});
  if (dtype.bits == 16) return read(int16_t{});
  if (dtype.bits == 32) return read(int32_t{});
  return read(int64_t{});
}

struct Pair {
  int64_t index;  // The flat index in the whole output.
  Number got, want;
};

// Returns a factor of at most 1, which shrinks atol for small outputs.
double atol_scale(const std::vector<Pair>& pairs) {
  std::vector<double> magnitudes;
  for (const Pair& pair : pairs) {
    if (pair.want != 0) magnitudes.push_back(std::abs(pair.want));
  }
  if (magnitudes.empty()) return 1;
  const auto median = magnitudes.begin() + (magnitudes.size() - 1) / 2;
  std::nth_element(magnitudes.begin(), median, magnitudes.end());
  return std::min(1.0, *median);
}

double cosine(const std::vector<Pair>& pairs) {
  Number dot = 0, got_squares = 0, want_squares = 0;
  for (const Pair& pair : pairs) {
    dot += pair.got * pair.want;
    got_squares += pair.got * pair.got;
    want_squares += pair.want * pair.want;
  }
  const Number norms = std::sqrt(got_squares * want_squares);
  return norms ? dot / norms : got_squares == want_squares;
}

struct Moments {
  Number rms, stddev;
};

template <typename Value>
Moments moments(const std::vector<Pair>& pairs, const Value& value) {
  Number mean = 0, variance = 0;
  for (const Pair& pair : pairs) mean += value(pair) / pairs.size();
  for (const Pair& pair : pairs) variance += std::pow(value(pair) - mean, 2) / pairs.size();
  return {std::sqrt(variance + mean * mean), std::sqrt(variance)};
}

std::optional<std::string> quantization_problem(const std::vector<Pair>& pairs,
                                                const QuantizedLimits& limits) {
  const Moments error = moments(pairs, [](const Pair& pair) { return pair.got - pair.want; });
  const Moments want = moments(pairs, [](const Pair& pair) { return pair.want; });
  const bool is_few = pairs.size() < kMinSampleSize;
  if (error.rms > limits.max_rms_ratio * std::max<Number>(want.rms, is_few)) {
    return concat(std::setprecision(3), "errors are about ", error.rms, ", on values of about ",
                  want.rms);
  }
  const bool varies = std::any_of(pairs.begin(), pairs.end(),
                                  [&](const Pair& pair) { return pair.want != pairs[0].want; });
  if (!is_few && varies && error.stddev > limits.max_std_ratio * want.stddev) {
    return concat(std::setprecision(3), "errors vary by ", error.stddev, " and the values by ",
                  want.stddev, ", so their order is lost");
  }
  return std::nullopt;
}

std::string report(const Expected& expected, int64_t wrong, const Pair& worst) {
  Shape position = strides_for(expected.shape);
  for (size_t axis = 0; axis < position.size(); ++axis) {
    position[axis] = worst.index / position[axis] % expected.shape[axis];
  }
  return concat(wrong, " of ", expected.values.numel(), " elements differ; the worst, at [",
                join(position), "], is ",
                std::setprecision(is_float(expected.values.dtype()) ? 9 : 19), worst.got,
                ", expected ", worst.want);
}

std::optional<std::string> outside_tolerance(const std::vector<Pair>& pairs,
                                             const Expected& expected, const Tolerance& tolerance) {
  const double fallback = default_rtol(tolerance.precision);
  const double rtol = tolerance.rtol.value_or(fallback);
  const double atol = tolerance.atol.value_or(
      std::max(fallback * atol_scale(pairs), kRoundingMargin * expected.rounding_error));
  const auto error = [](const Pair& pair) { return std::abs(pair.got - pair.want); };
  const auto allowed = [&](const Pair& pair) { return atol + rtol * std::abs(pair.want); };
  const auto excess = [&](const Pair& pair) { return error(pair) - allowed(pair); };
  const int64_t wrong =
      std::count_if(pairs.begin(), pairs.end(), [&](const Pair& pair) { return excess(pair) > 0; });
  if (!wrong) return std::nullopt;
  const Pair& worst =
      *std::max_element(pairs.begin(), pairs.end(),
                        [&](const Pair& a, const Pair& b) { return excess(a) < excess(b); });
  return concat(report(expected, wrong, worst), std::setprecision(3), " (error ", error(worst),
                ", tolerance ", allowed(worst), " from rtol ", rtol, " and atol ", atol, ")");
}

}  // namespace

std::optional<std::string> mismatch(const Tensor& actual, const Expected& expected,
                                    const Tolerance& tolerance) {
  if (!same_dtype(actual.dtype(), expected.values.dtype())) {
    return concat("dtype is ", dtype_name(actual.dtype()), ", expected ",
                  dtype_name(expected.values.dtype()));
  }
  if (actual.shape() != expected.shape) {
    return concat("shape is [", join(actual.shape()), "], expected [", join(expected.shape), "]");
  }

  // Integers, booleans, NaN and infinity have no tolerance.
  const Tensor ordered = actual.in_layout(Layout::kContiguous);
  std::vector<Pair> approximate, wrong;
  for (int64_t sample = 0; sample < expected.values.numel(); ++sample) {
    const int64_t index = expected.indices ? int64_t(element(*expected.indices, sample)) : sample;
    const Pair pair{index, element(ordered, index), element(expected.values, sample)};
    if (is_float(actual.dtype()) && std::isfinite(pair.got) && std::isfinite(pair.want)) {
      approximate.push_back(pair);
    } else if (pair.got != pair.want && !(std::isnan(pair.got) && std::isnan(pair.want))) {
      wrong.push_back(pair);
    }
  }
  if (!wrong.empty())
    return report(expected, wrong.size(), wrong.front()) + " (must match exactly)";
  const bool is_default = !tolerance.rtol && !tolerance.atol;
  if (!tolerance.min_cosine && (tolerance.quantize.empty() || !is_default))
    return outside_tolerance(approximate, expected, tolerance);

  const QuantizedLimits& limits = tolerance.quantize == "int4" ? kInt4 : kInt8;
  const double min_cosine = tolerance.min_cosine.value_or(limits.min_cosine);
  const double similarity = cosine(approximate);
  if (similarity >= min_cosine) {
    return tolerance.min_cosine ? std::nullopt : quantization_problem(approximate, limits);
  }
  return concat(std::setprecision(9), "cosine is ", similarity, ", below ", min_cosine);
}

}  // namespace torch_artifacts::testing
