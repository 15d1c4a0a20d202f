"""TensorRT, which falls back to torch for the operators outside its engines."""

from typing import Any

from torch_report.backends import share


def graph_share(details: Any) -> float | None:
    methods = details["methods"].values()
    in_engines = sum(sum(x["operators"].values()) for each in methods for x in each["engines"])
    return share(in_engines, sum(sum(each["torch"].values()) for each in methods))
