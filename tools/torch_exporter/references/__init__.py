"""The TorchReference action: inputs, and what eager PyTorch makes of them."""
