"""Builds a torchscript_module: the user's module around artifacts, as one file."""
