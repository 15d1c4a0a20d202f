"""Weights in fewer bits, for the rules' `precision` and `quantize` attributes.

policy.py chooses the weights, and weights.py converts them at link time. For int8, activations.py
quantizes the other operand in each call, and cpu/int8_matmul.py multiplies the two.
groups.py has the formats with a scale for each 32 weights, which cpu/grouped_matmul.py multiplies
by, and from which tables.py reads embeddings.
"""
