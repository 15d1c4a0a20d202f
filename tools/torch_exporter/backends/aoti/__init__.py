"""AOTInductor for the CPU: a `.pt2` with a library for each method and one blob of weights.

`compiling` prepares the graph (`convolutions`, `state_in_place`) and has `inductor` generate C++
for each method, with the fixes in `inductor_patches` and `openmp_errors`. `weight_packing` notes
which weights the runtime may prepack. `cpp_build` compiles the C++, and `linking` zips it with the
weights.
"""
