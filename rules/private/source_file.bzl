"""Files that a `bazel run` target writes into the source tree, and that may not exist yet."""

def is_local_file(name):
    """Returns whether the attribute's value names one file in the package.

    Args:
        name: The value.

    Returns:
        A bool.
    """
    if type(name) != "string":
        return False
    path = name.removeprefix(":")
    return all([part not in ("", ".", "..") for part in path.split("/")]) and not any([sign in path for sign in "*?:@".elems()])

def if_present(name):
    """Returns a list that holds the file if it exists, and is empty if not. Only a macro can call it."""
    return native.glob([name.removeprefix(":")], allow_empty = True) if is_local_file(name) else []
