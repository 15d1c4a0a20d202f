"""ExecuTorch: one `.pte` with every method. Compiling sees the weights, since XNNPACK holds them.

`compiling` traces each method again (`tracing`, with `rewrites`, `attention` and `upcasting`), and
may quantize it (`quantization`). `lowering` applies `decompositions` and `branches`, delegates what
it can to `xnnpack`, checks that the rest has `kernels`, and writes the program. `run_check` then
runs it once. `linking` only copies the files.
"""
