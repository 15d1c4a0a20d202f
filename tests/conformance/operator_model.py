"""A model that makes several calls of one operator, so that they share one compilation."""

import torch


class Model(torch.nn.Module):
    def __init__(self, samples):
        super().__init__()
        self.samples = samples
        for index, sample in enumerate(samples):
            for position, tensor in enumerate(sample.tensors()):
                if sample.is_weight(position):
                    self.register_buffer(f"weight_{index}_{position}", tensor)

    def forward(self, inputs):
        return [
            sample([getattr(self, f"weight_{index}_{n}", x) for n, x in enumerate(inputs[index])])
            for index, sample in enumerate(self.samples)
        ]

    def get_inputs(self, **sizes):
        return ([each.tensors(sizes.get(f"n{index}")) for index, each in enumerate(self.samples)],)
