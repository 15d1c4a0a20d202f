"""Enforces the limits of a case file while cases are made, before memory runs out."""

from torch_artifacts import limits
from torch_exporter.errors import ExportError

_HEADER_BYTES = 100 * 10**6  # The most that safetensors allows.


class CaseLimits:
    def __init__(self, what: str) -> None:
        self._what, self._calls, self._bytes = what, 0, _HEADER_BYTES

    def count_call(self, size: int) -> None:
        """Counts a call whose tensors take `size` bytes, and raises ExportError past a limit."""
        self._calls += 1
        self._bytes += size
        if self._calls > limits.CASE_FILE_CALLS:
            raise ExportError(
                f"{self._what} would pass the limit of {limits.CASE_FILE_CALLS:,} calls in a file. "
                "Yield fewer."
            )
        if self._bytes > limits.CASE_FILE_BYTES:
            raise ExportError(
                f"{self._what} would pass the limit of {limits.CASE_FILE_BYTES >> 30} GiB in a "
                "file. Make them smaller or fewer, or lower the typical sizes in `dims`."
            )
