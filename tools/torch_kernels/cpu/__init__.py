"""Code generation for CPUs, through LLVM. target.py picks among the algorithms beside it."""
