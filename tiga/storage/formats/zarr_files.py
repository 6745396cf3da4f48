"""The files of a Zarr array: which they are, and whether they are still as they were.

Zarr opens each chunk by name and takes a missing one for the fill value. Left to itself, it would
read wrong numbers from an array that has lost a chunk, or has been written to or replaced.
"""

from __future__ import annotations

import array
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tiga.storage.files.atomic import IsPart
from tiga.storage.files.checksums import new_hash
from tiga.storage.files.handles import outwait

if TYPE_CHECKING:
    import zarr

METADATA_FILES = ("zarr.json", ".zarray")
_ANY_CHUNK = re.compile(r"(c|[0-9]+)([./][0-9]+)*")


def is_zarr_array(path: Path) -> bool:
    """Not a group, which may hold many arrays."""
    if not (path / "zarr.json").is_file():
        return (path / ".zarray").is_file()
    return group_format(path) != 3


def group_format(path: Path) -> int | None:
    """The Zarr version of the group at `path`, if there is one."""
    if _document(path / "zarr.json").get("node_type") == "group":
        return 3
    return 2 if (path / ".zgroup").is_file() else None


def consolidating_group(path: Path) -> Path | None:
    """The group around the array at `path` that keeps a copy of its metadata, if one does."""
    for group in path.parents:
        if not group_format(group):
            break
        name = path.relative_to(group).as_posix()
        copies = _document(group / "zarr.json").get("consolidated_metadata")
        if {name, f"{name}/.zarray"} & set(
            (copies or _document(group / ".zmetadata")).get("metadata", ())
        ):
            return group
    return None


def _document(path: Path) -> dict[str, Any]:
    with suppress(ValueError, RecursionError):
        if path.is_file() and isinstance(values := json.loads(path.read_bytes()), dict):
            return values
    return {}


def array_at(path: Path) -> zarr.Array[Any] | None:
    """None also if its metadata is damaged."""
    import zarr

    with suppress(ValueError, TypeError, KeyError):
        return zarr.open_array(path, mode="r") if is_zarr_array(path) else None
    return None


def parts_of_array(path: Path) -> IsPart | None:
    """None unless `path` is an empty folder or an array, be it a damaged one."""
    if not path.is_dir() or (not is_zarr_array(path) and any(path.iterdir())):
        return None
    is_chunk = _chunk_names(old) if (old := array_at(path)) is not None else _ANY_CHUNK.fullmatch
    return lambda name: name in (*METADATA_FILES, ".zattrs") or bool(is_chunk(name))


def _chunk_names(stored: zarr.Array[Any]) -> IsPart:
    """Whether a name is that of a chunk, or of a folder on the way to one."""
    steps = stored.metadata.encode_chunk_key((0,) * stored.ndim).split("/")
    names = ("/".join(steps[: depth + 1]) for depth in range(len(steps)))
    pattern = re.compile("|".join(re.escape(name).replace("0", "[0-9]+") for name in names))
    return lambda name: bool(pattern.fullmatch(name))


class Inventory:
    """The files of an array in `folder` as they were when it was opened, in 16 bytes each."""

    def __init__(self, folder: Path, stored: zarr.Array[Any]) -> None:
        self._folder = folder
        marks, newest = array.array("Q"), 0
        for name, status in self._walk("", _chunk_names(stored)):
            marks.extend((_mark(name), _mark(name, status)))
            newest = max(newest, status.st_mtime_ns)
        self._marks = np.frombuffer(marks, np.uint64)
        self._marks.sort()
        self.digest = new_hash(self._marks.data).intdigest()
        outwait(newest)

    def _walk(self, prefix: str, is_chunk: IsPart) -> Iterator[tuple[str, os.stat_result]]:
        with os.scandir(self._folder / prefix) as entries:
            for entry in entries:
                if (name := prefix + entry.name) in METADATA_FILES or is_chunk(name):
                    if entry.is_dir():
                        yield from self._walk(f"{name}/", is_chunk)
                    else:
                        yield name, entry.stat()

    def had(self, name: str) -> bool:
        return self._holds(_mark(name))

    def is_unchanged(self, name: str) -> bool:
        try:
            return self._holds(_mark(name, (self._folder / name).stat()))
        except (FileNotFoundError, NotADirectoryError):
            return not self.had(name)

    def _holds(self, mark: int) -> bool:
        at = int(self._marks.searchsorted(np.uint64(mark)))
        return at < len(self._marks) and int(self._marks[at]) == mark


def _mark(name: str, status: os.stat_result | None = None) -> int:
    stamp = status and (status.st_ino, status.st_size, status.st_mtime_ns)
    return new_hash(f"{name} {stamp}".encode()).intdigest()
