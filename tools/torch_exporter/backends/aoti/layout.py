"""The files that compiling hands to linking."""

LAYOUT = "layout.json"  # The models, and the constants of the blob in order.
CONSTANTS = "constants.bin"  # Those that the compiler made, end to end.
BLOB_END = 64  # Bytes of padding, since an empty blob cannot be mapped.
_ALIGNMENT = 64


def library_name(index: int) -> str:
    return f"method{index}.so"


def aligned(size: int) -> int:
    """The room that a constant takes in the blob."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT
