"""Checks the GPU back ends on a host that has torch, but neither Bazel nor a network.

`checks` describes each check as a list of commands. `running` runs them until a deadline and
records a row of the result table for each. `probes` holds the commands that import torch.
"""
