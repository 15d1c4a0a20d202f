"""AOTInductor for the CPU: a `.pt2` with a library for each method and one blob of weights.

`compiling` prepares the graph (`packed_layers`, `convolutions`, `state_in_place`) and has
`inductor` generate C++ for each method, with the fixes in `inductor_patches` and `openmp_errors`.
`cpp_build` compiles that and kernels/. `linking` zips the libraries with the weights, which
`packing` lays out.
"""
