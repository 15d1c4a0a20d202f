"""The files of the code folder, which `compiling` writes and `linking` reads."""

DETAILS = "details.json"  # Describes each method, and the constants of the blob in order.
CONSTANTS = "constants.bin"  # The constants that Inductor created, concatenated.
BLOB_PADDING = 64  # Bytes at the end, since an empty blob cannot be mapped.
_ALIGNMENT = 64


def library_name(index: int) -> str:
    return f"method{index}.so"


def aligned(size: int) -> int:
    """Returns how many bytes a constant of that size takes in the blob."""
    return -(-size // _ALIGNMENT) * _ALIGNMENT
