"""XNNPACK's partitioner, without the nodes that XNNPACK accepts but miscomputes or fails on.

It also patches ExecuTorch, which has no option for the sizes that it declares, and which merges
partitions slowly.
"""

import contextlib
import graphlib
from collections.abc import Iterator
from typing import Any
from unittest import mock

import torch
from executorch.backends.transforms import get_shape
from executorch.backends.xnnpack._passes import convert_to_linear
from executorch.backends.xnnpack.operators import node_visitor
from executorch.backends.xnnpack.partition.config import ALL_PARTITIONER_CONFIGS
from executorch.backends.xnnpack.partition.graphs import bilinear_2d, sdpa
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.exir.backend.canonical_partitioners.group_partitioner import GroupBasedPartitioner
from executorch.exir.sym_util import eval_shape

_MAX_RANK = 6  # XNNPACK finds a tensor with more axes only when the program is loaded.


def warm_up() -> None:
    """Traces the patterns that two of XNNPACK's passes look for, which takes seconds."""
    bilinear_2d.get_graphs_dict()
    sdpa.get_graphs()


@contextlib.contextmanager
def sized_for_typical_inputs() -> Iterator[None]:
    """Declares XNNPACK's tensors at the traced sizes, where ExecuTorch would use the largest.

    XNNPACK fills a workspace for at least the declared sizes, and grows it for larger inputs.
    """

    def traced_shape(node: Any) -> list[int]:
        shape = eval_shape(node.meta["val"].shape)
        return list(get_shape(node) if None in shape else shape)

    with (
        mock.patch.object(node_visitor, "get_shape", traced_shape),
        mock.patch.object(convert_to_linear, "get_shape", traced_shape),
    ):
        yield


class _Partitioner(XnnpackPartitioner):  # type: ignore[misc]
    def generate_partitions(self, program: Any) -> Any:
        """Delegates each operator by itself if the merged partitions would form a cycle."""
        with mock.patch.object(GroupBasedPartitioner, "_can_merge_partitions", _can_merge):
            partitions = super().generate_partitions(program)
        owners = {node: number for number, each in enumerate(partitions) for node in each.nodes}
        order = graphlib.TopologicalSorter[Any]()
        for node in program.graph.nodes:
            own = owners.get(node, node)
            sources = {owners.get(x, x) for x in node.all_input_nodes if x.op != "placeholder"}
            order.add(own, *sources - {own})
        try:
            order.prepare()
        except graphlib.CycleError:
            return self.generate_per_op_partitions(program)
        return partitions


def _can_merge(self: Any, first: int, second: int, partitions: Any) -> bool:
    """Returns whether no path leaves the two partitions and comes back.

    ExecuTorch asks this of every pair, and its own answer scans the rest of the graph each time.
    """
    nodes = {*partitions[first].nodes, *partitions[second].nodes}
    users = (user for node in nodes for user in node.users if user not in nodes)
    return all(nodes.isdisjoint(self.dependency_viewer.downstreams_of(user)) for user in users)


def partitioner() -> XnnpackPartitioner:
    return _Partitioner([_restricted(config) for config in ALL_PARTITIONER_CONFIGS])


def _restricted(config: Any) -> type:
    def check_constraints(self: Any, node: torch.fx.Node, program: Any) -> bool:
        if _is_unsafe(node) or _may_view_state(node, program):
            return False
        return bool(config.check_constraints(self, node, program))

    return type(config.__name__, (config,), {"check_constraints": check_constraints})


def _is_unsafe(node: Any) -> bool:
    values = (each.meta.get("val") for each in (node, *node.all_input_nodes))
    if any(isinstance(value, torch.Tensor) and value.dim() > _MAX_RANK for value in values):
        return True
    match _name(node):
        case "aten::avg_pool2d" | "aten::exp" | "aten::max" | "aten::maximum" | "aten::minimum":
            return True  # They would turn NaN into a number.
        case "aten::rsqrt" | "aten::sqrt":
            return True  # They would turn zero or infinity into NaN.
        case "aten::log":
            return True  # With AVX2, it would turn NaN and infinity into a number.
        case "aten::cos" | "aten::sin":
            return True  # They lose digits on large angles.
        case "dim_order_ops::_clone_dim_order":
            # XNNPACK drops the copy, and then fails to return both that and its source.
            return len(node.args[0].users) > 1
        case "aten::permute_copy":
            return bool(node.meta["val"].dim() == 0)
        case "aten::unsqueeze_copy":
            return _has_several_dynamic_axes(node)
        case "aten::gelu":
            return bool(node.kwargs.get("approximate") == "tanh")
        case "aten::addmm":
            return any(node.kwargs.get(factor, 1) != 1 for factor in ("alpha", "beta"))
        case "aten::upsample_bilinear2d":
            # XNNPACK derives the scale from the sizes, which differs once they are rounded.
            return any(scale % 1 for scale in node.args[3] or ())
        case "aten::prelu":
            return bool(node.meta["val"].dim() != 4)
        case "aten::convolution":
            # In one dimension XNNPACK adds a reshape.
            return node.meta["val"].dim() == 3 and _has_several_dynamic_axes(node)
        case "aten::_native_batch_norm_legit_no_training":
            before = node.args[0]
            if _name(before) != "aten::convolution":
                return False
            *_, transposed, _, groups = before.args
            return _is_unsafe(before) or bool(transposed and groups > 1)
    return False


def _may_view_state(node: Any, program: Any) -> bool:
    """Whether it is a view of an input or a scatter's result. That is free, but XNNPACK copies."""
    if _name(node) != "aten::view_copy":
        return False
    source = node.args[0]
    is_input = source.name in program.graph_signature.user_inputs
    return is_input or _name(source) == "aten::index_put" or _may_view_state(source, program)


def _has_several_dynamic_axes(node: Any) -> bool:
    """Whether the result has more dynamic axes than the one that XNNPACK's reshape allows."""
    return sum(not isinstance(length, int) for length in node.meta["val"].shape) > 1


def _name(node: Any) -> str:
    return str(node.target._schema.name) if hasattr(node.target, "_schema") else ""
