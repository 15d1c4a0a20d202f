"""Formats failures for users: their own file and line, the cause, and what to try."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_MAX_FRAMES = 6
_MAX_LINES = 12
# The keys are patterns that are searched for in an error's type and message.
_ADVICE = {
    "data-dependent|DataDependentOutput|PendingUnbacked": "The code branches on, or takes a size "
    "from, a tensor's values. Use torch.where or torch.cond, or state what holds with "
    "torch._check.",
    "symbolic sizes": "An operator takes only fixed sizes. Pin the dims that reach it.",
    "finite upper bound|mem_offset": "A size depends on a tensor's values, and has no upper bound. "
    "State one with torch._check, or use another back end.",
    "Input spec name _lifted": "ExecuTorch fails on some methods without inputs. Give it one.",
    "UnsupportedOperatorException|DynamicOutputShape": "torch.export cannot trace that operator. "
    "Write that part with others.",
    "ModuleNotFoundError": "Add the file to `srcs`, or its library to `deps`.",
    "FileNotFoundError": "Add the file to `data`, and give its $(rootpath) to the factory.",
}
# These lines of torch's messages are meant for its own developers.
_NOISE = re.compile(r"TORCH_LOGS|TORCHDYNAMO_|draft_export|^(User|Framework) stack")
# After one of these, a message holds only C++ frames or a dump of the graph.
_DUMP = re.compile(r"Exception raised from|While executing %|Here is the node|Traceback \(most")
_OPERATOR = re.compile(r"(?:While executing %.*target=torch\.ops\.|^\s*target: )([\w.]+)", re.M)
_LIBRARY_PATH = re.compile(
    r"/(torch|torch_exporter|torch_artifacts|torch_kernels)/|/lib/python3\.\d+/(?!site-packages/)"
)


class ExportError(Exception):
    """A failure whose message names the cause and the fix."""


@contextlib.contextmanager
def while_doing(activity: str) -> Iterator[None]:
    """Turns any error of the user's code or of torch into an ExportError naming the activity."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        raise ExportError(f"{activity} failed") from error


def listing(title: str, items: Iterable[str]) -> str:
    """Returns the title followed by the sorted items, one to a line, truncated if they are many."""
    lines = sorted(items)
    if len(lines) > _MAX_LINES:
        lines[_MAX_LINES:] = [f"and {len(lines) - _MAX_LINES} more"]
    return "\n  ".join([f"{title}:", *lines])


def explain(error: BaseException, source_root: Path | None) -> str:
    """Returns a short report of the error, showing only the frames under `source_root`."""
    cause = error.__cause__ if isinstance(error, ExportError) else error
    # torch.fx appends a dump to any error that passes through it.
    message = _DUMP.split(str(error))[0].rstrip()
    lines = [message if isinstance(error, ExportError) else "the exporter failed"]
    if cause is None:
        return lines[0]
    summary = f"{type(cause).__name__}: {cause}"
    summary = re.sub(r"https://\S+", "PyTorch's documentation", summary)
    head = _DUMP.split(summary)[0]
    details = [line for line in head.splitlines() if line.strip() and not _NOISE.search(line)]
    details = details[:_MAX_LINES] or [type(cause).__name__]
    if source_root:
        lines += source_lines(_user_frames(cause, source_root))
    lines += details
    lines += advice_on(cause)
    text = "\n".join(lines)
    return relative_to(source_root, text) if source_root else text


def advice_on(error: BaseException) -> list[str]:
    """Returns lines that name the failing operator and the fix, if the error reveals them."""
    summary = f"{type(error).__name__}: {error}"
    advice = [text for regex, text in _ADVICE.items() if re.search(regex, summary, re.IGNORECASE)]
    return [*(f"The operator is {name}." for name in _OPERATOR.findall(summary)[:1]), *advice]


def source_lines(places: Sequence[tuple[str, int]]) -> Iterator[str]:
    """Yields `file:line` and that line's text, for the innermost few of the places."""
    for filename, line in places[-_MAX_FRAMES:]:
        yield f"  {filename}:{line}"
        yield f"    {linecache.getline(filename, line).strip()}"


def relative_to(source_root: Path, text: str) -> str:
    return re.sub(rf"{re.escape(str(source_root))}/(_main/)?", "", text)


def is_user_file(filename: str, source_root: Path) -> bool:
    """Returns whether a file is the user's own, and not part of Python, torch or these rules."""
    inner = filename.removeprefix(str(source_root))
    return filename.startswith(f"{source_root}/") and not _LIBRARY_PATH.search(inner)


def _user_frames(error: BaseException, root: Path) -> list[tuple[str, int]]:
    # With strict=True the model is interpreted, not run, and dynamo keeps its stack apart.
    dynamo_frames = getattr(error, "real_stack", None) or ()
    frames = [*traceback.extract_tb(error.__traceback__), *dynamo_frames]
    places = [(frame.filename, frame.lineno or 0) for frame in frames]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    found = [place for place in places if is_user_file(place[0], root)]
    earlier = error.__cause__ or error.__context__
    return found or (_user_frames(earlier, root) if earlier else [])
