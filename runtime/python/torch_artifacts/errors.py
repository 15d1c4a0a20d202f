"""The runtime's exceptions."""


class InputError(ValueError):
    """A call does not fit the method, or an index is out of range. State is unchanged."""


class LoadError(RuntimeError):
    """The artifact is damaged, or cannot run on this machine."""
