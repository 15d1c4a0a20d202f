"""Loads the user's model: its code, its checkpoint and its example inputs.

`spec.py` reads the attributes of a torch_model. From them, `user_model.py` imports the code with
`sources.py`, calls the factory and loads the weights with `checkpoints.py`. The resulting
`UserModel` gives example inputs as `arguments.Arguments`, and `eager.py` runs it on flat tensors.
"""
