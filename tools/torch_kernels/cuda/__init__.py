"""Code generation for NVIDIA GPUs. TVM turns the kernels into CUDA source, for fat_binary.py."""
