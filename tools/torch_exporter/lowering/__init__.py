"""Rewrites of single operators that the compiling back ends share.

torch's own decompositions, which they all start from, differ from its kernels in places. A back end
traces the captured graph through `rewriting.Rewriting`, which puts ours in their place.
"""
