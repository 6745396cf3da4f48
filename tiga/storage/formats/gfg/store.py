"""An open store."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array
from tiga.storage.files.handles import damaged
from tiga.storage.files.io import StrPath
from tiga.storage.formats.csr import columns_fault, offsets_fault
from tiga.storage.formats.gfg.dictionary import Dictionary
from tiga.storage.formats.gfg.ids import IntegerIds, NodeIds, StringIds
from tiga.storage.formats.gfg.manifest import (
    COLUMNS,
    EDGE_ORDER,
    ID_DICTIONARY,
    ID_OFFSETS,
    ID_TEXT,
    INT64,
    INTEGER_IDS,
    MANIFEST,
    OFFSETS,
    ROLES,
    TRANSPOSE,
    DegreeStatistics,
    DegreeTally,
    position_dtype,
)
from tiga.storage.formats.gfg.members import Members, Progress
from tiga.storage.formats.gfg.texts import BYTE, TextColumn
from tiga.storage.rows import RowSource, spans

_STEP = 1 << 17


class Transpose(NamedTuple):
    """CSR by source, and the position of each of its edges in the store's own order."""

    offsets: RowSource
    columns: RowSource
    order: RowSource


class Store:
    """A `.gfg` folder of any version. Opening reads the manifest and no other data.

    It keeps its files open, so it stays as it is when the path is overwritten. It pickles as a
    reference to the path, which is refused if the store there has changed.
    """

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path).absolute()
        self._members = members = Members(self.path)
        manifest = members.manifest
        self.format = manifest.format
        self.num_src, self.num_dst = manifest.num_src, manifest.num_dst
        self.num_edges = manifest.num_edges
        self.sorted_by_dst = manifest.sorted_by_dst
        self.degrees = manifest.degrees
        self.has_checksums = manifest.seals is not None
        self.seals = manifest.seals
        self.bytes_on_disk = members.bytes_on_disk
        self.offsets: RowSource = members.rows(OFFSETS, (self.num_dst + 1,), manifest.offset_dtype)
        self.columns: RowSource = members.rows(COLUMNS, (self.num_edges,), manifest.index_dtype)
        self.fields: dict[str, dict[str, RowSource]] = {role: {} for role in ROLES}
        self.categories: dict[tuple[str, str], TextColumn] = {}
        for each in manifest.fields:
            self.fields[each.role][each.name] = members.rows(each.file, each.shape, each.dtype)
            if texts := each.categories:
                column = self._texts(texts.offsets, texts.text, texts.count)
                self.categories[each.role, each.name] = column
        self.times = frozenset((each.role, each.name) for each in manifest.fields if each.time)
        self.ids = self._ids(manifest.id_kind) if manifest.id_kind else None
        self.symmetric, self.account = manifest.symmetric, manifest.account
        self.edge_order: RowSource | None = None
        self.keeps_given_order = manifest.edge_order == "identity"
        if manifest.edge_order == "stored":
            self.edge_order = self._per_edge(EDGE_ORDER, self.num_edges)
        self.transpose = None
        if manifest.transpose:
            self.transpose = Transpose(
                members.rows(TRANSPOSE + OFFSETS, (self.num_src + 1,), INT64),
                self._per_edge(TRANSPOSE + COLUMNS, self.num_dst),
                self._per_edge(TRANSPOSE + EDGE_ORDER, self.num_edges),
            )

    def _per_edge(self, name: str, limit: int) -> RowSource:
        return self._members.rows(name, (self.num_edges,), position_dtype(limit))

    def _texts(self, offsets: str, text: str, count: int) -> TextColumn:
        members = self._members
        return TextColumn(
            members.rows(offsets, (count + 1,), INT64),
            members.rows(text, (members.files[text].size,), BYTE),
            self.path / text,
        )

    def _ids(self, kind: str) -> NodeIds:
        members = self._members
        if kind == "string":
            dictionary = Dictionary(members) if ID_DICTIONARY in members.files else None
            return StringIds(self._texts(ID_OFFSETS, ID_TEXT, self.num_dst), self.path, dictionary)
        dtype = INT64 if kind == "integer" else np.dtype(np.uint64)
        return IntegerIds(members.rows(INTEGER_IDS, (self.num_dst,), dtype), self.path)

    def verify(self, progress: Progress | None = None) -> None:
        """Read everything, and raise ValueError at the first damage.

        `progress` is called with counts of bytes that add up to about `bytes_on_disk`.
        """
        progress = progress or (lambda count: None)
        scanned = self.scan_degrees(progress)
        if self.degrees not in (None, scanned):
            raise damaged(self.path / MANIFEST, "its degree statistics are not those of the rows")
        for columns in self.scan_columns():
            progress(columns.nbytes)
        for name, _ in self._members.manifest.member_sizes():
            if name not in (OFFSETS, COLUMNS):
                self._members.read_through(name, progress)
        if self.ids:
            self.ids.verify()

    def scan_degrees(self, progress: Progress | None = None) -> DegreeStatistics:
        """The statistics as the offsets give them, which are checked on the way."""
        tally = DegreeTally()
        for begin, end in spans(self.num_dst + 1, _STEP):
            offsets = self.offsets.rows(first := max(begin - 1, 0), end)
            if fault := offsets_fault(offsets, first, self.num_dst, self.num_edges):
                raise damaged(self.path / OFFSETS, fault)
            tally.add(np.diff(offsets))
            if progress:
                progress((end - begin) * self.offsets.dtype.itemsize)
        return tally.statistics

    def scan_columns(self) -> Iterator[Array]:
        """The source of every edge, a checked chunk at a time."""
        for begin, end in spans(self.num_edges, _STEP):
            columns = self.columns.rows(begin, end)
            if fault := columns_fault(columns, begin, self.num_src):
                raise damaged(self.path / COLUMNS, fault)
            yield columns
