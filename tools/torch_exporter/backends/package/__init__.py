"""torch.package: Python source and tensors, which load with PyTorch alone.

`compiling` applies `optimizations` to the graph, and prints it as Python (`source`).
`linking` packs that with the weights (`streaming`). With `preserve_structure`, `original_classes`
packs the model's own classes instead. `repro` writes an anonymous script for bug reports.
"""
