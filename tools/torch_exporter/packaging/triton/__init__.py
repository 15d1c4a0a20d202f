"""Writes what Triton needs to know of an artifact: its config, and data for warming up.

batching.py finds whether requests may share a batch. The code that runs in Triton is in
torch_artifacts/triton.
"""
