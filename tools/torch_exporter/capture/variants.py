"""Traces a method once for each part of its dims' ranges that needs a graph of its own.

Most methods need just one. A branch on a size, such as `if seq == 1`, a dim that starts at 0, or an
optional input each call for more. The runtime picks among them by the shapes of a call's inputs.
"""

import math
from collections.abc import Mapping

from torch_artifacts.signature import Dim, MethodSignature, Variant
from torch_exporter.capture import derived_axes, varying_inputs
from torch_exporter.capture.cuts import MAX_VARIANTS, Cut, RangeError, is_hopeless
from torch_exporter.capture.input_shapes import infer_inputs
from torch_exporter.capture.tracing import Traced, Tracer
from torch_exporter.capture.variant_signatures import variant_names, with_variants
from torch_exporter.errors import ExportError
from torch_exporter.model.user_model import UserModel

_Plan = tuple[Mapping[str, Dim], tuple[str, ...]]  # A variant's dims, and its absent inputs.


class Variants:
    """The traces of one method, which together cover all of its calls."""

    def __init__(self, model: UserModel, method: str) -> None:
        varying = varying_inputs.find(model, method)
        self._tracer = Tracer(model, method, *infer_inputs(model, method, varying))
        self._dims = {x: model.spec.dims[x] for x in self._tracer.signature.dim_names()}
        self._first_error: ExportError | None = None
        self._cuts: list[Cut] = []
        self.traces: list[Traced] = []

        plans: list[_Plan] = [(self._dims, ())]
        for name in self._dims:  # Tracing and compilers assume that a symbolic size is never 0.
            starts = derived_axes.first_nonzero(self._tracer.signature.inputs, self._dims, name)
            cut = Cut(name, [1, *starts])
            plans = [(part, ()) for dims, _ in plans for part in cut.parts(dims)]
        for spec in (spec for spec in self._tracer.signature.inputs if spec.optional):
            plans += [(dims, (*absent, spec.name)) for dims, absent in plans]
        if len(plans) > MAX_VARIANTS:
            raise ExportError(
                f"'{method}' needs {len(plans)} graphs, but the limit is {MAX_VARIANTS}. Each "
                "optional input and each dim that starts at 0 doubles their number."
            )
        self._trace_all(plans)

    def split(self, name: str, error: RangeError) -> None:
        """Replaces the variant of that name with one for each part, or raises the error."""
        traced = self.traces.pop(self.names().index(name))
        self._trace_all(self._parts((traced.dims, traced.absent), error, 0))

    def names(self) -> list[str]:
        return variant_names(self._tracer.signature.name, len(self.traces))

    def signature(self) -> MethodSignature:
        variants = [
            Variant(name, each.dims, each.absent, each.outputs)
            for name, each in zip(self.names(), self.traces, strict=True)
        ]
        return with_variants(self._tracer.signature, variants)

    def _trace_all(self, plans: list[_Plan]) -> None:
        while plans:
            # The most general one goes first, since it decides the structure of the result.
            plans.sort(key=_generality)
            plan, updates = plans.pop(), self._tracer.signature.updates
            try:
                traced = self._tracer.trace(*plan)
            except RangeError as error:
                plans += self._parts(plan, error, len(plans))
                continue
            if self._tracer.signature.updates != updates:  # Every variant must return those inputs.
                plans += [(each.dims, each.absent) for each in self.traces]
                self.traces.clear()
            self.traces.append(traced)
        self.traces.sort(key=lambda each: _generality((each.dims, each.absent)), reverse=True)

    def _parts(self, plan: _Plan, error: RangeError, waiting: int) -> list[_Plan]:
        self._first_error = self._first_error or error
        (dims, absent), cut = plan, error.cut
        if not cut or cut.dim not in dims:
            raise error
        self._cuts.append(cut)
        parts, room = cut.parts(dims), MAX_VARIANTS - waiting - len(self.traces)
        if is_hopeless(self._cuts, self._dims) or not 1 < len(parts) <= room:
            raise self._first_error
        return [(part, absent) for part in parts]


def _generality(plan: _Plan) -> tuple[int, int]:
    dims, absent = plan
    return -len(absent), math.prod(dim.max - dim.min + 1 for dim in dims.values())
