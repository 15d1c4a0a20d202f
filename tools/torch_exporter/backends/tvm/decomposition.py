"""Decomposes a method into the operators that torch_kernels can lower.

`torch._decomp` is private, but only it reaches beyond the core operator set.
"""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch._decomp import decomposition_table

from torch_artifacts.signature import Signature
from torch_exporter.capture import guards
from torch_exporter.capture.graph import Graph
from torch_exporter.lowering import complex_numbers, decompositions, method_export, symbols
from torch_exporter.lowering.rewriting import WITHOUT_ATEN, RewritingInterpreter
from torch_kernels.ops.registry import aten, lowering_of


class _Interpreter(RewritingInterpreter):
    rewrites = WITHOUT_ATEN


def _linspace(rewrite: Callable[..., Any], start: Any, end: Any, steps: Any, **kwargs: Any) -> Any:
    """Truncates the ends first if the dtype is an integer, as the eager kernel does."""
    if not (kwargs.get("dtype") or torch.float32).is_floating_point:
        start, end = torch.sym_int(start), torch.sym_int(end)
    return rewrite(start, end, steps, **kwargs)


@functools.cache
def _table() -> Mapping[Any, Callable[..., Any]]:
    more = {
        operator: function
        for operator, function in decomposition_table.items()
        if isinstance(operator, torch._ops.OpOverload) and operator.namespace == "aten"
    }
    table = more | torch.export.default_decompositions().materialize() | decompositions.TABLE
    # These two decompositions differ from eager. The first one gets its second result wrong.
    del table[aten._scaled_dot_product_flash_attention_for_cpu.default]
    table[aten.linspace.default] = functools.partial(_linspace, table[aten.linspace.default])
    return {
        operator: function
        for operator, function in table.items()
        if not lowering_of(operator) and operator not in complex_numbers.KEPT_WHOLE
    }


def decomposed(graph: Graph, signature: Signature, name: str) -> torch.export.ExportedProgram:
    """Returns a program from weights, state and inputs to the outputs and the new state."""
    # These are never read, and so the system never gives them memory.
    weights = {each: spec.empty() for each, spec in graph.weights.items()}
    module = method_export.module_for(graph, signature, name, weights, interpreter=_Interpreter)
    with guards.suppressed_in_convolutions():
        program = method_export.decomposed(
            module, signature, name, lambda each: each.run_decompositions(dict(_table()))
        )
    arguments = method_export.argument_specs(signature, name)
    symbols.require_every_size(program.graph_module, arguments, signature.dims, "TVM")
    return program
