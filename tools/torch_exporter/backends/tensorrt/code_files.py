"""The files of the code folder, which `compiling` writes and `linking` reads."""

ARTIFACT = "artifact"
DETAILS = "details.json"  # Also holds the versions, so that linking need not import TensorRT.
