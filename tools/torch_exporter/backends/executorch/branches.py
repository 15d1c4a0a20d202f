"""Corrects options ExecuTorch lowers `torch.cond`."""

import functools
import operator

import torch
from executorch.exir.dialects._ops import ops as exir_ops

from torch_exporter.capture.branch_constants import add_constant


def copy_weights(program: torch.export.ExportedProgram, prefix: str) -> None:
    """Gives each `cond` its own copy of a weight that XNNPACK may want to hold as well.

    Each method needs its own prefix, since a separate file of weights holds them all by name.
    """
    tensors = {**program.state_dict, **program.constants}
    targets = {spec.arg.name: spec.target for spec in program.graph_signature.input_specs}
    for cond in program.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        for operand in cond.all_input_nodes:
            value = tensors.get(targets.get(operand.name) or "")
            if isinstance(value, torch.Tensor) and len(operand.users) > 1:
                copy = add_constant(program, prefix, value.detach().clone(), operand)
                cond.replace_input_with(operand, copy)
    program.graph_module.recompile()


def copy_results(module: torch.fx.GraphModule) -> None:
    """Copies each result out of the memory that all branches share, before the next one runs."""
    for cond in module.graph.find_nodes(op="call_function", target=torch.ops.higher_order.cond):
        for branch in cond.args[1:3]:
            copy_results(getattr(module, branch.target))
        for result in list(cond.users):
            cond.append(result)
            with module.graph.inserting_after(result):
                copy = module.graph.call_function(exir_ops.edge.aten.clone.default, (result,))
            copy.meta = dict(result.meta)
            result.replace_all_uses_with(copy, functools.partial(operator.is_not, copy))
    module.recompile()
