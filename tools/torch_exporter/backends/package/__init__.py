"""torch.package: Python source and tensors, which load with PyTorch alone."""
