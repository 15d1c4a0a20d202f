"""Inputs for compilers: examples to try or to pack, and data to calibrate on."""

from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile
from torch_exporter.budget import Budget
from torch_exporter.errors import ExportError
from torch_exporter.model.eager import Eager
from torch_exporter.model.user_model import UserModel
from torch_exporter.references.recipes import InputMaker, input_bytes

# Tests and tracing use other seeds.
_EXAMPLES_SEED = 3000
_CALIBRATION_SEED = 4000
_CALIBRATION_ROUNDS = 16


def examples(model: UserModel, signature: Signature, narrowed: Signature) -> CaseFile:
    """One call of each method. Never the calibration data, which may be private."""
    return CaseFile([_typical_calls(InputMaker(model, signature), narrowed, _EXAMPLES_SEED)])


def calibration(model: UserModel, signature: Signature) -> CaseFile:
    maker = InputMaker(model, signature)
    if not model.spec.calibration:
        seeds = range(_CALIBRATION_SEED, _CALIBRATION_SEED + _CALIBRATION_ROUNDS)
        budget = Budget("calibrating on the inputs function")
        typical = {name: dim.typical for name, dim in signature.dims.items()}
        for method in [*signature.methods.values()] * _CALIBRATION_ROUNDS:
            budget.spend(input_bytes(method, typical))
        rounds = [_typical_calls(maker, signature, seed) for seed in seeds]
        return CaseFile(_chained(rounds, model, signature) if signature.state else rounds)
    cases = []
    for number, steps in enumerate(model.calibration_data(_CALIBRATION_SEED), 1):
        origin = f"item {number} of `calibration`"
        calls = [Call(name, maker.flatten(name, each, origin), []) for name, each in steps]
        cases.append(Case(origin, calls))
    return CaseFile(cases)


def _chained(rounds: list[Case], model: UserModel, signature: Signature) -> list[Case]:
    """Joins rounds for as long as the model accepts them, so that state leaves its first value."""
    eager, chains = Eager(model, signature), [Case("0", [])]
    for each in rounds:
        try:
            for call in each.calls:
                assert call.inputs is not None
                eager(signature.methods[call.method], list(call.inputs.values()))
        except ExportError:
            eager.reset()
            chains += [each, Case(each.name, [])]
        else:
            chains[-1].calls.extend(each.calls)
    eager.reset()
    return chains


def _typical_calls(maker: InputMaker, signature: Signature, seed: int) -> Case:
    sizes = {name: dim.typical for name, dim in signature.dims.items()}
    recipe = {"seed": seed, "sizes": sizes, "vary": True}
    return Case(str(seed), [Call(name, maker.make(name, recipe), []) for name in signature.methods])
