"""State that is updated in place, and calls that fail half way."""

import pytest
import torch
from backend import CC_RUNNER, build
from scratch_artifacts import run_cases

from torch_artifacts import InputError
from torch_artifacts.testing.cases import Call, Case, CaseFile, Expected

LOOKUPS = {
    "self.embedding(at)": [5, -1],
    "x[at]": [5, -6],
    "x.index_select(0, at)": [5, -1],
    "x.gather(0, at[:, None])": [5, -1],
    "x.scatter(0, at[:, None], x)": [5, -1],
    "x.index_put((at,), x[:2])": [5, -6],
    "x.index_add(0, at, x[:2])": [5, -1],
    "x.index_copy(0, at, x[:2])": [5, -1],
    "nn.functional.one_hot(at, 5)": [5, -1],
    "7 // (at + 1)": [-1],
}


def test_state_is_read_before_it_is_overwritten(tmp_path):
    source = """
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                for name in "memory window square last before left right spent joined cut".split():
                    self.register_buffer(name, torch.randn(8, 8))
            def forward(self, rows, values):
                self.memory[rows] = values
                self.memory += self.memory.flip(0)
                self.window[1:] = self.window[:-1] * 2
                self.window[0] = values[0]
                self.square.copy_(self.square.T + 1)
                self.before.copy_(self.last)
                self.last.copy_(self.square)
                old = self.left.clone()
                self.left.copy_(self.right)
                self.right.copy_(old)
                kept = self.spent.index_put((rows,), values)
                self.spent.zero_()
                shuffled = self.memory + 1
                shuffled[torch.arange(8).flip(0)] = shuffled.clone()
                parts = torch.cat([self.joined, values]).split([8, 2])
                whole = torch.cat(self.cut.split([4, 4]))
                self.joined += 1
                self.cut += 1
                state = self.memory.sum(1), self.window, self.before, self.left
                return state, old, kept, shuffled, parts, whole
        def get_inputs(): return torch.randperm(8)[:2], torch.randn(2, 8)
    """
    assert not build(tmp_path, source).failures()


@pytest.fixture(scope="module")
def lookups(tmp_path_factory):
    results = ", ".join(f"(lambda at: {each})(rows[{n}])" for n, each in enumerate(LOOKUPS))
    source = f"""
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.embedding = nn.Embedding(5, 4)
                self.register_buffer("calls", torch.tensor([0]))
                self.register_buffer("cache", torch.zeros(2**16, 4))
            def forward(self, x, rows):
                self.calls += 1
                self.cache.index_put_((self.calls % 3,), x[:1], accumulate=True)
                x = x + self.cache[:5]
                return self.calls.clone(), self.cache[:3].clone(), {results}
        def get_inputs():
            return torch.randn(5, 4), torch.rand({len(LOOKUPS)}, 5).argsort()[:, :2].clone()
    """
    return build(tmp_path_factory.mktemp("lookups"), source)


def bad_calls(built):
    for number, (lookup, indices) in enumerate(LOOKUPS.items()):
        for index in indices:
            x, rows = built.model.main.get_inputs()
            rows[number, 1] = index
            yield lookup, x, rows


def test_a_bad_index_is_an_input_error_that_leaves_the_state_as_it_was(lookups, capfd):
    artifact, eager = lookups.artifact.new_instance(), lookups.model.with_submodules({})
    for lookup, x, rows in bad_calls(lookups):
        with pytest.raises(InputError, match=r"^forward: .{,100}$"):
            pytest.fail(f"{lookup} gives {artifact(x, rows)}")
        for inputs in (lookups.model.main.get_inputs() for _ in range(3)):
            torch.testing.assert_close(artifact(*inputs), eager(*inputs))
    assert "frame #" not in capfd.readouterr().err


@pytest.mark.skipif(not CC_RUNNER, reason="it has no C++ runtime")
def test_a_bad_index_is_an_input_error_in_cc(lookups):
    specs = lookups.manifest.signature.methods["forward"].outputs
    unused = [Expected.of(spec.name, torch.zeros(1)) for spec in specs]
    cases = [
        Case(lookup, [Call("forward", {"x": x, "rows": rows}, unused)])
        for lookup, x, rows in bad_calls(lookups)
    ]
    CaseFile(cases).write(lookups.folder / "bad")
    manifest = lookups.path.with_suffix(".manifest.json")
    said = run_cases(CC_RUNNER, manifest, lookups.folder / "bad", lookups.folder)
    assert said.count(": InputError: forward: ") == len(cases) and "frame #" not in said
