#include "torch_artifacts/dtype.h"

#include <stdexcept>

#include "torch_artifacts/text.h"

namespace torch_artifacts {
namespace {

struct DtypeInfo {
  std::string_view name;
  std::string_view safetensors_name;
  DLDataType dtype;
};

constexpr DtypeInfo kDtypes[] = {
    {"bool", "BOOL", dtype_of<bool>()},    {"uint8", "U8", dtype_of<uint8_t>()},
    {"int8", "I8", dtype_of<int8_t>()},    {"int16", "I16", dtype_of<int16_t>()},
    {"int32", "I32", dtype_of<int32_t>()}, {"int64", "I64", dtype_of<int64_t>()},
    {"bfloat16", "BF16", kBFloat16},       {"float16", "F16", kFloat16},
    {"float32", "F32", dtype_of<float>()}, {"float64", "F64", dtype_of<double>()},
};

}  // namespace

std::string dtype_name(DLDataType dtype) {
  for (const DtypeInfo& info : kDtypes) {
    if (same_dtype(info.dtype, dtype)) return std::string(info.name);
  }
  return concat("DLPack type ", +dtype.code, " of ", +dtype.bits, " bits and ", dtype.lanes,
                " lanes");
}

std::string safetensors_name(DLDataType dtype) {
  for (const DtypeInfo& info : kDtypes) {
    if (same_dtype(info.dtype, dtype)) return std::string(info.safetensors_name);
  }
  throw std::invalid_argument(concat("safetensors has no ", dtype_name(dtype)));
}

DLDataType parse_dtype(std::string_view name) {
  for (const DtypeInfo& info : kDtypes) {
    if (name == info.name || name == info.safetensors_name) return info.dtype;
  }
  throw std::invalid_argument(concat("unknown dtype '", name, "'"));
}

}  // namespace torch_artifacts
