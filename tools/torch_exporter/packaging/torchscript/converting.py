"""Scripts or traces the user's module, and finds out what it changes."""

import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.utils import _pytree as pytree

from torch_artifacts.signature import MethodSignature, Signature
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.user_model import UserModel

_HARMLESS_WARNING = r"torch\.\w+ results are registered as constants"
_GET_DATA = vars(torch._C.TensorBase)["data"].__get__
_READ_VALUES = ("allclose", "data", "equal", "is_nonzero")
_USE_SCRIPT = 'Use `mode = "script"`.'


class _RejectUntraceable(torch.overrides.TorchFunctionMode):
    """Rejects the functions that hand a tensor's values to Python without a tracer warning."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = "data" if func == _GET_DATA else getattr(func, "__name__", "")
        copies = name in ("tensor", "as_tensor", "new_tensor") and any(
            isinstance(leaf, torch.Tensor)
            for leaf in pytree.tree_leaves(args[name == "new_tensor" :])
        )
        if torch.jit.is_tracing() and (copies or name in _READ_VALUES):
            raise ExportError(f"a trace would keep what `{name}` gave in one call. {_USE_SCRIPT}")
        return func(*args, **(kwargs or {}))


def scripted(module: torch.nn.Module, signature: Signature) -> Any:
    if module._forward_hooks or module._forward_pre_hooks:
        raise ExportError("the runtimes would not run the module's own hooks. Wrap it in another.")
    for name in signature.methods.keys() - {"forward"}:
        torch.jit.export(getattr(type(module), name))
    with while_doing("scripting the module"):
        return torch.jit.script(module)


def traced(module: torch.nn.Module, model: UserModel, signature: Signature) -> Any:
    """Traces the module, at sizes above 1, since a size of 1 would look like a broadcast."""
    sizes = {name: max(dim.typical, min(2, dim.max)) for name, dim in model.spec.dims.items()}
    examples = {}
    for name, method in signature.methods.items():
        call = model.inputs(name, sizes, 0)
        ordered = sorted(method.parameters, key=lambda each: each.position or 0)
        if [each.position for each in ordered] != list(range(len(ordered))):
            raise ExportError(
                f"a trace takes only the first parameters of '{name}', with none left out. "
                f"{_USE_SCRIPT}"
            )
        examples[name] = (*call.args, *(call.kwargs[x.name] for x in ordered[len(call.args) :]))
    if not all(isinstance(leaf, torch.Tensor) for leaf in pytree.tree_leaves(examples)):
        raise ExportError(f"a trace takes only tensors as inputs. {_USE_SCRIPT}")
    before = [(each, each.clone()) for each in module.buffers()]

    def trace() -> Any:
        result = torch.jit.trace_module(module, examples, check_trace=False, strict=False)
        for buffer, initial in before:
            buffer.copy_(initial)
        return result

    with (
        while_doing("tracing the module"),
        torch.no_grad(),
        warnings.catch_warnings(record=True, action="ignore") as caught,
    ):
        warnings.simplefilter("always", torch.jit.TracerWarning)
        warnings.filterwarnings("ignore", _HARMLESS_WARNING)
        warnings.filterwarnings("ignore", module=r"torch\.(?!jit)")
        result = trace()
        # This needs a second trace, since under a mode all warnings point at this file.
        with warnings.catch_warnings(action="ignore"), _RejectUntraceable():
            trace()
    for each in caught:
        raise ExportError(
            f"a trace would keep what one call did at {Path(each.filename).name}:{each.lineno}: "
            f"{str(each.message).partition('. ')[0]}. {_USE_SCRIPT}"
        )
    return result


def parameter_names(module: Any, method: MethodSignature) -> list[str]:
    """Returns the names that TorchScript has for the method's parameters."""
    declared = module._c._get_method(method.name).schema.arguments[1:]
    return [x.name if x.position is None else declared[x.position].name for x in method.parameters]


def changes_its_buffers(module: Any, signature: Signature) -> bool:
    """Returns whether a method may write a buffer. Writing another attribute is an ExportError."""
    buffers = {path.rpartition(".")[2] for path, _ in module.named_buffers()}
    graphs = [module._c._get_method(name).inlined_graph for name in signature.methods]
    changes = False
    for node in (node for graph in graphs for node in _nodes(graph)):
        if node.kind() == "prim::SetAttr" and node.s("name") not in buffers:
            # `reset` would not restore it.
            raise ExportError(
                f"the module assigns to '{node.s('name')}', which is not a buffer. Keep state in "
                "buffers, with register_buffer."
            )
        # A schema marks an argument that is written as `Tensor(a!)`.
        writes = not node.kind().startswith("torch_artifacts::") and "!)" in node.schema()
        changes |= writes or node.kind() == "prim::SetAttr"
    return changes


def _nodes(block: Any) -> Iterator[Any]:
    for node in block.nodes():
        yield node
        for inner in node.blocks():
            yield from _nodes(inner)
