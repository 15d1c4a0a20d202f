"""What compiling hands to linking."""

ARTIFACT = "artifact"
DETAILS = "details.json"  # Also holds the versions, so that linking need not import TensorRT.
