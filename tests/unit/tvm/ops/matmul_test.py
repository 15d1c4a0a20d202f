"""Matmul, attention and layers made of them agree with eager, at sizes that fill no tile."""

from scratch_modules import disagreements, layer_disagreements, on_each_vector_width


@on_each_vector_width
def test_matmul(tmp_path, cpu):
    expressions = """
        self.wide(x).relu(), self.narrow(x), x @ x.mT, x.mT @ x, x[..., :4] @ x[:, :1, :4].mT
        x @ x[0, 0], torch.addmm(x[0], x[0], self.square, beta=0.5, alpha=2), x + x @ self.square
        self.wider(x * 2).sigmoid(), self.wider(x[:, 0])
    """
    members = (
        "self.wide = nn.Linear(21, 70); self.narrow = nn.Linear(21, 2); "
        "self.wider = nn.Linear(21, 1603); self.square = nn.Parameter(torch.randn(21, 21))"
    )
    inputs, dims = {"x": "torch.randn(batch, rows, 21)"}, {"batch": (1, 2, 3), "rows": (1, 13, 300)}
    assert not disagreements(tmp_path, expressions, inputs, members=members, dims=dims, cpu=cpu)


@on_each_vector_width
def test_attention(tmp_path, cpu):
    attend = "F.scaled_dot_product_attention"
    expressions = f"""
        {attend}(q, k, k[..., :7]), {attend}(q, k, k, is_causal=True, scale=0.2)
        {attend}(q, k, k, mask), {attend}(q, k, k, mask.float().log() + 1)
        {attend}(q, k[:, :2], k[:, 2:], enable_gqa=True), {attend}(q[0], k[0, :1], k[0, :1])
    """
    inputs = {
        "q": "torch.randn(2, 4, queries, 20)",
        "k": "torch.randn(2, 4, keys, 20)",
        "mask": "torch.rand(2, 1, queries, keys) < 0.5",
    }
    dims = {"queries": (1, 7, 40), "keys": (1, 19, 70)}
    assert not disagreements(tmp_path, expressions, inputs, dims=dims, cpu=cpu)


def test_much_work_that_makes_a_single_task(tmp_path):
    expressions = "self.layer(x.view(4, -1)), F.scaled_dot_product_attention(x[:, :1], x, x)"
    inputs, members = {"x": "torch.randn(1, 512, 64)"}, "self.layer = nn.Linear(8192, 16)"
    assert not disagreements(tmp_path, expressions, inputs, members=members)


def test_transformer_and_recurrent_layers(tmp_path):
    definitions = """
        nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
        nn.LSTM(16, 8, batch_first=True)
        nn.GRU(16, 8, batch_first=True, bidirectional=True)
    """
    assert not layer_disagreements(tmp_path, definitions, {"x": "torch.randn(2, 3, 16)"})
