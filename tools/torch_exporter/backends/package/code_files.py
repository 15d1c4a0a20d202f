"""The files of the code folder, which `compiling` writes and `linking` reads."""

SOURCE = "flattened.py"
TENSORS = "tensors.json"  # The weight or state behind each attribute of the module.
EXAMPLES = "examples.safetensors"
PRESERVED = "preserved.pt"  # With `preserve_structure`, the only file: the finished archive.
