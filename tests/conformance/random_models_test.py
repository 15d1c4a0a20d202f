"""Random models agree with eager, and both runtimes take and refuse the same calls.

`--test_env=SEEDS=100:200` chooses other models.
"""

import os
import random

import pytest
import torch
from backend import CC_RUNNER, NAME, build
from random_models import random_model
from scratch_artifacts import run_cases

from torch_artifacts import InputError
from torch_artifacts.tensors import DTYPES
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected

SEEDS = random.Random(NAME).sample(range(24), int(os.environ["RANDOM_MODELS"]))
if "SEEDS" in os.environ:
    SEEDS = range(*map(int, os.environ["SEEDS"].split(":")))


@pytest.fixture(scope="module", params=SEEDS)
def built(request, tmp_path_factory):
    source, dims = random_model(request.param)
    print(source, dims)
    return build(tmp_path_factory.mktemp("model"), source, dims=dims)


def test_it_agrees_with_eager(built):
    assert not built.failures()
    assert not CC_RUNNER or not built.failures_from_cc(CC_RUNNER)


def random_inputs(rng, signature):
    """Returns inputs, of which about half fit the signature."""
    sizes = {x: rng.randint(dim.min, dim.max) for x, dim in signature.dims.items()}
    inputs = {}
    for spec in signature.methods["forward"].inputs:
        shape, dtype, fault = spec.shape_at(sizes), DTYPES[spec.dtype], rng.randrange(20)
        if fault == 0:
            dtype = rng.choice(list(DTYPES.values()))
        elif fault == 1:
            shape = rng.choice([shape[1:], [1, *shape], []])
        elif fault == 2:
            shape[rng.randrange(len(shape))] += rng.choice([-1, 1])
        elif fault == 3:
            edges = {x: rng.choice([dim.min - 1, dim.max + 1]) for x, dim in signature.dims.items()}
            shape = spec.shape_at(edges)
        inputs[spec.name] = (torch.rand(shape) * 4).to(dtype)
    return inputs


@pytest.mark.skipif(not CC_RUNNER, reason="it has no C++ runtime")
def test_both_runtimes_take_and_refuse_the_same_calls(built):
    rng, method, cases, expected = random.Random(0), built.artifact.method("forward"), [], []
    torch.manual_seed(0)
    for name in map(str, range(60)):
        inputs = random_inputs(rng, built.manifest.signature)
        built.artifact.reset()
        try:
            results = method.call_flat(list(inputs.values()))
            expected.append(f"PASSED {name}")
        except InputError as error:
            results = [torch.zeros(1)] * len(method.signature.outputs)
            expected.append(f"case '{name}': InputError: {error}")
        names = [spec.name for spec in method.signature.outputs]
        cases.append(Case(name, [Call("forward", inputs, list(map(Expected.of, names, results)))]))
    CaseFile(cases).write(built.folder / "calls")
    manifest = built.path.with_suffix(".manifest.json")
    said = run_cases(CC_RUNNER, manifest, built.folder / "calls", built.folder).splitlines()
    assert [line for line in said if line.startswith(("PASSED", "case"))] == expected
    assert 10 < sum(line.startswith("PASSED") for line in expected) < 50
