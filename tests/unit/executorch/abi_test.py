"""Checks the structs and numbers in executorch_abi.py against the wheel's C++ headers."""

import ctypes
import importlib.metadata
import os
import subprocess

import pytest

import torch_artifacts
from torch_artifacts.backends import executorch
from torch_artifacts.backends import executorch_abi as abi

HEADERS = """
#include <executorch/extension/module/module.h>
#include <executorch/runtime/backend/backend_options_map.h>
#include <cstddef>
using namespace executorch::runtime;
using executorch::extension::Module;
using etensor::ScalarType;
using etensor::TensorImpl;
"""
# Each struct, with the C++ names of the fields that Python uses.
STRUCTS = {
    (abi.String, "std::string"): {"size": "_M_string_length"},
    (abi.Span, "ArrayRef<EValue>"): {"data": "Data", "size": "Length"},
    (abi.Span, "Span<uint8_t>"): {"data": "data_", "size": "length_"},
    (abi.Result, "Result<MethodMeta>"): {"value": "value_", "is_ok": "hasValue_"},
    (abi.HierarchicalAllocator, "HierarchicalAllocator"): {"buffers": "buffers_"},
    (abi.EValue, "EValue"): {"tensor": "payload", "tag": "tag"},
    (abi.BackendOption, "BackendOption"): {"value": "value", "kind": "value._M_index"},
    (abi.LoadBackendOptionsMap, "LoadBackendOptionsMap"): {"entries": "entries_", "size": "size_"},
    (abi.TensorImpl, "TensorImpl"): {
        **{name: f"{name}_" for name in ("sizes", "strides", "data", "numel")},
        **{"rank": "dim_", "scalar_type": "type_"},
    },
}
SCALAR_TYPES = {"uint8": "Byte", "int8": "Char", "int16": "Short", "int32": "Int", "int64": "Long"}
SCALAR_TYPES |= {"float16": "Half", "float32": "Float", "float64": "Double"}
SCALAR_TYPES |= {"bool": "Bool", "bfloat16": "BFloat16"}


def test_layouts_and_numbers():
    facts = [
        f"sizeof(Module) <= {abi.MODULE_BYTES}",
        f"int(Error::InvalidArgument) == {abi.INVALID_ARGUMENT}",
        f"int(Tag::Tensor) == {abi.TENSOR_TAG}",
        f"OptionValue(0).index() == {abi.INTEGER_OPTION}",
        f"int(Module::LoadMode::File) == {abi.READ_FILES}",
        f"int(Module::LoadMode::Mmap) == {abi.MAP_FILES}",
        f"int(Program::Verification::InternalConsistency) == {abi.CHECK_CONSISTENCY}",
        *(f"int(ScalarType::{SCALAR_TYPES[x]}) == {n}" for x, n in abi.SCALAR_TYPES.items()),
    ]
    for (struct, name), fields in STRUCTS.items():
        facts.append(f"sizeof({name}) == {ctypes.sizeof(struct)}")
        facts += [f"offsetof({name}, {fields[x]}) == {getattr(struct, x).offset}" for x in fields]
    include = importlib.metadata.distribution("executorch").locate_file("executorch/include")
    flags = [f"-I{include}", f"-I{include}/executorch/runtime/core/portable_type/c10", "-w"]
    flags += ["-std=c++17", "-DC10_USING_CUSTOM_GENERATED_MACROS", "-fno-access-control"]
    source = HEADERS + "".join(f"static_assert({fact});\n" for fact in facts)
    command = [os.environ["CXX"], *flags, "-fsyntax-only", "-xc++", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    assert (result.returncode, result.stderr) == (0, "")


def test_a_release_with_an_unknown_abi_is_refused(monkeypatch):
    monkeypatch.setattr(executorch, "_VERSION", "1.99.0")
    with pytest.raises(torch_artifacts.LoadError, match=r"works with executorch 1\.5 .* has 1\.99"):
        torch_artifacts.load("models/linear_et.pte")
