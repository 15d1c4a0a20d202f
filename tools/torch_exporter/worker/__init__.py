"""Bazel's persistent worker, which imports torch once for many actions.

`server.py` reads each request and imports what its command needs, but never loads a model.
`isolation.py` runs the command in a forked child, and returns its status and output.
"""
