"""Runs the user's model in eager PyTorch, behind the same flat interface as an artifact."""

from collections.abc import Sequence

import torch

from torch_artifacts.errors import InputError
from torch_artifacts.signature import MethodSignature, Signature
from torch_artifacts.tensors import flatten_result
from torch_exporter.errors import ExportError, while_doing
from torch_exporter.model.user_model import UserModel


class Eager:
    """Calls a model's methods on flat tensors. Create it while the model has its initial state."""

    def __init__(self, model: UserModel, signature: Signature) -> None:
        self._model = model
        # These example arguments supply the pytree structure, in the model's own classes.
        self._templates = {x: model.inputs(x, model.smallest_sizes, 0) for x in signature.methods}
        self._buffers = [(each, dict(each._buffers)) for each in model.module.modules()]
        tensors = {**model.module.state_dict(keep_vars=True), **dict(model.module.named_buffers())}
        state = [tensors[spec.name] for spec in signature.state]
        self._state = [(tensor, tensor.detach().clone()) for tensor in state]

    @torch.no_grad()
    def reset(self) -> None:
        # A method may assign a new tensor to a buffer, or change the old one in place.
        for module, buffers in self._buffers:
            module._buffers.update(buffers)
        for tensor, initial in self._state:
            tensor.copy_(initial)

    @torch.no_grad()
    def __call__(
        self, method: MethodSignature, inputs: Sequence[torch.Tensor]
    ) -> list[torch.Tensor]:
        copies = [
            torch.empty_strided(each.shape, spec.strides(each.shape), dtype=each.dtype).copy_(each)
            for spec, each in zip(method.inputs, inputs, strict=True)
        ]
        call = self._templates[method.name].with_inputs(method, copies)
        shapes = [list(each.shape) for each in inputs]
        with while_doing(f"running '{method.name}' in eager PyTorch on shapes {shapes}"):
            result = self._model.entry_point(method.name)(*call.args, **call.kwargs)
        try:
            return [output.clone() for output in flatten_result(method, result, copies)]
        except InputError as error:
            raise ExportError(
                f"what '{method.name}' returns on shapes {shapes} differs from what was traced: "
                f"{error}. Only tensors and their sizes may change from call to call."
            ) from None
