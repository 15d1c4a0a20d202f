"""AOTInductor, which falls back to torch's dispatcher for operators that it does not compile."""

from typing import Any

from torch_report.backends import share


def graph_share(details: Any) -> float | None:
    methods = details["operators"].values()
    return share(sum(x["compiled"] for x in methods), sum(x["dispatched"] for x in methods))
