"""How large a page is: what its rows and edges cost, and how many of them fit."""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass

from tiga.compiler.kernel import BLOCK_EDGES, DST
from tiga.paging.streams import Stream
from tiga.paging.topology.relations import Relation
from tiga.storage.budgets import MiB
from tiga.storage.memory.scope import (
    PAGE_ROWS,
    PREFETCH_DEPTH,
    current_scope,
    environment_integer,
    positive_integer,
)

LARGEST_PAGE = 8 * MiB  # larger ones gain nothing, and fall out of the cache before they are used
LARGEST_DEVICE_PAGE = 128 * MiB  # copying it takes longer than the host spends on a page
_OFFSET_BYTES = 17  # for each row: the cutter's window, its check, and the page's own copy


@dataclass(frozen=True)
class Paging:
    """A call's bound on the rows of a page, and how many pages it reads ahead."""

    page_rows: int
    prefetch_depth: int

    @classmethod
    def resolve(
        cls, page_rows: int | None = None, prefetch: bool = True, prefetch_depth: int | None = None
    ) -> Paging:
        """The call's own settings, else the scope's, else the environment's, else the defaults."""
        scope = current_scope()
        if page_rows is None:
            page_rows = scope.page_rows or environment_integer("TIGA_PAGED_PAGE_ROWS", PAGE_ROWS)
        if prefetch_depth is None:
            prefetch_depth = scope.prefetch_depth or environment_integer(
                "TIGA_PAGED_PREFETCH_DEPTH", PREFETCH_DEPTH
            )
        depth = positive_integer(prefetch_depth, "prefetch_depth")
        return cls(positive_integer(page_rows, "page_rows"), depth if prefetch else 0)


@dataclass(frozen=True)
class PageCost:
    """The bytes of a page for each row and each edge, and those it takes at any size."""

    row: int = 0
    edge: int = 0
    fixed: int = 0

    @classmethod
    def of(cls, streams: Iterable[Stream], relation: Relation | None) -> PageCost:
        """The buffers for the streams that are not pinned, and for the relation's offsets."""
        row, edge, fixed = (
            (_OFFSET_BYTES, 0, relation.offsets.read_scratch) if relation else (0, 0, 0)
        )
        for stream in streams:
            if stream.array is None:
                row += stream.row_bytes * (stream.role == DST)
                edge += stream.row_bytes * (stream.role != DST)
                fixed += stream.read_scratch
        return cls(row, edge, fixed)

    def __add__(self, other: PageCost) -> PageCost:
        return PageCost(self.row + other.row, self.edge + other.edge, self.fixed + other.fixed)

    def at(self, rows: int, edges: int) -> int:
        return self.fixed + rows * self.row + edges * self.edge

    def least(self, relation: Relation | None) -> int:
        return self.at(2, min(BLOCK_EDGES, relation.num_edges) if relation else 0)


@dataclass(frozen=True)
class PageSize:
    rows: int
    edges: int
    slots: int  # pages in memory at once
    in_lanes: bool = False  # each is read and computed by one thread


def size_pages(
    cost: PageCost, rows: int, relation: Relation | None, room: int, max_rows: int, slots: int
) -> PageSize | None:
    """The largest pages of which `slots` fit in `room`, with fewer slots if need be."""
    smallest_pages = room // max(cost.least(relation), 1)
    if not smallest_pages:
        return None
    # Reading ahead is not worth shrinking pages to a few rows.
    slots = min(slots, max(smallest_pages // 2, 1))
    edges = relation.num_edges if relation else 0
    spare = room // slots - cost.least(relation)
    page_rows = 1 + int(spare / max(cost.row + cost.edge * edges / max(rows, 1), 1e-9))
    page_rows = max(1, min(page_rows, rows, max_rows))
    spare -= (page_rows - 1) * cost.row
    page_edges = min(edges, BLOCK_EDGES + spare // cost.edge if cost.edge else edges)
    pages = max(math.ceil(rows / page_rows), math.ceil(edges / max(page_edges, 1)), 1)
    return PageSize(page_rows, page_edges, min(slots, pages))
