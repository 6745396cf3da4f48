"""`manifest.json`: what a store holds. `docs/format.md` gives each key."""

from __future__ import annotations

import json
import math
from dataclasses import asdict, dataclass
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.storage.budgets import MiB, format_bytes
from tiga.storage.files.handles import OpenFile, damaged
from tiga.storage.formats.metadata import Metadata, sealed

FAMILY = "tiga.gfg."
FORMATS = ("tiga.gfg.csr.v1", "tiga.gfg.csr.v2", "tiga.gfg.csr.v3")
CURRENT_FORMAT = FORMATS[-1]
ROLES = ("src", "dst", "edge")
MAX_MANIFEST_BYTES = 16 * MiB

MANIFEST = "manifest.json"
OFFSETS = "row_ptr.bin"
COLUMNS = "col_idx.bin"
INTEGER_IDS = "ids.bin"
ID_OFFSETS = "id_ptr.bin"
ID_TEXT = "id_text.bin"
ID_DICTIONARY = "ids.lmdb"

INT64 = np.dtype(np.int64)


class DegreeStatistics(NamedTuple):
    """Of the in-degrees. All are 0 for a graph without rows."""

    min: int
    max: int
    empty_rows: int


class DegreeTally:
    """Gathers `DegreeStatistics` from the degrees as they go by."""

    def __init__(self) -> None:
        self.statistics = DegreeStatistics(0, 0, 0)
        self.rows = 0

    def add(self, degrees: Array) -> None:
        if len(degrees):
            least, most, empty = self.statistics
            self.statistics = DegreeStatistics(
                min(least, int(degrees.min())) if self.rows else int(degrees.min()),
                max(most, int(degrees.max())),
                empty + len(degrees) - int(np.count_nonzero(degrees)),
            )
            self.rows += len(degrees)


@dataclass(frozen=True)
class Field:
    role: str
    name: str
    shape: Shape
    dtype: NumpyDType
    file: str


@dataclass(frozen=True)
class Seal:
    """A member's size, and the checksum of its block checksums."""

    bytes: int
    checksum: str


@dataclass(frozen=True)
class Manifest:
    format: str
    num_src: int
    num_dst: int
    num_edges: int
    index_dtype: NumpyDType
    sorted_by_dst: bool
    fields: tuple[Field, ...]
    # The rest is new in v3.
    degrees: DegreeStatistics | None = None
    id_kind: str | None = None
    block_bytes: int = 0
    seals: dict[str, Seal] | None = None

    @property
    def offset_dtype(self) -> NumpyDType:
        return INT64 if self.format == CURRENT_FORMAT else self.index_dtype

    def rows_of_role(self, role: str) -> int:
        return {"src": self.num_src, "dst": self.num_dst, "edge": self.num_edges}[role]

    def member_sizes(self) -> list[tuple[str, int | None]]:
        """Every member, with the size that the counts imply if they imply one."""
        sizes: list[tuple[str, int | None]] = [
            (OFFSETS, (self.num_dst + 1) * self.offset_dtype.itemsize),
            (COLUMNS, self.num_edges * self.index_dtype.itemsize),
            *((each.file, math.prod(each.shape) * each.dtype.itemsize) for each in self.fields),
        ]
        if self.id_kind == "integer":
            sizes += [(INTEGER_IDS, self.num_dst * 8)]
        elif self.id_kind == "string":
            sizes += [(ID_OFFSETS, (self.num_dst + 1) * 8), (ID_TEXT, None), (ID_DICTIONARY, None)]
        return sizes

    def encode(self) -> bytes:
        assert self.degrees is not None and self.seals is not None
        values: dict[str, Any] = {
            "format": self.format,
            "num_src": self.num_src,
            "num_dst": self.num_dst,
            "num_edges": self.num_edges,
            "index_dtype": self.index_dtype.name,
            "sorted_by_dst": self.sorted_by_dst,
            "fields": [asdict(each) | {"dtype": each.dtype.name} for each in self.fields],
            "degrees": self.degrees._asdict(),
            "ids": self.id_kind,
            "block_bytes": self.block_bytes,
            "members": {file: asdict(self.seals[file]) for file, _ in self.member_sizes()},
        }
        text = json.dumps(sealed(values), indent=2).encode() + b"\n"
        _check_length(len(text), "the manifest")
        return text


def read_manifest(file: OpenFile) -> Manifest:
    _check_length(file.size, file.path)
    document = Metadata.parse(file.take(0, file.size), file.path)
    version = document.get("format", str)
    if version not in FORMATS:
        advice = "Upgrade Tiga to open it" if version.startswith(FAMILY) else "It is not a store"
        raise ValueError(
            f"{file.path} has the format {version!r:.60}, and this Tiga reads "
            f"{', '.join(FORMATS)}. {advice}"
        )
    # One flipped bit turns "v3" into "v2" or "v1", which must not switch the checks off.
    if version == CURRENT_FORMAT or "block_bytes" in document.values:
        document.check_seal()
    manifest = Manifest(
        version,
        document.count("num_src"),
        document.count("num_dst"),
        document.count("num_edges"),
        np.dtype(document.choice("index_dtype", ("int32", "int64"))),
        document.get("sorted_by_dst", bool, True),
        tuple(_field(Metadata(each, file.path)) for each in document.get("fields", list, [])),
        **(_additions_of_v3(document) if version == CURRENT_FORMAT else {}),
    )
    _check_consistency(manifest, file.path)
    return manifest


def _check_length(size: int, name: object) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"{name} has {format_bytes(size)}, and a manifest may have "
            f"{format_bytes(MAX_MANIFEST_BYTES)}"
        )


def _field(entry: Metadata) -> Field:
    file = entry.get("file", str)
    place = PurePosixPath(file)
    if place.is_absolute() or ".." in place.parts or not place.parts or not file.isprintable():
        raise damaged(entry.path, f"{file!r:.200} is not a file inside the store")
    role, name = entry.choice("role", ROLES), entry.get("name", str)
    return Field(role, name, entry.shape("shape"), entry.dtype("dtype"), file)


def _additions_of_v3(document: Metadata) -> dict[str, Any]:
    degrees, members = document.child("degrees"), document.child("members")
    has_ids = document.values.get("ids") is not None
    return {
        "degrees": DegreeStatistics(*map(degrees.count, DegreeStatistics._fields)),
        "id_kind": document.choice("ids", ("integer", "string")) if has_ids else None,
        "block_bytes": document.count("block_bytes", least=1),
        "seals": {
            file: Seal(members.child(file).count("bytes"), members.child(file).get("checksum", str))
            for file in members.values
        },
    }


def _check_consistency(manifest: Manifest, path: Path) -> None:
    if len({(each.role, each.name) for each in manifest.fields}) < len(manifest.fields):
        raise damaged(path, "two fields have the same role and name")
    for each in manifest.fields:
        if each.shape[:1] != (rows := manifest.rows_of_role(each.role),):
            fault = f"{each.role} field {each.name!r} has shape {each.shape}, not {rows} rows"
            raise damaged(path, fault)
    if manifest.id_kind and manifest.num_src != manifest.num_dst:
        raise damaged(path, "it has node ids, but num_src and num_dst differ")
    if manifest.seals is not None:
        for file, size in manifest.member_sizes():
            if file not in manifest.seals or size not in (None, manifest.seals[file].bytes):
                raise damaged(path, f"its entry for {file} is missing or has the wrong size")
