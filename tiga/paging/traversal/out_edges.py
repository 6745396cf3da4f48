"""A relation's edges by source, at the least cost, and never worked out twice.

A store may keep them, and a symmetric relation is its own. Any other has to be sorted.
"""

from __future__ import annotations

import secrets
from collections.abc import Hashable
from pathlib import Path
from typing import Any

import numpy as np

from tiga.borrowed import fingerprint
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.routines.gathering import gather
from tiga.paging.topology.building import (
    has_transpose,
    is_in_memory,
    layout_room,
    transposed,
)
from tiga.paging.topology.relations import Derived, Relation
from tiga.paging.traversal.edge_reader import EdgeReader, Edges
from tiga.storage import shares
from tiga.storage.files.handles import FileRows
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans

# What each costs, in sweeps over the edges.
_SYMMETRY_CHECK, _SORT, _REORDERING, _REORDERING_ON_DISK = 2, 32, 16, 64
_FIELDS_KEPT = 4  # a caller may pass other weights each time
_EDGES_AT_ONCE = 1 << 22
_SYMMETRY = Path(__file__).with_name("symmetry.c")

_symmetric = Derived[dict[Hashable, bool]]()  # by the fields that were compared too
_reordered = Derived[dict[Hashable, RowSource]]()
_swept = Derived[float]()


class OutEdges:
    """The reverse of `edges`. `is_symmetric` speaks of the relation alone, not of its fields.

    Work can do without them by sweeping the in-edges. They are worthwhile once such sweeps have
    cost as much as they would: a graph of small diameter is then not sorted for one search, and
    no graph is swept for long.
    """

    def __init__(self, edges: Edges, is_symmetric: bool) -> None:
        relation = self._relation = edges.relation
        self._edges, self._keys = edges, tuple(map(_identity, edges.fields))
        self._table_room = shares.GATHERED_TABLE(current_scope().memory.available())
        self._symmetric = _symmetric.of(relation, dict)
        if is_symmetric:
            self._symmetric[()] = True
        # Whoever stored a transpose has asked for them. Only a costly first time can wait.
        is_stored = bool(relation.mirror) and has_transpose(relation, with_order=True)
        is_cheap = all(x.nbytes <= self._table_room for x in edges.fields)
        self._is_wanted = is_stored and (is_cheap or bool(_swept.get(relation)))
        self._is_affordable = True

    def count_sweeps(self, sweeps: float) -> None:
        _swept.put(self._relation, (_swept.get(self._relation) or 0) + sweeps)

    def is_due(self) -> bool:
        """Whether `if_worthwhile` has something to give or to try."""
        if not self._is_affordable:
            return False
        swept = _swept.get(self._relation) or 0
        is_symmetric = self._symmetric.get(self._keys)
        is_check_due = is_symmetric is None and swept >= _SYMMETRY_CHECK
        return is_symmetric or is_check_due or self._is_wanted or swept >= self._cost()

    def if_worthwhile(self) -> Edges | None:
        """None too if the budgets have no room to build them, since sweeps need none."""
        try:
            if self.is_due() and self._are_the_in_edges():
                return self._edges
            return self._transposed() if self.is_due() else None
        except MemoryError:
            self._is_affordable = False
            return None

    def get(self) -> Edges:
        return self._edges if self._are_the_in_edges() else self._transposed()

    def _are_the_in_edges(self) -> bool:
        """It is checked only if the other way to get them has work to do."""
        is_symmetric = self._symmetric.get(self._keys)
        if is_symmetric is None and self._cost():
            self._symmetric[self._keys] = is_symmetric = _is_symmetric(self._edges)
            _keep_latest(self._symmetric, _FIELDS_KEPT)
        return bool(is_symmetric)

    def _cost(self) -> int:
        known = _reordered.get(self._relation) or {}
        cost = 0 if has_transpose(self._relation, with_order=bool(self._keys)) else _SORT
        for key, field in zip(self._keys, self._edges.fields, strict=True):
            if key not in known:
                cost += _REORDERING if field.nbytes <= self._table_room else _REORDERING_ON_DISK
        return cost

    def _transposed(self) -> Edges:
        mirror = transposed(self._relation, with_order=bool(self._keys))
        known, fields = _reordered.of(self._relation, dict), []
        for key, field in zip(self._keys, self._edges.fields, strict=True):
            kept = known.pop(key, None)  # so that it returns as the most recent
            fields.append(known.setdefault(key, kept or _in_order_of(mirror, field)))
        _keep_latest(known, max(_FIELDS_KEPT, len(fields)))
        return Edges(mirror, fields, has_fixed_fields=True)


def _keep_latest(known: dict[Hashable, Any], count: int) -> None:
    """A key may hold a file open."""
    for key in list(known)[:-count]:
        known.pop(key, None)


def _identity(field: RowSource) -> Hashable:
    """A file that is open stays the same, but memory may be changed between two calls."""
    return field if isinstance(field, FileRows) else (field.shape, field.dtype, fingerprint(field))


def _in_order_of(mirror: Relation, field: RowSource) -> RowSource:
    assert mirror.order is not None
    room = layout_room(is_in_memory(mirror.columns))
    block = Block.create(current_scope().memory, field.shape, field.dtype, room=room)
    if block.size:
        gather(field, mirror.order, lambda: block)
    return block


def _is_symmetric(edges: Edges) -> bool:
    nodes, count, threads = edges.relation.num_dst, edges.relation.num_edges, thread_count()
    parts = list(spans(nodes, 1 + nodes // max(threads, count // _EDGES_AT_ONCE)))
    sums, statuses = np.zeros((threads, 1), np.uint64), [0] * len(parts)
    add_edges, salt = routine(_SYMMETRY, "add_edges"), secrets.randbits(63)
    room = shares.STREAM_BUFFER(current_scope().memory.available())
    with EdgeReader(edges, threads, room) as reader:

        def add(part: int, thread: int) -> None:
            cursors, width = reader.cursors[thread], len(edges.fields)
            statuses[part] = add_edges(cursors, width, nodes, *parts[part], salt, sums[thread])

        run_tasks(add, len(parts), threads)
        reader.check(min(statuses, default=0))
    return not sums.sum()
