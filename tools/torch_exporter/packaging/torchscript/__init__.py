"""Builds a torchscript_module: the user's module around artifacts, as one file.

`building.py` embeds each artifact in a `handles.Handle` behind a typed module from `wrappers.py`.
`signatures.py` infers the outer signature, and `converting.py` scripts or traces the module.
"""
