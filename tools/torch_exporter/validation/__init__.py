"""Checks an artifact against eager PyTorch, as part of its build.

`cases.py` runs the model on a few small inputs, first as it is and then with the simulated rounding
errors of `rounding.py`. `checking.py` loads the artifact and replays those cases, and
`agreement.py` decides for each output whether rounding explains the difference.
"""
