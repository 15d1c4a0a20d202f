// The element types that a signature can name.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <string>
#include <string_view>
#include <type_traits>

namespace torch_artifacts {

inline constexpr DLDataType kFloat16{kDLFloat, 16, 1};
inline constexpr DLDataType kBFloat16{kDLBfloat, 16, 1};

// The bits of the half types, which C++17 lacks.
struct Float16 {
  uint16_t bits;
};
struct BFloat16 {
  uint16_t bits;
};

template <typename T>
constexpr DLDataType dtype_of() {
  static_assert(std::is_arithmetic_v<T>, "use Float16 or BFloat16 for the half types");
  constexpr uint8_t code = std::is_same_v<T, bool>       ? kDLBool
                           : std::is_floating_point_v<T> ? kDLFloat
                           : std::is_signed_v<T>         ? kDLInt
                                                         : kDLUInt;
  return {code, 8 * sizeof(T), 1};
}

template <>
constexpr DLDataType dtype_of<Float16>() {
  return kFloat16;
}

template <>
constexpr DLDataType dtype_of<BFloat16>() {
  return kBFloat16;
}

constexpr bool same_dtype(DLDataType a, DLDataType b) {
  return a.code == b.code && a.bits == b.bits && a.lanes == b.lanes;
}

// Returns PyTorch's name for the type, such as "float32".
std::string dtype_name(DLDataType dtype);

// Returns the name in safetensors, such as "F32".
std::string safetensors_name(DLDataType dtype);

// Parses a type's name in PyTorch or in safetensors. Throws std::invalid_argument if it is unknown.
DLDataType parse_dtype(std::string_view name);

}  // namespace torch_artifacts
