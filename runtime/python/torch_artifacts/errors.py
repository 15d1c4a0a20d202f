"""The runtime's exceptions."""


class InputError(ValueError):
    """A call does not match the signature, or an index is out of range. The state is unchanged."""


class LoadError(RuntimeError):
    """The artifact is damaged, or cannot run on this machine."""
