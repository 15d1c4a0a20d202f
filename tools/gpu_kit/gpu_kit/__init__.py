"""Checks the GPU back ends on a host that has torch, but neither Bazel nor a network.

`checks` lists what to do, as commands. `running` runs those in parallel before a deadline, and
keeps a row of the result table for each. `probes` holds the commands that import torch.
"""
