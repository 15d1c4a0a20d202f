"""Wraps finished artifacts for a service: in a tar, a typed class or a TorchScript module.

`bundle.py` turns files into a tar. `interfaces/` turns a signature into C++ or Python source.
`torchscript/` turns artifacts, and a module of the user's around them, into one TorchScript file.
"""
