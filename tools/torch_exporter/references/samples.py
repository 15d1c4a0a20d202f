"""Makes inputs for compilers: example calls, and calibration data for quantization."""

from torch_artifacts.signature import Signature
from torch_artifacts.testing.cases import Call, Case, CaseFile
from torch_exporter.errors import ExportError
from torch_exporter.model.user_model import UserModel
from torch_exporter.references.input_generator import InputGenerator

# Tests and tracing use other seeds.
_EXAMPLES_SEED = 3000
_CALIBRATION_SEED = 4000


def examples(model: UserModel, signature: Signature, narrowed: Signature) -> CaseFile:
    """Returns one call of each method. It never uses calibration data, which may be private."""
    return CaseFile([typical_calls(InputGenerator(model, signature), narrowed, _EXAMPLES_SEED)])


def calibration(model: UserModel, signature: Signature) -> CaseFile:
    """Returns what the model's `calibration` function yields, or no cases if it names none."""
    if not model.spec.calibration:
        return CaseFile()
    generator = InputGenerator(model, signature)
    cases = []
    for number, steps in enumerate(model.calibration_data(_CALIBRATION_SEED), 1):
        origin = f"item {number} of `calibration`"
        calls = [Call(name, generator.flatten(name, each, origin), []) for name, each in steps]
        cases.append(Case(origin, calls))
    if not cases:
        raise ExportError(f"`calibration` yields no data for {', '.join(signature.methods)}.")
    return CaseFile(cases)


def typical_calls(generator: InputGenerator, signature: Signature, seed: int) -> Case:
    """Returns a case that calls each method once, at the typical sizes."""
    sizes = {name: dim.typical for name, dim in signature.dims.items()}
    recipe = {"seed": seed, "sizes": sizes, "vary": True}
    calls = [Call(name, generator.make(name, recipe), []) for name in signature.methods]
    return Case(f"draw {seed}", calls)
