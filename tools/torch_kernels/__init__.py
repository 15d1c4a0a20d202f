"""The kernel compiler behind the TVM back end. It turns ATen operators into a shared library.

    ATen operator -> ops/ -> ir/ (lazy values, fused into kernels) -> TVM -> library
                              |-> cpu/ or cuda/, through ir.target.Target
                              '-> weight_plan.py -> at link time, the file of weights

The caller, torch_exporter.backends.tvm, passes each node of a graph to `ops`, which describes its
result without knowing the device. `ir` decides what to fuse, and asks the target for parallel loops
and for matmul, convolution and attention. Their tile sizes come from heuristics, or from a log that
`tuning` wrote. Work on weights alone, such as packing.py and `quant`, goes into the weight plan.

TVM only generates machine code. Its own PyTorch importer ignores some arguments, loses NaN, and
checks no index. Nothing here imports torch_exporter. To add an operator, see ops/__init__.py.
"""
