"""Makes references: test inputs, and the outputs that eager PyTorch gives for them.

`case_selection.py` chooses the cases, and describes each call by a recipe: a seed and sizes.
`input_generator.py` turns a recipe into tensors. `files.py` runs the model on them and assembles a
case file, adding the committed cases that `stored.py` reads. `samples.py` makes inputs for
compilers.
"""
