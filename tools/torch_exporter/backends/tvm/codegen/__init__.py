"""Writes TIR kernels, and the Relax functions that call them. It knows no operator."""
