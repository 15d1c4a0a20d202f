"""Patches Inductor's optimization passes with conditions that they fail to check.

A pattern matches any number in place of the one that it was written with, and ignores keyword
arguments that it does not name. Some passes also overlook that a buffer is overwritten later. All
of this is private API. tests/conformance and tests/unit/aoti have a model for each patch.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import torch
from torch._inductor import config, pattern_matcher
from torch._inductor.dependencies import MemoryDep
from torch._inductor.fx_passes import fuse_attention, mkldnn_fusion, post_grad, reinplace
from torch._inductor.fx_utils import get_node_storage
from torch._inductor.scheduler import Scheduler
from torch._inductor.virtualized import V
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true, sym_eq

from torch_exporter.lowering.strides import are_known_equal

aten = torch.ops.aten


@contextlib.contextmanager
def applied() -> Iterator[None]:
    in_place = {
        operator: dataclasses.replace(entry, extra_check=_both(entry.extra_check, _may_overwrite))
        for operator, entry in reinplace.inplaceable_ops.items()
    }
    with (
        _also_requiring(post_grad, "same_meta", _copy_is_redundant),
        _also_requiring(Scheduler, "fusable_weak_dep", _reads_only_what_it_writes),
        _also_requiring(mkldnn_fusion, "_can_be_inplace", _is_not_aliased),
        mock.patch.dict(reinplace.inplaceable_ops, in_place),
        _checking_matches(),
        mock.patch.object(fuse_attention, "_scaled_dot_product_attention", _fused_attention),
        _without_packing_filters(),
        # This pass computes in float32 whatever the dtype, and checks no index.
        config.patch(optimize_scatter_upon_const_tensor=False),
    ):
        yield


def _without_packing_filters() -> contextlib.AbstractContextManager[Any]:
    """Stops freezing from packing filters for the build machine, which is slow on any other."""
    pack: Any = mkldnn_fusion.CpuMkldnnDeviceOp.pack_conv_weight

    def keep(self: Any, graph: Any, transposed: bool, weight: Any, params: Any, size: Any) -> Any:
        is_one = [isinstance(length, int) and length == 1 for length in size]
        # With plain filters, oneDNN's result follows its input's layout, which must be unambiguous.
        if transposed or len(size) != 4 or is_one[1] or all(is_one[2:]):
            return pack(self, graph, transposed, weight, params, size)
        return weight

    return mock.patch.object(mkldnn_fusion.CpuMkldnnDeviceOp, "pack_conv_weight", keep)


def _also_requiring(owner: object, predicate: str, condition: Callable[..., bool]) -> Any:
    return mock.patch.object(owner, predicate, _both(getattr(owner, predicate), condition))


def _both(first: Callable[..., bool], second: Callable[..., bool]) -> Callable[..., bool]:
    return lambda *arguments: first(*arguments) and second(*arguments)


def _checking_matches() -> contextlib.AbstractContextManager[Any]:
    """Adds `_is_exact` to each pattern when its pass runs, since passes register them lazily."""
    apply = pattern_matcher.PatternMatcherPass.apply

    def apply_checked(self: Any, graph: Any) -> int:
        entries = {id(each): each for group in self.patterns.values() for each in group}.values()
        originals = [(each, each.extra_check) for each in entries]
        for entry, check in originals:
            entry.extra_check = _both(functools.partial(_is_exact, entry), check)
        try:
            return apply(self, graph)
        finally:
            for entry, check in originals:
                entry.extra_check = check

    return mock.patch.object(pattern_matcher.PatternMatcherPass, "apply", apply_checked)


def _is_exact(entry: Any, match: pattern_matcher.Match) -> bool:
    """Whether the rewrite gives the same result as the matched operators."""
    if any(x.kwargs.get("alpha", 1) != 1 or x.kwargs.get("rounding_mode") for x in match.nodes):
        return False
    if (getattr(entry, "pattern_name", None) or "").startswith("_sfdp"):
        return _is_plain_attention(match)
    match getattr(getattr(entry, "handler", None), "__name__", ""):
        case "mul_softmax_pattern" | "div_softmax_pattern":
            # The rewrite subtracts the maximum before it scales, and integers would wrap around.
            scores, scale = match.kwargs["inp"], match.kwargs["other"]
            if isinstance(scale, Node) and not isinstance(scale.meta["val"], torch.Tensor):
                return False  # It would need the sign of a number that varies.
            return isinstance(scores, Node) and scores.meta["val"].is_floating_point()
        case "cat_splitwithsizes_replace" | "splitwithsizes_cat_replace":
            # These return their operands, which must then not be promoted or overwritten.
            operands = torch.utils._pytree.tree_leaves(match.kwargs["input_"])
            storages = map(get_node_storage, operands)
            has_one_dtype = len({each.meta["val"].dtype for each in operands}) == 1
            return has_one_dtype and _overwritten(operands[0].graph).keys().isdisjoint(storages)
        case "folded_op":
            return _folds_along_channels(match.output_node())
    return not _loses_nan(match)


def _loses_nan(match: pattern_matcher.Match) -> bool:
    """Whether the match fuses a ReLU or clamp into oneDNN, which turns NaN into a number."""
    targets = {node.target for node in match.nodes}
    is_onednn = any(getattr(each, "namespace", "") == "mkldnn" for each in targets)
    clamps = (aten.relu.default, aten.clamp_min.default, aten.clamp_max.default)
    return is_onednn and not targets.isdisjoint(clamps)


def _is_plain_attention(match: pattern_matcher.Match) -> bool:
    """Whether it is softmax(q @ k.mT * scale, -1) @ v.

    Under a mask, the fused kernel gives zeros for a row that sees no key, where this gives NaN.
    """
    tensors = {name for name, each in match.kwargs.items() if isinstance(each, Node)}
    if tensors != {"query", "key", "value"}:
        return False
    operands = [match.kwargs[name] for name in ("query", "key", "value")]
    query = operands[0].meta["val"]
    # Some patterns take the heads after the sequence, and swap the two.
    swaps_heads = sum(node.target is aten.permute.default for node in match.nodes) > 1
    shapes = (each.meta["val"].shape for each in operands)
    batch, *others = ((x[0], *x[2:-1]) if swaps_heads else x[:-2] for x in shapes)

    def is_as_in_pattern(node: Any) -> bool:
        result, rank = node.meta["val"], node.meta["val"].dim()
        if result.dtype not in (query.dtype, torch.float32):
            return False
        if node.target in (aten.amax.default, aten.sum.dim_IntList):
            return [axis % rank for axis in node.args[1]] == [rank - 1]
        if node.target is aten.permute.default:
            is_swap = swaps_heads and node.args[0] in operands
            wanted = [0, 2, 1, 3] if is_swap else [*range(rank - 2), rank - 1, rank - 2]
            return [axis % rank for axis in node.args[1]] == wanted
        source = node.all_input_nodes[0].meta["val"]
        if node.target in (aten.view.default, aten._unsafe_view.default, aten.reshape.default):
            is_for_bmm = all(user.target is aten.bmm.default for user in node.users)
            keeps_batch = is_for_bmm or are_known_equal(result.shape[:-2], batch)
            return keeps_batch and are_known_equal(result.shape[-2:], source.shape[-2:])
        return node.target is not aten.expand.default or are_known_equal(result.shape, source.shape)

    return all(are_known_equal(batch, each) for each in others) and all(
        map(is_as_in_pattern, match.nodes)
    )


def _fused_attention(query: torch.Tensor, key: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    """Runs fused attention, with NaN as in softmax where all of a query's scores are infinite."""
    result = aten.scaled_dot_product_attention(query, key, *args, **kwargs)
    is_bad_query, is_bad_key = (~each.isfinite().all(-1, keepdim=True) for each in (query, key))
    return torch.where(is_bad_query | is_bad_key.all(-2, keepdim=True), torch.nan, result)


def _folds_along_channels(binary: Any) -> bool:
    """Whether freezing may fold this operator's constant into the convolution before it."""
    convolution = next((x for x in binary.all_input_nodes if x.op == "call_function"), None)
    if not convolution or convolution.target is not aten.convolution.default:
        return False
    # Inductor keeps all plain numbers under one name, and aligns a tensor from its first axis.
    others = [each.meta["val"] for each in binary.all_input_nodes if each is not convolution]
    rank, is_transposed = convolution.meta["val"].dim(), convolution.args[6]
    return not is_transposed and any(x.numel() == 1 or x.dim() >= rank - 1 for x in others)


def _overwritten(graph: torch.fx.Graph) -> dict[Any, Any]:
    """Returns the storage of each piece of state that is written, with that of its new value."""
    writes = graph.find_nodes(op="call_function", target=aten.copy_.default)
    return {get_node_storage(each.args[0]): get_node_storage(each.args[1]) for each in writes}


def _copy_is_redundant(copy: Node, source: Node) -> bool:
    """Whether a copy may be removed: its source is not overwritten, nor its offset relied on."""
    if get_node_storage(copy) == get_node_storage(source):
        return True
    offsets = (each.meta["val"].storage_offset() for each in (copy, source))
    is_strided = any(user.target is aten.as_strided.default for user in copy.users)
    if is_strided and not statically_known_true(sym_eq(*offsets)):
        return False
    return get_node_storage(source) not in _overwritten(copy.graph)


def _may_overwrite(scatter: Any) -> bool:
    """Whether a scatter may write into its first operand, and not into a copy."""
    storage = get_node_storage(scatter.args[0])
    others = torch.utils._pytree.tree_leaves(scatter.args[1:])
    if any(isinstance(each, Node) and get_node_storage(each) == storage for each in others):
        return False
    final = _overwritten(scatter.graph).get(storage)
    if final is None:
        return True
    # Its result lives in the state then. The last write must not replace what is still wanted.
    outputs = map(get_node_storage, scatter.graph.output_node().all_input_nodes)
    return _leads_only_to(scatter, final) and get_node_storage(scatter) not in outputs


def _leads_only_to(node: Node, storage: Any) -> bool:
    """Whether that storage holds the node's value, or that of further scatters into it."""
    return get_node_storage(node) == storage or any(
        user.target in reinplace.inplaceable_ops
        and user.args[0] is node
        and _leads_only_to(user, storage)
        for user in node.users
    )


def _is_not_aliased(addend: Any) -> bool:
    """Whether a convolution may add its result into this tensor, which no other may then see."""
    operands = V.graph.current_node.all_input_nodes
    related = (each for operand in operands for each in (operand, *operand.users))
    has_views = any(getattr(each.target, "is_view", False) for each in related)
    return addend.get_name() not in V.graph.constants and not has_views


def _reads_only_what_it_writes(scheduler: Any, dependency: Any, reader: Any, writer: Any) -> bool:
    """Whether one loop may both read a buffer and overwrite it.

    Inductor asks this too, but overlooks reads under the new name that an earlier write gave it.
    """
    original = scheduler.mutation_real_name
    (write,) = (x for x in writer.read_writes.writes if x.name == dependency.mutating_buf)
    return all(
        isinstance(read, MemoryDep) and (read.index, read.size) == (write.index, write.size)
        for read in reader.read_writes.reads
        if original.get(read.name, read.name) == original[dependency.mutating_buf]
    )
