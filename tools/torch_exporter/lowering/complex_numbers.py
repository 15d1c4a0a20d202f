"""Removes complex tensors from a decomposed program, by holding each as two real ones."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, traceback
from torch.utils import _pytree as pytree

from torch_exporter.blockers import Blocked
from torch_exporter.capture.graph import Interpreter, all_nodes
from torch_exporter.lowering import fourier
from torch_exporter.lowering.fourier import Complex
from torch_exporter.lowering.provenance import origin_of

aten = torch.ops.aten
# These move or add up their tensors' elements, and so apply to each part by itself.
_LINEAR = """
    _adaptive_avg_pool2d _unsafe_index alias as_strided cat clone copy cumsum detach diagonal
    embedding expand flip gather index index_put index_select lift_fresh_copy mean neg permute
    reflection_pad1d repeat rev roll scatter_add select select_scatter slice slice_scatter
    split_with_sizes squeeze sum t transpose tril triu unfold unsqueeze where broadcast_in_dim
"""
# torch's decompositions of these write in place, so a back end's table must leave them out.
KEPT_WHOLE = (aten.complex.default, aten.polar.default)
_PRODUCTS = "bmm matmul mm mul"


def _is_complex(value: Any) -> bool:
    return any(isinstance(x, Tensor) and x.is_complex() for x in pytree.tree_leaves(value))


def _touches_complex(node: Node) -> bool:
    return any(_is_complex(each.meta.get("val")) for each in (node, *node.all_input_nodes))


def is_used_in(module: torch.fx.GraphModule) -> bool:
    return any(node.op == "call_function" and _touches_complex(node) for node in all_nodes(module))


def _parts(value: Any, dtype: torch.dtype) -> Complex:
    if isinstance(value, Complex):
        return value.map(lambda part: part.to(dtype))
    if isinstance(value, Tensor):
        return Complex(value.to(dtype), torch.zeros_like(value, dtype=dtype))
    parts = (value.real, value.imag) if isinstance(value, complex) else (value, 0)
    return Complex(*(torch.scalar_tensor(each, dtype=dtype) for each in parts))


def _polar(radius: Tensor, angle: Tensor) -> Complex:
    return Complex(radius * angle.cos(), radius * angle.sin())


def _absolute(x: Complex) -> Tensor:
    return torch.hypot(*x)


def _divide(x: Complex, y: Complex) -> Complex:
    size = _absolute(y)
    return x.times(y.conjugate().map(lambda part: part / size)).map(lambda part: part / size)


def _exp(x: Complex) -> Complex:
    return _polar(x.real.exp(), x.imag)


def _log(x: Complex) -> Complex:
    return Complex(_absolute(x).log(), torch.atan2(x.imag, x.real))


def _power(x: Complex, exponent: Complex) -> Complex:
    is_zero, is_constant = ((each.real == 0) & (each.imag == 0) for each in (x, exponent))
    real, imag = _exp(_log(x).times(exponent))
    return Complex(
        torch.where(is_zero, is_constant.to(real.dtype), real), torch.where(is_zero, 0, imag)
    )


def _add(combine: Any, x: Complex, y: Complex, scale: Complex | None = None) -> Complex:
    return Complex(*map(combine, x, y if scale is None else y.times(scale)))


# Each argument of these becomes a Complex first.
_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "_conj": Complex.conjugate,
    "_conj_physical": Complex.conjugate,
    "abs": _absolute,
    "add": functools.partial(_add, torch.add),
    "angle": lambda x: torch.atan2(x.imag, x.real),
    "conj_physical": Complex.conjugate,
    "complex": lambda real, imag: Complex(real.real, imag.real),
    "div": _divide,
    "eq": lambda x, y: (x.real == y.real) & (x.imag == y.imag),
    "exp": _exp,
    "imag": lambda x: x.imag,
    "isnan": lambda x: x.real.isnan() | x.imag.isnan(),
    "log": _log,
    "ne": lambda x, y: (x.real != y.real) | (x.imag != y.imag),
    "polar": lambda radius, angle: _polar(radius.real, angle.real),
    "pow": _power,
    "real": lambda x: x.real,
    "reciprocal": lambda x: _divide(_parts(1, x.real.dtype), x),
    "sqrt": lambda x: _polar(_absolute(x).sqrt(), torch.atan2(x.imag, x.real) / 2),
    "sub": functools.partial(_add, torch.sub),
    "view_as_complex": lambda x: Complex(*x.real.unbind(-1)),
    "view_as_real": lambda x: torch.stack(tuple(x), -1),
}
# Only the first argument of these does.
_TRANSFORMS: dict[str, Callable[..., Any]] = {
    "_fft_c2c": fourier.complex_to_complex,
    "_fft_c2r": fourier.complex_to_real,
    "_fft_r2c": fourier.real_to_complex,
}


class _WithoutComplex(Interpreter):
    def run_node(self, node: Node) -> Any:
        self._node = node
        with traceback.preserve_node_meta():
            value = super().run_node(node)
        is_weight = isinstance(value, Tensor) and value.is_complex()
        return Complex(*torch.view_as_real(value).unbind(-1)) if is_weight else value

    def get_attr(self, target: Any, args: Any, kwargs: Any) -> Any:
        value = self.fetch_attr(target)
        return value if isinstance(value, Tensor) else super().get_attr(target, args, kwargs)

    def call_function(self, target: Any, args: Any, kwargs: Any) -> Any:
        node, name = self._node, getattr(target, "__name__", "").partition(".")[0]
        if name == "_assert_tensor_metadata":
            return None
        # A part need not have the strides that the complex tensor had.
        if name in ("view", "_unsafe_view") and not isinstance(args[1], torch.dtype):
            target, name = aten.reshape.default, "alias"
        if name == "_neg_view":
            return -args[0]
        if target is operator.getitem or not _touches_complex(node):
            return super().call_function(target, args, kwargs)
        values = pytree.tree_leaves([each.meta["val"] for each in (node, *node.all_input_nodes)])
        dtype = next(x.dtype.to_real() for x in values if _is_complex(x))
        if (
            result := _apply(target, name, dtype, node.meta["val"], args, kwargs)
        ) is NotImplemented:
            blocker = origin_of(node).blocker("on complex numbers")
            raise Blocked("These operators have no decomposition into real ones", [blocker])
        return Complex(*torch.broadcast_tensors(*result)) if isinstance(result, Complex) else result


def _apply(target: Any, name: str, dtype: torch.dtype, example: Any, args: Any, kwargs: Any) -> Any:
    def on_each_part(*given: Any, **options: Any) -> Any:
        """Calls the operator twice. Only float tensors and complex numbers have parts."""

        def part(index: int, x: Any) -> Any:
            has_parts = isinstance(x, Complex) or (isinstance(x, Tensor) and x.is_floating_point())
            x = x.to_real() if isinstance(x, torch.dtype) else x
            return (
                _parts(x, dtype)[index]
                if has_parts
                else (x.real, x.imag)[index]
                if isinstance(x, complex)
                else x
            )

        def call(index: int) -> Any:
            mapped = pytree.tree_map(
                functools.partial(part, index),
                (given, options),
                is_leaf=lambda x: isinstance(x, Complex),
            )
            return target(*mapped[0], **mapped[1])

        real, imag = call(0), call(1)
        return (
            list(map(Complex, real, imag))
            if isinstance(real, list | tuple)
            else Complex(real, imag)
        )

    if name in ("sym_size", "sym_numel"):
        return target(args[0].real, *args[1:])
    if name in ("_to_copy", "convert_element_type"):
        if example.is_complex():
            return _parts(args[0], dtype)
        real, imag = args[0]
        return (real != 0) | (imag != 0) if example.dtype is torch.bool else real.to(example.dtype)
    if name.endswith("_like") and not example.is_complex():
        return target(args[0].real, *args[1:], **kwargs)
    if name in ("full", "full_like", "scalar_tensor", "fill", "constant_pad_nd"):
        position = {"scalar_tensor": 0, "constant_pad_nd": 2}.get(name, 1)
        return on_each_part(*args[:position], complex((*args, 0)[position]), **kwargs)
    if name == "cat":
        args = [_parts(each, dtype) for each in args[0]], *args[1:]
    elif name in ("copy", "where"):
        args = args[0], *(_parts(x, dtype) if isinstance(x, Tensor) else x for x in args[1:])
    if name in _LINEAR.split() or name.startswith(("empty", "zeros")):
        return on_each_part(*args, **kwargs)
    if name in _TRANSFORMS:
        return _TRANSFORMS[name](_parts(args[0], dtype), *args[1:])
    if name in ("mul", "div") and not isinstance(args[1], Complex | complex):
        return _parts(args[0], dtype).map(lambda part: target(part, args[1]).to(dtype))
    if name == "pow" and isinstance(args[1], int) and 0 < args[1] <= 4:
        return functools.reduce(Complex.times, [args[0]] * args[1])
    if name in _PRODUCTS.split():
        return _parts(args[0], dtype).times(_parts(args[1], dtype), getattr(torch, name))
    if name in _ARITHMETIC:
        return _ARITHMETIC[name](*(_parts(each, dtype) for each in (*args, *kwargs.values())))
    return NotImplemented


def as_real_module(program: torch.export.ExportedProgram) -> torch.nn.Module:
    """Returns a module that computes the same in real numbers, with the same names for weights."""
    inner = program.module(check_guards=False)

    class Real(torch.nn.Module):
        def forward(self, *tensors: Tensor) -> Any:
            results = _WithoutComplex(self, graph=inner.graph).run(
                *tensors, enable_io_processing=False
            )
            return tuple(each.contiguous() if each.dim() < 4 else each for each in results)

    module = Real()
    for node in inner.graph.find_nodes(op="get_attr"):
        name = node.target.partition(".")[0]
        setattr(module, name, getattr(inner, name))
    return module
