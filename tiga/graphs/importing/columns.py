"""Which columns of a table hold the ids and the weight."""

from __future__ import annotations

import re
from collections.abc import Sequence

from tiga.graphs.importing.chunks import WEIGHT, Request, shown

_EDGE_NAMES = [
    ("source", "target"),
    ("source", "destination"),
    ("src", "dst"),
    ("src", "dest"),
    ("from", "to"),
    ("node1", "node2"),
]
_NODE_NAMES = [("id",), ("node",), ("vertex",)]


def usual_columns(names: Sequence[str], id_columns: int) -> list[int] | None:
    """Where the ids are, if they have the usual names in some spelling (`FromNodeId`, `dst_id`)."""
    plain = [re.sub(r"(?<=.)(node)?(id)?$", "", re.sub(r"[ _-]", "", n.lower())) for n in names]
    for usual in _EDGE_NAMES if id_columns == 2 else _NODE_NAMES:
        if all(name in plain for name in usual):
            return [plain.index(name) for name in usual]
    return None


def find_column(names: Sequence[str], wanted: str) -> int | None:
    """By its exact name, or else by that name in another letter case."""
    if wanted in names:
        return names.index(wanted)
    folded = [name.strip().casefold() for name in names]
    return folded.index(wanted.casefold()) if wanted.casefold() in folded else None


def choose_columns(file: str, names: Sequence[str], width: int, request: Request) -> list[int]:
    """The positions of the ids, then that of the weight if there is one."""
    if request.columns is not None:
        return [_position(file, names, width, column) for column in request.columns]
    count = request.id_columns
    if width < count:
        raise ValueError(f"{file} has one column, and an edge needs a source and a destination")
    ids = usual_columns(names, count) or list(range(count))
    if count == 1:
        return ids
    if (weight := find_column(names, WEIGHT)) is not None and weight not in ids:
        return [*ids, weight]
    return [*ids, max(ids) + 1] if max(ids) + 1 < width else ids


def _position(file: str, names: Sequence[str], width: int, column: int | str) -> int:
    position = find_column(names, column) if isinstance(column, str) else column
    if position is None or not 0 <= position < width:
        present = ", ".join(map(shown, names[:20])) or f"numbered 0 to {width - 1}, with no header"
        raise ValueError(f"{file} has no column {column!r}; its columns are {present}")
    return position
