"""Detects randomly initialized weights, so that a forgotten checkpoint fails the build."""

from collections.abc import Collection, Iterable
from unittest import mock

import torch

from torch_exporter.errors import ExportError
from torch_exporter.model.user_model import UserModel, identical, named_tensors


def find(model: UserModel) -> set[str]:
    """Returns the names of the tensors that another seed would change. It may rebuild the model."""
    if model.spec.seed is not None or not (first := _unloaded(model)):
        return set()
    # A seed that the factory sets for itself makes its values no less random.
    seed = torch.manual_seed
    with mock.patch.object(torch, "manual_seed", lambda given: seed(given + 1)):
        model.rebuild(seed=1)
    other = _unloaded(model)
    names = {
        name
        for name, each in first.items()
        if not identical(each, other[name])
        or (model.import_was_random and each is other[name] and each.requires_grad)
    }
    del first, other
    model.rebuild(seed=0)
    return names


def reject(model: UserModel, found: Collection[str], read: Iterable[torch.Tensor] | None) -> None:
    """Raises ExportError if a weight in `read` is random or ignored. None stands for all."""
    if model.spec.seed is not None:
        return
    addresses = {each.untyped_storage().data_ptr() for each in read or ()}

    def is_read(tensor: object) -> bool:
        return isinstance(tensor, torch.Tensor) and tensor.untyped_storage().data_ptr() in addresses

    # With a checkpoint, unread tensors are harmless, such as an unused head or weight_norm's copy.
    check_all = read is None or not model.spec.weights
    used = [name for name, each in named_tensors(model.module) if check_all or is_read(each)]
    names = [name for name in used if name in found]
    if model.import_was_random:
        names += [name for name, each in vars(model.main).items() if is_read(each)]
    if names:
        raise ExportError(
            f"the factory gives random values to {_first_few(names)}. Name a checkpoint that holds "
            "them in `weights`, or set `seed` to accept random values."
        )
    if names := [name for name in used if name in model.loaded.left_out]:
        raise ExportError(
            f"`ignore_keys` covers {_first_few(names)}, which the model uses. Put them in the "
            "checkpoint, make them buffers that are not persistent, or set `seed` to accept the "
            "factory's values."
        )


def _unloaded(model: UserModel) -> dict[str, torch.Tensor]:
    """Returns the tensors that come from neither the checkpoint nor a submodel."""
    parts = [each for part in model.submodels.values() for _, each in named_tensors(part.module)]
    known = {id(each) for each in (*model.loaded.tensors, *parts)}
    return {name: each for name, each in named_tensors(model.module) if id(each) not in known}


def _first_few(names: list[str]) -> str:
    return ", ".join(names[:5]) + (" and more" if len(names) > 5 else "")
