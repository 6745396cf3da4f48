"""Checking a relation once, and trusting it from then on."""

from __future__ import annotations

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.topology.relations import Relation
from tiga.storage.files.checksums import CheckedBytes
from tiga.storage.files.handles import FileRows

_ROWS_AT_ONCE = 1 << 16
_COLUMNS_AT_ONCE = 1 << 21  # for fewer, waking a thread costs more than it saves


def validate(relation: Relation, offsets: Array, columns: Array) -> None:
    """Once is enough, since other edges would be another relation."""
    for row in range(0, max(relation.num_dst, 1), _ROWS_AT_ONCE):
        relation.check_offsets(offsets[row : row + _ROWS_AT_ONCE + 1], row)

    def check(begin: int, end: int) -> None:
        relation.check_columns(columns[begin:end], begin)

    run_spans(check, len(columns), _COLUMNS_AT_ONCE, thread_count())
    relation.trusted = True


def note_checked(relation: Relation) -> None:
    """After a pass has checked every page. Only checksums hold later reads to the same bytes."""
    arrays = relation.offsets, relation.columns
    if all(isinstance(x, FileRows) and isinstance(x.data, CheckedBytes) for x in arrays):
        relation.trusted = True
