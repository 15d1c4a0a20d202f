"""Writes the source of a small model with random layers, updates of state, pytrees and sizes."""

import random

# Each keeps the shape (batch, length, WIDTH). `other` is an earlier value.
LAYERS = [
    ("nn.Linear(WIDTH, WIDTH)", "{m}({x})"),
    ("nn.LayerNorm(WIDTH)", "{m}({x} + torch.arange(WIDTH))"),
    ("nn.Conv1d(WIDTH, WIDTH, 3, padding=1)", "{m}({x}.transpose(1, 2)).transpose(1, 2)"),
    ("nn.Conv2d(1, 3, 3, padding=1)", "{m}({x}[:, None]).mean(1)"),
    ("nn.Embedding(5, WIDTH)", "{x} + {m}(ids)"),
    ("nn.MultiheadAttention(WIDTH, 1, batch_first=True)", "{m}({x}, {other}, {other})[0]"),
    ("nn.GELU()", "{m}({x})"),
    ("nn.SiLU()", "{m}({x}) - {other}"),
    ("nn.Dropout()", "{m}({x}).relu()"),
    (None, "{x}.softmax({axis})"),
    (None, "{x}.tanh() * {other}.sigmoid()"),
    (None, "{x} - {x}.mean({axis}, keepdim=True) + 1"),
    (None, "{x} + {other}.amax({axis}, keepdim=True)"),
    (None, "{x}.sigmoid().cumsum({axis})"),  # Terms that cancel would leave only rounding.
    (None, "{x}.flip({axis})"),
    (None, "torch.cat([{x}, {other}], 2)[..., ::2]"),
    (None, "torch.where(ids[..., None] > 2, {x}, {other})"),
    (None, "({x} @ {other}.transpose(1, 2)).softmax(2) @ {x}"),
    (None, "{x}.clamp(-0.5, 0.5) / (1 + {other}.abs())"),
    (None, "{x} + self.memory"),
    (None, "{x} + self.history.flip(0)[:2].sum(0)"),
    # Near misses of the patterns that compilers fuse.
    (
        None,
        "({x}[:, None] @ {other}[:, None].mT / 4).softmax({axis} + 1).matmul({x}[:, None])[:, 0]",
    ),
    (None, "torch.bmm(torch.bmm({x}, {other}.mT).softmax({axis}), {x})"),
    (None, "torch.add({x} @ {other}.mT * 0.5, ids[:, None], alpha=2).softmax(2) @ {x}"),
    (
        "nn.Linear(WIDTH, WIDTH, False)",
        "torch.add({other}.flatten(0, 1), {m}({x}.flatten(0, 1)), alpha=-2).view_as({x})",
    ),
    (None, "({x} * -0.5).softmax({axis})"),
    (None, "{x} * {other}.sigmoid() + {x}.tanh() * 0.5"),
    (
        None,
        "({x} - {x}.mean(2, True) + 1) / ({x}.square().mean({axis}, True) + 1).sqrt()",
    ),
]
# Each changes state, by assignment or in place. `row` has WIDTH elements.
UPDATES = [
    "self.memory = self.memory / 2 + {row}",
    "self.memory.mul_(0.5).add_({row})",
    "self.memory += self.memory.flip(0) / 2",
    "self.memory.copy_(self.history[{axis}])",
    "self.history[ids[0, :1]] = {row}",
    "self.history[{axis}] += {row}",
    "self.history[1:] = self.history[:-1].clone()",
    "self.history += self.history.flip({axis} % 2) / 2",
    "self.history.copy_(self.history.roll(1, {axis} % 2))",
    "self.history[:, ::2] *= -1",
    "self.history.index_add_(0, ids[0, :1], self.memory[None])",
]


def nested(rng, leaves):
    """Returns an expression that holds the leaves, and for each the subscripts that reach it."""
    if len(leaves) == 1 and rng.random() < 0.6:
        return leaves[0], [""]
    split, kind = rng.randint(1, len(leaves)), rng.choice(["tuple", "list", "dict", "named"])
    parts = [nested(rng, each) for each in (leaves[:split], leaves[split:]) if each]
    parts += [(rng.choice(["None", "3", "'text'"]), [])] * (2 - len(parts))
    texts = [text for text, _ in parts]
    keys = rng.sample(["z", "a b", "größe", 7], 2) if kind == "dict" else [0, 1]
    text = {
        "tuple": f"({texts[0]}, {texts[1]})",
        "list": f"[{texts[0]}, {texts[1]}]",
        "named": f"Pair({texts[0]}, {texts[1]})",
        "dict": f"{{{keys[0]!r}: {texts[0]}, {keys[1]!r}: {texts[1]}}}",
    }[kind]
    return text, [f"[{k!r}]{x}" for k, (_, paths) in zip(keys, parts, strict=True) for x in paths]


def random_model(seed):
    """Returns a model's source and its dims."""
    rng = random.Random(seed)
    dims = {}
    for name in "batch", "length":
        low = rng.choice([1, 1, 2, 3])
        high = low + rng.choice([0, 1, 5, 30])
        dims[name] = low, rng.randint(low, high), high
    length = rng.choice(["length", "length + 1", "2 * length"])
    values, members, lines = ["x0", "x1"], [], []
    has_state = rng.random() < 0.7
    members += [
        f"self.register_buffer({x!r}, torch.randn({n}WIDTH))"
        for x, n in (("memory", ""), ("history", "5, "))
    ]
    for number in range(rng.randint(3, 8)):
        member, call = rng.choice(LAYERS)
        members += [f"self.m{number} = {member}"] if member else []
        names = {"m": f"self.m{number}", "x": values[-1], "other": rng.choice(values)}
        values.append(f"x{len(values)}")
        lines.append(f"{values[-1]} = {call.format(**names, axis=rng.randrange(3))}")
        for update in rng.sample(UPDATES, rng.choice([0, 1, 2]) if has_state else 0):
            lines.append(update.format(row=f"{values[-1]}.mean((0, 1))", axis=rng.randrange(3)))
    floats = "torch.randn(*shape, WIDTH)"
    inputs, paths = nested(rng, [floats, floats, "torch.randint(5, shape)"])
    outputs, _ = nested(
        rng,
        [
            values[-1],
            rng.choice(values),
            "(ids * 3).sum(1)",
            "self.history.sum(1) + self.memory[0]",
        ],
    )
    source = f"""
        WIDTH, Pair = {rng.choice([2, 5, 16, 33])}, collections.namedtuple("Pair", "left right")
        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                {"; ".join(members)}
            def forward(self, given):
                x0, x1, ids = {", ".join(f"given{path}" for path in paths)}
                {"; ".join(lines)}
                return {outputs}
        def get_inputs(batch, length):
            shape = batch, {length}
            return ({inputs},)
    """
    return source, dims
