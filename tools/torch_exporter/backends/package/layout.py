"""The files that compiling hands to linking."""

SOURCE = "flattened.py"
TENSORS = "tensors.json"  # The weight or state behind each of its attributes.
EXAMPLES = "examples.safetensors"
PRESERVED = "preserved.pt"  # In place of those three: the finished archive.
