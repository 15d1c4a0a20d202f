"""The errors that the kernel compiler raises on purpose."""


class KernelError(Exception):
    """A failure whose message tells the user the cause and the fix."""


class Unsupported(Exception):
    """An operator cannot be lowered. The message completes its name, as "with dropout" does."""
