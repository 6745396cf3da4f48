"""Writing a store, in a fixed amount of memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape, as_dtype
from tiga.storage.files.atomic import staged
from tiga.storage.files.checksums import BLOCK_BYTES
from tiga.storage.files.handles import NewFile, OpenFile
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg.id_writers import IntegerIdWriter, StringIdWriter, require_integers
from tiga.storage.formats.gfg.manifest import (
    COLUMNS,
    CURRENT_FORMAT,
    FAMILY,
    INT64,
    MANIFEST,
    OFFSETS,
    ROLES,
    DegreeTally,
    Field,
    Manifest,
    Seal,
)
from tiga.storage.formats.gfg.members import MemberWriter
from tiga.storage.rows import spans

_STEP = 1 << 15


class FieldWriter(MemberWriter):
    """Takes whole rows by `append`, or is a `RowSink` for pieces cut anywhere."""

    def __init__(self, path: Path, row_shape: Shape, dtype: NumpyDType, files: ExitStack) -> None:
        super().__init__(path, dtype, files)
        self.row_shape = row_shape

    def append(self, values: Array) -> None:
        if not values.ndim or values.shape[1:] != self.row_shape:
            raise ValueError(f"rows of shape {self.row_shape} cannot come from {values.shape}")
        super().append(values)


class StoreWriter:
    """A context manager. The store appears at `path` on a clean exit, and not otherwise.

    Each `add_` call continues where the last of its kind stopped. Degrees and columns need
    `begin` first; apart from that the calls may come in any order.
    """

    def __init__(self, path: StrPath, overwrite: bool = False) -> None:
        self.path = Path(path)
        self._writing = self._write(overwrite)
        self._files = ExitStack()
        self._index: _IndexWriter | None = None
        self._fields: dict[tuple[str, str], FieldWriter] = {}
        self._ids: IntegerIdWriter | StringIdWriter | None = None

    def __enter__(self) -> Self:
        self._writing.__enter__()
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._writing.__exit__(kind, error, trace)

    def begin(self, num_src: int, num_dst: int, sorted_by_dst: bool = True) -> None:
        num_src, num_dst = operator.index(num_src), operator.index(num_dst)
        if self._index:
            raise RuntimeError("begin was already called for this store")
        if min(num_src, num_dst) < 0:
            raise ValueError(f"a graph cannot have {num_src} sources and {num_dst} destinations")
        self._index = _IndexWriter(self._folder, num_src, num_dst, bool(sorted_by_dst), self._files)

    @property
    def column_dtype(self) -> NumpyDType:
        return self._begun().columns.dtype

    def add_degrees(self, degrees: Array) -> None:
        """The in-degrees of the next rows."""
        self._begun().add_degrees(degrees)

    def add_columns(self, columns: Array) -> None:
        """The sources of the next edges."""
        self._begun().add_columns(columns)

    def field(self, role: str, name: str, row_shape: Shape, dtype: Any) -> FieldWriter:
        if role not in ROLES:
            raise ValueError(f"a field's role is 'src', 'dst' or 'edge', not {role!r}")
        if not isinstance(name, str) or not name:
            raise ValueError(f"a field's name is a string that is not empty, not {name!r}")
        if (role, name) in self._fields:
            raise ValueError(f"the store already has the {role} field {name!r}")
        path = self._folder / f"field_{len(self._fields)}.bin"  # a name never becomes a path
        writer = FieldWriter(path, tuple(map(int, row_shape)), as_dtype(dtype).dtype, self._files)
        self._fields[role, name] = writer
        return writer

    def add_integer_ids(self, ids: Array) -> None:
        """The ids of the next rows, ascending."""
        self._ids = self._ids or IntegerIdWriter(self._folder, self._files)
        if not isinstance(self._ids, IntegerIdWriter):
            raise ValueError("a store's ids are integers or strings, not both")
        self._ids.add(ids)

    def add_string_ids(self, ids: Sequence[bytes]) -> None:
        """The ids of the next rows in UTF-8, ascending by their bytes."""
        self._ids = self._ids or StringIdWriter(self._folder, self._files)
        if not isinstance(self._ids, StringIdWriter):
            raise ValueError("a store's ids are integers or strings, not both")
        self._ids.add(ids)

    def _begun(self) -> _IndexWriter:
        if self._index is None:
            raise RuntimeError("call begin(num_src, num_dst) on the store's writer first")
        return self._index

    @contextmanager
    def _write(self, overwrite: bool) -> Iterator[None]:
        with (
            staged(
                self.path, overwrite=overwrite, kind="a .gfg store", is_same_kind=_is_replaceable
            ) as self._folder,
            self._files,
        ):
            self._folder.mkdir()
            yield
            text = self._finish().encode()
            with NewFile(self._folder / MANIFEST) as file:
                file.write(text)

    def _finish(self) -> Manifest:
        index = self._begun()
        seals = index.finish()
        rows = {"src": index.num_src, "dst": index.num_dst, "edge": index.num_edges}
        fields = []
        for (role, name), writer in self._fields.items():
            shape = (rows[role], *writer.row_shape)
            writer.require_count(math.prod(shape), f"the {role} field {name!r} of shape {shape}")
            fields.append(Field(role, name, shape, writer.dtype, writer.path.name))
            seals[writer.path.name] = writer.finish()
        if self._ids:
            if not self._ids.count == index.num_src == index.num_dst:
                raise ValueError(
                    f"{self._ids.count} ids cannot name {index.num_src} sources "
                    f"and {index.num_dst} destinations"
                )
            seals |= self._ids.finish()
        return Manifest(
            CURRENT_FORMAT,
            index.num_src,
            index.num_dst,
            index.num_edges,
            index.columns.dtype,
            index.sorted_by_dst,
            tuple(fields),
            index.degrees.statistics,
            self._ids.kind if self._ids else None,
            BLOCK_BYTES,
            seals,
        )


class _IndexWriter:
    """The two CSR arrays."""

    def __init__(
        self, folder: Path, num_src: int, num_dst: int, sorted_by_dst: bool, files: ExitStack
    ) -> None:
        self.num_src, self.num_dst, self.sorted_by_dst = num_src, num_dst, sorted_by_dst
        self.num_edges = 0
        self.degrees = DegreeTally()
        column_dtype = np.dtype(np.int32) if num_src <= 2**31 else INT64
        self.columns = MemberWriter(folder / COLUMNS, column_dtype, files)
        self._offsets = MemberWriter(folder / OFFSETS, INT64, files)
        self._offsets.append(np.zeros(1, INT64))

    def add_degrees(self, degrees: Array) -> None:
        require_integers(degrees, "degrees")
        for begin, end in spans(len(degrees), _STEP):
            part = degrees[begin:end].astype(INT64)
            if part.min() < 0:
                raise ValueError(f"a row cannot have {part.min()} edges; offsets must not fall")
            self.degrees.add(part)
            offsets = np.cumsum(part) + self.num_edges
            self._offsets.append(offsets)
            self.num_edges = int(offsets[-1])

    def add_columns(self, columns: Array) -> None:
        require_integers(columns, "columns")
        for source in (int(columns.min()), int(columns.max())) if len(columns) else ():
            if not 0 <= source < self.num_src:
                raise ValueError(f"source {source} is outside the {self.num_src} sources")
        self.columns.append(columns)

    def finish(self) -> dict[str, Seal]:
        if self.degrees.rows != self.num_dst:
            raise ValueError(f"{self.num_dst} rows were given {self.degrees.rows} degrees")
        self.columns.require_count(self.num_edges, "the column array")
        return {OFFSETS: self._offsets.finish(), COLUMNS: self.columns.finish()}


def _is_replaceable(path: Path) -> bool:
    """Whether `path` is an empty folder or a store, be it a damaged one."""
    if not path.is_dir():
        return False
    if (path / MANIFEST).is_file():
        manifest = OpenFile(path / MANIFEST)
        if f'"{FAMILY}'.encode() in manifest.take(0, min(manifest.size, BLOCK_BYTES)):
            return True
    has_index = (path / OFFSETS).is_file() and (path / COLUMNS).is_file()
    return (path.suffix == ".gfg" and has_index) or not any(path.iterdir())
