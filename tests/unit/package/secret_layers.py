"""Layers whose names all contain "hidden" or "secret", so that a test can search for them."""

import torch


class HiddenGate(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.hidden_linear = torch.nn.Linear(4, 4)
        self.hidden_order = torch.nn.Parameter(torch.tensor([3, 1, 0, 2]), requires_grad=False)
        self.hidden_constant = torch.tensor(0.5)
        self.register_buffer("hidden_calls", torch.tensor(7))

    def forward(self, hidden_input):
        self.hidden_calls += 1
        hidden = self.hidden_linear(self.hidden_linear(hidden_input))[:, self.hidden_order]
        hidden.clamp_(-torch.inf, 1).mul_(self.hidden_constant)
        return hidden, self.hidden_calls

    def hidden_plot(self):
        import matplotlib.pyplot

        matplotlib.pyplot.imshow(self.hidden_linear.weight)
