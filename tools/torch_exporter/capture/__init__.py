"""Turns a model into a graph, weights and a signature, which every back end compiles from.

`capture.py` is the entry point. For each method, `input_shapes.py` finds the inputs' shapes and
`tracing.py` exports a functional graph, while `guards.py` checks that it holds for every size of
each dim. `eager_check.py` then compares the result, a `graph.Graph`, with eager PyTorch.
`graph_json.py` and `files.py` write it out, and read it back for the back ends.
"""
