"""Finds the source lines that an operator comes from. The stored graph holds none.

This replaces a private method of torch.fx, which would keep only frames that are named `forward`.
tests/unit/debugging fails if it moves.
"""

import re
import traceback
from pathlib import Path
from unittest import mock

import torch

from torch_exporter import errors
from torch_exporter.capture.capture import Capture, capture
from torch_exporter.model.user_model import UserModel

_FRAME = re.compile(r'File "(.+)", line (\d+)')


def capture_with_lines(model: UserModel, root: Path) -> tuple[Capture, dict[tuple[str, str], str]]:
    """Captures the model, and also returns the source lines for each (method, node name)."""

    def users_frames(_: object, frames: traceback.StackSummary) -> traceback.StackSummary:
        kept = [frame for frame in frames if errors.is_user_file(frame.filename, root)]
        return traceback.StackSummary.from_list(kept)

    with mock.patch.object(torch.fx.proxy.TracerBase, "_filter_traceback_frames", users_frames):
        captured = capture(model)
    texts = {}
    for name, method in captured.graph.methods.items():
        for node in method.program.graph.nodes:
            frames = _FRAME.findall(node.meta.get("stack_trace") or "")
            places = [(file, int(line)) for file, line in frames if errors.is_user_file(file, root)]
            text = "\n".join(errors.source_lines(places))
            texts[name, node.name] = errors.relative_to(root, text)
    return captured, texts
