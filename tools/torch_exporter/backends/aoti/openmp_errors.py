"""Lets a failed index check raise. An exception inside an OpenMP loop would abort the process."""

import re

_CHECK = "TORCH_CHECK("
_FIRST_FAILURE = """\
#include <atomic>
#include <exception>
namespace {
struct FirstFailure {
    std::atomic<bool> happened{false};
    std::exception_ptr error;
    void keep() { if (!happened.exchange(true)) error = std::current_exception(); }
    void rethrow() const { if (error) std::rethrow_exception(error); }
};
}
"""
_TRY = "if (!first_failure.happened.load(std::memory_order_relaxed)) try {"
_CATCH = "} catch (...) { first_failure.keep(); }"


def propagate_exceptions(kernels: str) -> str:
    """Returns the C++ with each parallel region's first exception rethrown when the region ends."""
    if _CHECK not in kernels:
        return kernels
    lines = kernels.split("\n")
    for start, line in enumerate(lines):
        if not line.lstrip().startswith("#pragma omp parallel"):
            continue
        opening, closing = _block(lines, start, depth=1)
        if not any(_CHECK in each for each in lines[opening:closing]):
            continue
        for index in range(opening, closing):
            _wrap_in_try(lines, index)
        lines[start] = "{ FirstFailure first_failure;\n" + line
        lines[closing] += " first_failure.rethrow(); }"
    return _FIRST_FAILURE + "\n".join(lines)


def _wrap_in_try(lines: list[str], index: int) -> None:
    pragma = lines[index].strip()
    if pragma.startswith("#pragma omp simd"):
        lines[index] = ""
    elif pragma.startswith(("#pragma omp for", "#pragma omp single")):
        # Nothing may come between loops that are collapsed.
        collapsed = re.search(r"collapse\((\d+)\)", pragma)
        opening, closing = _block(lines, index, depth=int(collapsed[1]) if collapsed else 1)
        lines[opening] += _TRY
        lines[closing] = lines[closing].replace("}", _CATCH + " }")


def _block(lines: list[str], start: int, *, depth: int) -> tuple[int, int]:
    """Returns the lines of the braces of the depth-th block after `start`, matched by indent."""
    opening = start
    for _ in range(depth):
        opening = next(i for i in range(opening + 1, len(lines)) if lines[i].strip() == "{")
    return opening, lines.index(lines[opening].replace("{", "}"), opening)
