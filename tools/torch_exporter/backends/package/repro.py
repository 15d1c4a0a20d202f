"""Writes a Python script that runs the graph on random values, and reveals no weight or name."""

from torch_artifacts.signature import Signature
from torch_exporter.backends.package import source
from torch_exporter.capture.graph import Graph

_MAIN = '''

def random_tensor(dtype, shape, strides):
    """Returns random values. Integers are valid indices and divisors, and vectors are positive."""
    if not dtype.is_floating_point:
        values = torch.randint(2, shape) if dtype == torch.bool else torch.ones(shape)
    elif len(shape) < 2:
        values = torch.rand(shape) + 0.5
    else:
        values = torch.randn(shape) / max(math.prod(shape[1:]), 1) ** 0.5
    return torch.empty_strided(shape, strides, dtype=dtype).copy_(values)


def make_model():
    torch.manual_seed(0)
    weights = {name: random_tensor(*spec) for name, spec in WEIGHTS.items()}
    return Model(weights, {name: random_tensor(*spec) for name, spec in STATE.items()})


def make_inputs(method):
    torch.manual_seed(1)
    return tuple(random_tensor(*spec) for spec in INPUTS[method])


def main():
    model = make_model()
    for method in INPUTS:
        # Put the compiler under test here, such as torch.compile(getattr(model, method)).
        result = getattr(model, method)(*make_inputs(method))
        for output in result if isinstance(result, tuple) else [result]:
            print(method, output.dtype, list(output.shape), output.double().sum().item())


if __name__ == "__main__":
    main()
'''


def script(graph: Graph, signature: Signature) -> str:
    names = {name: f"method{n}" if n else "forward" for n, name in enumerate(signature.methods)}
    flattened = source.flatten(graph, signature, names, mutated={})
    sizes = {name: dim.typical for name, dim in signature.dims.items()}

    def spec(dtype: str, shape: list[int], strides: list[int] | tuple[int, ...]) -> str:
        return f"(torch.{dtype}, {shape}, {list(strides)})"

    def table(title: str, rows: dict[str, str]) -> str:
        return "".join([f"{title} = {{\n", *(f"    {k!r}: {v},\n" for k, v in rows.items()), "}\n"])

    tables = [
        table(title, {key: spec(**vars(graph.weights[name])) for key, name in tensors.items()})
        for title, tensors in (("WEIGHTS", flattened.weights), ("STATE", flattened.state))
    ]
    inputs = {}
    for name, method in signature.methods.items():
        shapes = [(each, each.shape_at(sizes)) for each in method.inputs]
        specs = [spec(each.dtype, shape, each.strides(shape)) for each, shape in shapes]
        inputs[names[name]] = f"[{', '.join(specs)}]"
    heading = '"""A model with random weights and inputs. It needs only PyTorch."""\n\n'
    return "".join([heading, flattened.text, "\n\n", *tables, table("INPUTS", inputs), _MAIN])
