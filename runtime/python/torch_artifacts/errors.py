"""The runtime's exceptions."""


class InputError(ValueError):
    """A call does not fit the method's signature. Nothing has run, and state is unchanged."""


class LoadError(RuntimeError):
    """The artifact is damaged, or cannot run on this machine."""
