"""What compiling hands to linking."""

DETAILS = "details.json"
PACKAGE = "package.pt2"


def model_name(index: int) -> str:
    """The stock loader opens `model` unless told otherwise, and matches others by their start."""
    return f"method{index}_" if index else "model"
