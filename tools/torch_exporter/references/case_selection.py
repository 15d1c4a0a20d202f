"""Chooses the cases that test a signature."""

import dataclasses
from collections.abc import Iterator, Mapping

from torch_artifacts.signature import MethodSignature, Signature
from torch_exporter.references.input_generator import InputGenerator, Recipe, input_bytes

USER_CASES_SEED = 7
MAX_INPUT_BYTES = 64 * 2**20  # Of one call.
_SEQUENCE_ROUNDS = 3


@dataclasses.dataclass(frozen=True)
class PlannedCase:
    name: str
    calls: list[tuple[str, Recipe]]
    # Eager must accept this many calls. The rest are synthetic, so the model may reject them.
    required: int

    def input_bytes(self, signature: Signature) -> int:
        """Returns the size of the inputs of its largest generated call."""
        return max(
            input_bytes(signature.methods[method], recipe["sizes"]) if "sizes" in recipe else 0
            for method, recipe in self.calls
        )


def generated(
    signature: Signature, generator: InputGenerator, *, first_seed: int, maxima: bool
) -> Iterator[PlannedCase]:
    """Yields cases at the smallest, typical and, with `maxima`, largest sizes, with new seeds.

    A variant that runs neither of the first two gets a case too.
    """
    seeds = iter(range(first_seed, 2**31))
    smallest = {name: dim.min for name, dim in signature.dims.items()}
    not_empty = {name: min(max(dim.min, 1), dim.max) for name, dim in signature.dims.items()}
    typical = {name: dim.typical for name, dim in signature.dims.items()}

    def call(
        method: MethodSignature, sizes: Mapping[str, int], vary: bool = False
    ) -> tuple[str, Recipe]:
        own = {name: sizes[name] for name in method.dim_names()}
        return method.name, {"seed": next(seeds), "sizes": own, "vary": vary}

    for name, method in signature.methods.items():
        yield PlannedCase(f"{name}/smallest", [call(method, smallest)], 1)
        yield PlannedCase(f"{name}/typical", [call(method, typical)], 1)
        if generator.unvaried_floats(name, typical):
            yield PlannedCase(f"{name}/varied", [call(method, typical, vary=True)], 0)
        for dim_name in method.dim_names() if maxima else ():
            dim = signature.dims[dim_name]
            if dim.max > dim.min:
                sizes = not_empty | {dim_name: dim.max}
                yield PlannedCase(f"{name}/max_{dim_name}", [call(method, sizes)], 1)
    if signature.state:
        methods = list(signature.methods.values())
        calls = [call(method, not_empty) for method in methods * _SEQUENCE_ROUNDS]
        yield PlannedCase("sequence", calls, len(methods))
    for name, method in signature.methods.items():
        for number, variant in enumerate(x for x in method.variants if not x.absent):
            ranges = variant.dims.items()
            if not any(
                all(y.min <= at[x] <= y.max for x, y in ranges) for at in (smallest, typical)
            ):
                sizes = {x: dim.min for x, dim in ranges}
                yield PlannedCase(f"{name}/variant_{number}", [call(method, sizes)], 1)


def from_user(generator: InputGenerator) -> Iterator[PlannedCase]:
    """Yields the cases of the model's `cases` function."""
    for name, steps in generator.user_cases(USER_CASES_SEED).items():
        calls: list[tuple[str, Recipe]] = [
            (method, {"seed": USER_CASES_SEED, "case": name, "call": number})
            for number, (method, _) in enumerate(steps)
        ]
        yield PlannedCase(f"cases/{name}", calls, len(calls))
