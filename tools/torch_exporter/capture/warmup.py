"""Does the slow, one-time setup of torch.export, so that a worker's actions can share it.

`run_decompositions` looks up all composite operators again for each namespace. This replaces that
private function with a cached one. If the function moves, every capture fails.
"""

import importlib

import torch
from torch._export import utils

_IMPORTED_ON_FIRST_USE = ("sympy.physics.units", "sympy.tensor.tensor", "torch.export._trace")
_look_up_all = utils._materialize_cpp_cia_ops
_known: list[str] = []


def warm_up() -> None:
    for name in _IMPORTED_ON_FIRST_USE:
        importlib.import_module(name)
    utils._materialize_cpp_cia_ops = _look_up_if_new
    _look_up_if_new()


def _look_up_if_new() -> None:
    registered = torch._C._dispatch_get_registrations_for_dispatch_key("CompositeImplicitAutograd")
    if registered != _known:
        _look_up_all()
        _known[:] = registered
