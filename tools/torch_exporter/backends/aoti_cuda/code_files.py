"""The files of the code folder, which `compiling` writes and `linking` reads."""

DETAILS = "details.json"
PACKAGE = "package.pt2"


def model_name(index: int) -> str:
    """Returns a method's name in the archive. The stock loader matches names by prefix."""
    return f"method{index}_" if index else "model"
