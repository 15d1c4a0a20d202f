"""Upgrades the JSON of a manifest in an earlier format. Keep migration.h in sync."""

from typing import Any


def from_version_1(manifest: dict[str, Any]) -> None:
    """Changes a manifest of format 1 into one of format 2. The artifact's files stay the same."""
    backend = manifest["backend"]
    # The code came first, and any second file had a role that the back end implied.
    second_role = "state" if backend in ("aoti_cuda", "tensorrt") else "weights"
    for index, file in enumerate(manifest["files"]):
        file["role"] = second_role if index else "code"
    # An axis of unknown length was null, and had no bound.
    for method in manifest["signature"]["methods"]:
        for output in method["outputs"]:
            output["shape"] = [{"max": None} if axis is None else axis for axis in output["shape"]]
    # Of these back ends, only a package with the model's own classes wrote to its state in place.
    if backend in ("executorch", "torch_package", "tvm"):
        details = manifest["details"]
        details["needs_recovery"] = details.get("preserve_structure", False)
