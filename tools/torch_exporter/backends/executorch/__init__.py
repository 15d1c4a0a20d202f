"""ExecuTorch: one `.pte` with every method. Compiling sees the weights, since XNNPACK holds them.

`compiling` traces each method again (`tracing`, with `rewrites` and `attention`), and may quantize
it (`quantization`). `lowering` applies `decompositions`, delegates what it can to `xnnpack`, checks
that the rest has `kernels`, and keeps `state_in_place`. It writes the program with its
`tied_weights` stored once, and `linking` only copies that.
"""
