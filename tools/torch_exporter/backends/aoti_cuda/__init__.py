"""AOTInductor for CUDA: a `.pt2` in which each method has its own copy of the weights.

`compiling` calls Inductor's public entry points, which need a GPU to time kernels on. `linking`
copies the finished package, and writes the initial state beside it.
"""
