"""Checking a whole relation that is in memory."""

from __future__ import annotations

from tiga.dtypes import Array
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.topology.relations import Relation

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
