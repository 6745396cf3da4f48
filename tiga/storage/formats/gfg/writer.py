"""Writing a store, in a fixed amount of memory."""

from __future__ import annotations

import math
import operator
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, Self, cast

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape, as_dtype
from tiga.storage.files.atomic import staged
from tiga.storage.files.checksums import BLOCK_BYTES
from tiga.storage.files.handles import NewFile
from tiga.storage.files.io import StrPath
from tiga.storage.formats.csr import columns_fault
from tiga.storage.formats.gfg.id_writers import (
    IntegerIdWriter,
    StringIdWriter,
    TextWriter,
    require_integers,
)
from tiga.storage.formats.gfg.ids import IdBatch
from tiga.storage.formats.gfg.manifest import (
    COLUMNS,
    CURRENT_FORMAT,
    EDGE_ORDER,
    INT64,
    MANIFEST,
    OFFSETS,
    ROLES,
    TRANSPOSE,
    Categories,
    DegreeTally,
    Field,
    Manifest,
    Seal,
    position_dtype,
)
from tiga.storage.formats.gfg.members import MemberWriter
from tiga.storage.formats.gfg.parts import parts_of_store
from tiga.storage.formats.gfg.texts import Texts
from tiga.storage.rows import spans

ROW_BLOCK_BYTES = 2048
"""The checksum block of a field with wide rows, which are also read one by one."""

_WIDE_ROW_BYTES = 32
_STEP = 1 << 15


class FieldWriter(MemberWriter):
    """Takes whole rows by `append`, or is a `RowSink` for pieces cut anywhere."""

    def __init__(self, path: Path, row_shape: Shape, dtype: NumpyDType, files: ExitStack) -> None:
        is_wide = math.prod(row_shape) * dtype.itemsize >= _WIDE_ROW_BYTES
        super().__init__(path, dtype, files, ROW_BLOCK_BYTES if is_wide else BLOCK_BYTES)
        self.row_shape = row_shape

    def append(self, values: Array) -> None:
        if not values.ndim or values.shape[1:] != self.row_shape:
            raise ValueError(f"rows of shape {self.row_shape} cannot come from {values.shape}")
        super().append(values)


class StoreWriter:
    """A context manager. The store appears at `path` on a clean exit, and not otherwise.

    Each `add_` call continues where the last of its kind stopped. Degrees and columns need
    `begin` first; apart from that the calls may come in any order. `account`, any JSON value, and
    `symmetric` may be set at any time.
    """

    def __init__(self, path: StrPath, overwrite: bool = False) -> None:
        self.path = Path(path)
        self._writing = self._write(overwrite)
        self._files = ExitStack()
        self.account: Any = None
        self.symmetric: bool | None = None
        self.keeps_given_order = False
        self.times: set[tuple[str, str]] = set()
        """The role and name of each int64 field that counts microseconds since 1970."""
        self._index: CsrWriter | None = None
        self._transpose: CsrWriter | None = None
        self._categories: dict[tuple[str, str], TextWriter] = {}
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
        self._sorted_by_dst = bool(sorted_by_dst)
        self._index = CsrWriter(self._folder, "", num_src, num_dst, self._files)

    @property
    def csr(self) -> CsrWriter:
        if self._index is None:
            raise RuntimeError("call begin(num_src, num_dst) on the store's writer first")
        return self._index

    def transpose(self) -> CsrWriter:
        """Takes the edges grouped by source, with their order."""
        counts = self.csr.num_dst, self.csr.num_src
        self._transpose = CsrWriter(self._folder, TRANSPOSE, *counts, self._files)
        return self._transpose

    def add_degrees(self, degrees: Array) -> None:
        """The in-degrees of the next rows."""
        self.csr.add_degrees(degrees)

    def add_columns(self, columns: Array) -> None:
        """The sources of the next edges."""
        self.csr.add_columns(columns)

    def field(self, role: str, name: str, row_shape: Shape, dtype: Any) -> FieldWriter:
        if role not in ROLES:
            raise ValueError(f"a field's role is 'src', 'dst', 'node' or 'edge', not {role!r}")
        if not isinstance(name, str) or not name:
            raise ValueError(f"a field's name is a string that is not empty, not {name!r}")
        if (role, name) in self._fields:
            raise ValueError(f"the store already has the {role} field {name!r}")
        path = self._folder / f"field_{len(self._fields)}.bin"  # a name never becomes a path
        writer = FieldWriter(path, tuple(map(int, row_shape)), as_dtype(dtype).dtype, self._files)
        self._fields[role, name] = writer
        return writer

    def add_categories(self, role: str, name: str, texts: Texts) -> None:
        """The texts that the next codes of an int32 field stand for."""
        if (role, name) not in self._categories:
            stem = self._folder / f"categories_{len(self._categories)}"
            paths = Path(f"{stem}_ptr.bin"), Path(f"{stem}_text.bin")
            self._categories[role, name] = TextWriter(*paths, self._files)
        self._categories[role, name].add(texts)

    def add_ids(self, ids: IdBatch) -> None:
        """The ids of the next rows: ascending integers, or texts that ascend by their bytes."""
        kind = StringIdWriter if isinstance(ids, Texts) else IntegerIdWriter
        self._ids = self._ids or kind(self._folder, self._files)
        if not isinstance(self._ids, kind):
            raise ValueError("a store's ids are integers or strings, not both")
        self._ids.add(cast(Any, ids))

    @contextmanager
    def _write(self, overwrite: bool) -> Iterator[None]:
        with (
            staged(
                self.path, overwrite=overwrite, kind="a .gfg store", parts_of=parts_of_store
            ) as self._folder,
            self._files,
        ):
            self._folder.mkdir()
            yield
            text = self._finish().encode()
            with NewFile(self._folder / MANIFEST) as file:
                file.write(text)

    def _finish(self) -> Manifest:
        index = self.csr
        seals = index.finish()
        if self._transpose:
            seals |= self._transpose.finish()
            self._transpose.columns.require_count(index.num_edges, "the transpose")
        if self._ids:
            if not self._ids.count == index.num_src == index.num_dst:
                raise ValueError(
                    f"{self._ids.count} ids cannot name {index.num_src} sources "
                    f"and {index.num_dst} destinations"
                )
            seals |= self._ids.finish()
        has_nodes = self.symmetric or any(role == "node" for role, _ in self._fields)
        if has_nodes and index.num_src != index.num_dst:
            raise ValueError(
                f"a graph with {index.num_src} sources and {index.num_dst} destinations cannot "
                "be symmetric or have node fields; give them the role 'src' or 'dst'"
            )
        for key in self._categories:
            if key not in self._fields or self._fields[key].dtype != np.int32:
                raise ValueError(f"the categories of {key[1]!r} need an int32 field of that name")
        fields = tuple(self._finish_field(*key, seals) for key in self._fields)
        given_order = "identity" if self.keeps_given_order else None
        return Manifest(
            CURRENT_FORMAT,
            index.num_src,
            index.num_dst,
            index.num_edges,
            index.columns.dtype,
            self._sorted_by_dst,
            fields,
            index.degrees.statistics,
            self._ids.kind if self._ids else None,
            seals,
            "stored" if EDGE_ORDER in seals else given_order,
            self._transpose is not None,
            self.symmetric,
            self.account,
        )

    def _finish_field(self, role: str, name: str, seals: dict[str, Seal]) -> Field:
        writer, index = self._fields[role, name], self.csr
        rows = {"src": index.num_src, "edge": index.num_edges}.get(role, index.num_dst)
        shape = (rows, *writer.row_shape)
        writer.require_count(math.prod(shape), f"the {role} field {name!r} of shape {shape}")
        seals[writer.path.name] = writer.finish()
        categories = None
        if texts := self._categories.get((role, name)):
            seals |= texts.finish()
            categories = Categories(texts.count, texts.offsets.path.name, texts.text.path.name)
        if (is_time := (role, name) in self.times) and writer.dtype != INT64:
            raise ValueError(f"the times in {name!r} must be int64, not {writer.dtype}")
        return Field(role, name, shape, writer.dtype, writer.path.name, categories, is_time)


class CsrWriter:
    """The two CSR arrays, and the edge order if it is asked for. Their names get a `prefix`."""

    def __init__(
        self, folder: Path, prefix: str, num_src: int, num_dst: int, files: ExitStack
    ) -> None:
        self.num_src, self.num_dst, self.num_edges = num_src, num_dst, 0
        self.degrees = DegreeTally()
        self.columns = MemberWriter(folder / (prefix + COLUMNS), position_dtype(num_src), files)
        self.offsets = MemberWriter(folder / (prefix + OFFSETS), INT64, files)
        self.offsets.append(np.zeros(1, INT64))
        self._order_path, self._files = folder / (prefix + EDGE_ORDER), files
        self._order: MemberWriter | None = None

    def begin_order(self, num_edges: int) -> MemberWriter:
        """Takes the position that each edge had before."""
        self._order = MemberWriter(self._order_path, position_dtype(num_edges), self._files)
        return self._order

    def add_degrees(self, degrees: Array) -> None:
        require_integers(degrees, "degrees")
        for begin, end in spans(len(degrees), _STEP):
            part = degrees[begin:end].astype(INT64)
            if part.min() < 0:
                raise ValueError(f"a row cannot have {part.min()} edges; offsets must not fall")
            self.degrees.add(part)
            offsets = np.cumsum(part) + self.num_edges
            self.offsets.append(offsets)
            self.num_edges = int(offsets[-1])

    def add_columns(self, columns: Array) -> None:
        require_integers(columns, "columns")
        if fault := columns_fault(columns, self.columns.count, self.num_src):
            raise ValueError(fault)
        self.columns.append(columns)

    def finish(self) -> dict[str, Seal]:
        if self.degrees.rows != self.num_dst:
            raise ValueError(f"{self.num_dst} rows were given {self.degrees.rows} degrees")
        self.columns.require_count(self.num_edges, "the column array")
        if self._order:
            self._order.require_count(self.num_edges, "the edge order")
        members = filter(None, (self.offsets, self.columns, self._order))
        return {each.path.name: each.finish() for each in members}
