"""An artifact's `.debug` target: finds the operator at which it diverges from eager PyTorch.

`debugger.py` drives the steps. `debugged_model.py` recompiles the model and finds a failing case.
`bisection.py` then compiles prefixes of the graph, made by `prefixes.py`, until it finds the
shortest that fails. `runner.py` compiles and runs each in a child process. `source_lines.py` maps
the operator to the user's code, and `repro.py` writes a minimal model that shows the fault.
"""
