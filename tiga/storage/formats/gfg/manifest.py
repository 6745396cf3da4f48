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
FORMATS = tuple(f"{FAMILY}csr.v{version}" for version in (1, 2, 3, 4))
CURRENT_FORMAT = FORMATS[-1]
ROLES = ("src", "dst", "node", "edge")
MAX_MANIFEST_BYTES = 16 * MiB

MANIFEST = "manifest.json"
OFFSETS = "row_ptr.bin"
COLUMNS = "col_idx.bin"
INTEGER_IDS = "ids.bin"
ID_OFFSETS = "id_ptr.bin"
ID_TEXT = "id_text.bin"
ID_DICTIONARY = "ids.lmdb"
EDGE_ORDER = "edge_order.bin"
TRANSPOSE = "transpose_"
"""Before the names of the offsets, the columns and the edge order, for those of the transpose."""

INT64 = np.dtype(np.int64)


def position_dtype(count: int) -> NumpyDType:
    """The narrowest type for the numbers below `count`."""
    return np.dtype(np.int32) if count <= 1 << 31 else INT64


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
class Categories:
    """The texts that a field's codes stand for: how many, and their two members."""

    count: int
    offsets: str
    text: str


@dataclass(frozen=True)
class Field:
    role: str
    name: str
    shape: Shape
    dtype: NumpyDType
    file: str
    categories: Categories | None = None
    time: bool = False


@dataclass(frozen=True)
class Seal:
    """A member's size, that of its blocks, and the checksum of their checksums."""

    bytes: int
    block_bytes: int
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
    # New in v3.
    degrees: DegreeStatistics | None = None
    id_kind: str | None = None
    seals: dict[str, Seal] | None = None
    # New in v4.
    edge_order: str | None = None
    transpose: bool = False
    symmetric: bool | None = None
    account: Any = None

    @property
    def offset_dtype(self) -> NumpyDType:
        return self.index_dtype if self.format in FORMATS[:2] else INT64

    def rows_of_role(self, role: str) -> int:
        return {"src": self.num_src, "edge": self.num_edges}.get(role, self.num_dst)

    def member_sizes(self) -> list[tuple[str, int | None]]:
        """Every member, with the size that the counts imply if they imply one."""
        sizes: list[tuple[str, int | None]] = [
            (OFFSETS, (self.num_dst + 1) * self.offset_dtype.itemsize),
            (COLUMNS, self.num_edges * self.index_dtype.itemsize),
            *((each.file, math.prod(each.shape) * each.dtype.itemsize) for each in self.fields),
        ]
        for texts in filter(None, (each.categories for each in self.fields)):
            sizes += [(texts.offsets, (texts.count + 1) * 8), (texts.text, None)]
        if self.id_kind == "string":
            sizes += [(ID_OFFSETS, (self.num_dst + 1) * 8), (ID_TEXT, None)]
            sizes += [(ID_DICTIONARY, None)] * (ID_DICTIONARY in (self.seals or ()))
        elif self.id_kind:
            sizes += [(INTEGER_IDS, self.num_dst * 8)]
        order_bytes = self.num_edges * position_dtype(self.num_edges).itemsize
        if self.edge_order == "stored":
            sizes += [(EDGE_ORDER, order_bytes)]
        if self.transpose:
            sizes += [
                (TRANSPOSE + OFFSETS, (self.num_src + 1) * 8),
                (TRANSPOSE + COLUMNS, self.num_edges * position_dtype(self.num_dst).itemsize),
                (TRANSPOSE + EDGE_ORDER, order_bytes),
            ]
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
            "edge_order": self.edge_order,
            "transpose": self.transpose,
            "symmetric": self.symmetric,
            "account": json.loads(json.dumps(self.account, allow_nan=False)),  # as it will be read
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
    if version in FORMATS[2:] or "members" in document.values:
        document.check_seal()
    manifest = Manifest(
        version,
        document.count("num_src"),
        document.count("num_dst"),
        document.count("num_edges"),
        np.dtype(document.choice("index_dtype", ("int32", "int64"))),
        document.get("sorted_by_dst", bool, True),
        tuple(_field(Metadata(each, file.path)) for each in document.get("fields", list, [])),
        **(_additions_of_v3(document) if version in FORMATS[2:] else {}),
        **(_additions_of_v4(document) if version in FORMATS[3:] else {}),
    )
    _check_consistency(manifest, file.path)
    return manifest


def _check_length(size: int, name: object) -> None:
    if size > MAX_MANIFEST_BYTES:
        raise ValueError(
            f"{name} has {format_bytes(size)}, and a manifest may have "
            f"{format_bytes(MAX_MANIFEST_BYTES)}"
        )


def _member_name(entry: Metadata, key: str) -> str:
    file = entry.get(key, str)
    place = PurePosixPath(file)
    if place.is_absolute() or ".." in place.parts or not place.parts or not file.isprintable():
        raise damaged(entry.path, f"{file!r:.200} is not a file inside the store")
    return file


def _field(entry: Metadata) -> Field:
    role, name = entry.choice("role", ROLES), entry.get("name", str)
    categories = None
    if entry.values.get("categories") is not None:
        texts = entry.child("categories")
        files = _member_name(texts, "offsets"), _member_name(texts, "text")
        categories = Categories(texts.count("count"), *files)
    file = _member_name(entry, "file")
    shape, is_time = entry.shape("shape"), entry.get("time", bool, False)
    return Field(role, name, shape, entry.dtype("dtype"), file, categories, is_time)


def _optional(document: Metadata, key: str, options: tuple[Any, ...]) -> Any:
    if (value := document.values.get(key)) is not None and value not in options:
        raise document.invalid(key)
    return value


def _additions_of_v3(document: Metadata) -> dict[str, Any]:
    degrees, members = document.child("degrees"), document.child("members")
    for_all = document.values.get("block_bytes")  # v3 has one size

    def seal(entry: Metadata) -> Seal:
        block_bytes = entry.count("block_bytes", least=1, default=for_all)
        return Seal(entry.count("bytes"), block_bytes, entry.get("checksum", str))

    return {
        "degrees": DegreeStatistics(*map(degrees.count, DegreeStatistics._fields)),
        "id_kind": _optional(document, "ids", ("integer", "unsigned", "string")),
        "seals": {file: seal(members.child(file)) for file in members.values},
    }


def _additions_of_v4(document: Metadata) -> dict[str, Any]:
    return {
        "edge_order": _optional(document, "edge_order", ("identity", "stored")),
        "transpose": document.get("transpose", bool),
        "symmetric": _optional(document, "symmetric", (False, True)),
        "account": document.values.get("account"),
    }


def _check_consistency(manifest: Manifest, path: Path) -> None:
    if len({(each.role, each.name) for each in manifest.fields}) < len(manifest.fields):
        raise damaged(path, "two fields have the same role and name")
    for each in manifest.fields:
        if each.shape[:1] != (rows := manifest.rows_of_role(each.role),):
            fault = f"{each.role} field {each.name!r} has shape {each.shape}, not {rows} rows"
            raise damaged(path, fault)
        if each.categories and each.dtype != np.int32:
            raise damaged(path, f"field {each.name!r} has categories, but is not int32")
        if each.time and each.dtype != INT64:
            raise damaged(path, f"field {each.name!r} has times, but is not int64")
    has_nodes = manifest.id_kind or any(each.role == "node" for each in manifest.fields)
    if (has_nodes or manifest.symmetric) and manifest.num_src != manifest.num_dst:
        raise damaged(path, "it has one set of nodes, but num_src and num_dst differ")
    if manifest.seals is not None:
        for file, size in manifest.member_sizes():
            if file not in manifest.seals or size not in (None, manifest.seals[file].bytes):
                raise damaged(path, f"its entry for {file} is missing or has the wrong size")
