"""Failures as users should see them: their own file and line, the cause, and what to try."""

import contextlib
import linecache
import re
import traceback
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_MOST_FRAMES = 6
_MOST_LINES = 12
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
    "FileNotFoundError": "Add the file to `data`, and find it relative to __file__.",
}
# Lines in torch's messages that are meant for its own developers.
_NOISE = re.compile(r"TORCH_LOGS|TORCHDYNAMO_|draft_export|^(User|Framework) stack")
# From here on, they hold a stack of C++ frames or a dump of the graph.
_DUMP = re.compile(r"Exception raised from|While executing %|Here is the node|Traceback \(most")
_OPERATOR = re.compile(r"(?:While executing %.*target=torch\.ops\.|^\s*target: )([\w.]+)", re.M)
_OURS = re.compile(r"/(torch|torch_exporter|torch_artifacts)/")


class ExportError(Exception):
    """A failure whose message names the cause and the fix."""


@contextlib.contextmanager
def while_doing(activity: str) -> Iterator[None]:
    """Says what was going on when the user's code, or torch, raises."""
    try:
        yield
    except ExportError:
        raise
    except (Exception, SystemExit) as error:
        raise ExportError(f"{activity} failed") from error


def listing(title: str, items: Iterable[str]) -> str:
    lines = sorted(items)
    if len(lines) > _MOST_LINES:
        lines[_MOST_LINES:] = [f"and {len(lines) - _MOST_LINES} more"]
    return "\n  ".join([f"{title}:", *lines])


def explain(error: BaseException, source_root: Path | None) -> str:
    """A short account of the error, with no frames but those of files under `source_root`."""
    cause = error.__cause__ if isinstance(error, ExportError) else error
    ours = _DUMP.split(str(error))[0].rstrip()  # torch.fx adds to an error that passes through it.
    lines = [ours if isinstance(error, ExportError) else "the exporter failed"]
    if cause is None:
        return lines[0]
    summary = f"{type(cause).__name__}: {cause}"
    summary = re.sub(r"https://\S+", "PyTorch's documentation", summary)
    head = _DUMP.split(summary)[0]
    details = [line for line in head.splitlines() if line.strip() and not _NOISE.search(line)]
    details = details[:_MOST_LINES] or [type(cause).__name__]
    if source_root:
        lines += source_lines(_user_frames(cause, source_root))
    lines += details
    lines += advice_on(cause)
    text = "\n".join(lines)
    return relative_to(source_root, text) if source_root else text


def advice_on(error: BaseException) -> list[str]:
    """Returns what to change, or at which operator, as far as a library's error tells."""
    summary = f"{type(error).__name__}: {error}"
    advice = [text for sign, text in _ADVICE.items() if re.search(sign, summary, re.IGNORECASE)]
    return [*(f"The operator is {name}." for name in _OPERATOR.findall(summary)[:1]), *advice]


def source_lines(places: Sequence[tuple[str, int]]) -> Iterator[str]:
    for filename, line in places[-_MOST_FRAMES:]:
        yield f"  {filename}:{line}"
        yield f"    {linecache.getline(filename, line).strip()}"


def relative_to(source_root: Path, text: str) -> str:
    return re.sub(rf"{re.escape(str(source_root))}/(_main/)?", "", text)


def is_users(filename: str, source_root: Path) -> bool:
    inner = filename.removeprefix(str(source_root))
    return filename.startswith(f"{source_root}/") and not _OURS.search(inner)


def _user_frames(error: BaseException, root: Path) -> list[tuple[str, int]]:
    # With strict=True the model is interpreted, not run, and dynamo keeps its stack apart.
    frames = [
        *traceback.extract_tb(error.__traceback__),
        *(getattr(error, "real_stack", None) or ()),
    ]
    places = [(frame.filename, frame.lineno or 0) for frame in frames]
    if isinstance(error, SyntaxError) and error.filename:
        places.append((error.filename, error.lineno or 0))
    found = [place for place in places if is_users(place[0], root)]
    earlier = error.__cause__ or error.__context__
    return found or (_user_frames(earlier, root) if earlier else [])
