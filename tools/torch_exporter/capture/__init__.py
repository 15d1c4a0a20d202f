"""Turns a model into a graph, weights and a signature, which every back end compiles from.

`capture.py` is the entry point. For each method, `input_shapes.py` finds the inputs' shapes and
`tracing.py` exports a functional graph, with `substitutes.py` standing in for library code that
cannot be traced. `guards.py` checks that the graph holds for every size of each dim, and
`eager_check.py` compares it with eager PyTorch. Where either fails for only some sizes, `cuts.py`
splits the range and `variants.py` traces each part. `graph_json.py` and `files.py` write the
result, a `graph.Graph`, and read it back for the back ends.
"""
