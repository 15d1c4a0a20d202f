"""Shrinks a shared library by a section that nothing will read.

objcopy cannot: it pads a loaded section that it removes, so that addresses stay the same.
"""

import struct
from collections.abc import Sequence
from pathlib import Path

_PAGE = 4096
# type, flags, offset, address, physical address, size in the file, size in memory, alignment
_SEGMENT = struct.Struct("<IIQQQQQQ")
# name, type, flags, address, offset, size, link, info, alignment, entry size
_SECTION = struct.Struct("<IIQQQQIIQQ")
_TABLES = struct.Struct("<QQ8xH2xHH")  # Where the two tables are, their lengths, and the names.
_TABLES_AT = 32
_LOAD, _NOTE = 1, 4


def empty_section(library: Path, name: str) -> None:
    """Cuts the whole pages of a loaded, read-only section out of a 64-bit ELF file.

    Its segment is split around the gap, so every other byte is loaded at the same address.
    """
    data = bytearray(library.read_bytes())
    segments_at, sections_at, n_segments, n_sections, names = _TABLES.unpack_from(data, _TABLES_AT)
    segments = _rows(_SEGMENT, data, segments_at, n_segments)
    sections = _rows(_SECTION, data, sections_at, n_sections)
    wanted = f"{name}\0".encode()
    (section,) = (x for x in sections if data.startswith(wanted, sections[names][4] + x[0]))
    start, end = -(-section[4] // _PAGE) * _PAGE, (section[4] + section[5]) // _PAGE * _PAGE

    (before,) = (x for x in segments if x[0] == _LOAD and x[2] <= start < x[2] + x[5])
    after = before[:2] + [x + end - before[2] for x in before[2:5]]
    after += [x - end + before[2] for x in before[5:7]] + before[7:]
    before[5:7] = [start - before[2]] * 2
    # The table cannot grow, so the new segment takes the place of a note, which is optional.
    segments.remove(next(x for x in segments if x[0] == _NOTE))
    segments.insert(segments.index(before) + 1, after)

    section[5] = start - section[4]
    for rows, column in (segments, 2), (sections, 4):
        for row in rows:
            row[column] -= end - start if row[column] >= end else 0
    _store(_SEGMENT, data, segments_at, segments)
    _store(_SECTION, data, sections_at, sections)
    struct.pack_into("<Q", data, _TABLES_AT + 8, sections_at - (end - start))
    del data[start:end]
    library.write_bytes(data)


def _rows(row: struct.Struct, data: bytearray, offset: int, count: int) -> list[list[int]]:
    return [list(x) for x in row.iter_unpack(data[offset : offset + count * row.size])]


def _store(row: struct.Struct, data: bytearray, offset: int, rows: Sequence[list[int]]) -> None:
    data[offset : offset + len(rows) * row.size] = b"".join(row.pack(*x) for x in rows)
