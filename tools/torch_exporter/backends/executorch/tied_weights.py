"""Stores a weight once if both XNNPACK and a portable kernel use it, as with a tied embedding.

ExecuTorch's serializer keeps the two kinds apart: portable kernels' constants are in one segment,
and each of XNNPACK's is in a named segment of its own. The format lets segments overlap, so this
patches the serializer, which is private, to point such a name into the segment of constants.
"""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import Any
from unittest import mock

from executorch.exir._serialize import _program
from executorch.exir.schema import DataSegment, NamedData


@contextlib.contextmanager
def stored_once() -> Iterator[None]:
    """Applies to the programs that are serialized within it."""
    extract_constants, extract_named = (
        _program._extract_constant_segment,
        _program._extract_named_data,
    )
    to_flatbuffer = _program._program_to_flatbuffer
    constants: dict[bytes, int] = {}  # Each constant's offset in its segment.
    shared: dict[str, DataSegment] = {}

    def note_constants(buffers: Any, tensor_alignment: int | None = None) -> Any:
        segment, offsets = extract_constants(buffers, tensor_alignment)
        if tensor_alignment:  # Without one, the buffers are the initial values of mutable tensors.
            constants.update((x.storage, at) for x, at in zip(buffers, offsets, strict=True))
        return segment, offsets

    def leave_out_shared(program: Any, segments: Any, buffers: Any, entries: Any) -> None:
        for name, entry in entries.items():
            data = buffers[entry.buffer_index]
            if data and data in constants and constants[data] % entry.alignment == 0:
                shared[name] = DataSegment(offset=constants[data], size=len(data))
        others = {name: entry for name, entry in entries.items() if name not in shared}
        extract_named(program, segments, buffers, others)

    def add_shared(program: Any, **options: Any) -> Any:
        for name, segment in shared.items():
            start = program.segments[program.constant_segment.segment_index].offset
            program.named_data.append(NamedData(key=name, segment_index=len(program.segments)))
            program.segments.append(dataclasses.replace(segment, offset=start + segment.offset))
        return to_flatbuffer(program, **options)

    with mock.patch.multiple(
        _program,
        _extract_constant_segment=note_constants,
        _extract_named_data=leave_out_shared,
        _program_to_flatbuffer=add_shared,
    ):
        yield
