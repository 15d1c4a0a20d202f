"""Turns a repository of the Hugging Face Hub into a model that capture can trace.

To the exporter this package is a user's code, with factory.py as its main file. Before capture,
describe.py reads the repository's configs, and fills in what a `torch_model` would state: the
methods, the inputs functions and the dims. pin.py is the tool that pins a repository's files.
"""
