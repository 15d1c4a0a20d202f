"""AOTInductor for CUDA, through its public entry points. It times kernels on a GPU to build."""
