"""How a pass fits the budget: what happens to the source fields, and how large a page is."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from enum import Enum

from tiga.compiler.kernel import BLOCK_EDGES, DST, EDGE, SRC, Kernel
from tiga.paging.gathering import UNIQUE_BYTES, Coalescer, coalesced_cost
from tiga.paging.relations import Relation
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.buffers import BufferManager
from tiga.storage.rows import RowSource
from tiga.storage.scope import (
    PAGE_ROWS,
    PREFETCH_DEPTH,
    current_scope,
    environment_integer,
    positive_integer,
)

LARGEST_PAGE = 8 * MiB  # larger ones gain nothing, and fall out of the cache before they are used
_LARGEST_SOURCE_BLOCK = 16 * MiB
_OFFSET_BYTES = 17  # for each row: the cutter's window, its check, and the page's own copy
TILE_BYTES = 12  # for each edge of a stripe: its row, column and position, sorted by source block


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


class Strategy(Enum):
    RESIDENT = "resident sources"
    COALESCED = "coalesced source reads"
    STRIPES = "source blocks"


@dataclass(frozen=True)
class Choice:
    strategy: Strategy
    reason: str
    source_bytes: int = 0  # estimated reads of source fields
    advice: str | None = None  # what would make the pass faster


@dataclass(frozen=True)
class PageCost:
    """The bytes of a page for each row and each edge, and those it takes at any size."""

    row: int
    edge: int
    fixed: int

    def least(self, relation: Relation | None) -> int:
        edges = min(BLOCK_EDGES, relation.num_edges) if relation else 0
        return self.fixed + 2 * self.row + edges * self.edge


@dataclass(frozen=True)
class PageSize:
    rows: int
    edges: int
    slots: int  # pages in memory at once


def source_block_rows(sources: Sequence[RowSource], available: int) -> int:
    """A power of two, so that a shift finds a column's block."""
    row_bytes = max(1, sum(source.row_bytes for source in sources))
    rows = max(1, min(available // 10, _LARGEST_SOURCE_BLOCK) // row_bytes)
    return 1 << rows.bit_length() - 1


def page_cost(streams: Sequence[tuple[str, int, int]], relation: Relation | None) -> PageCost:
    """`streams` has the role, row bytes and read scratch of each array that needs a buffer."""
    return PageCost(
        sum(nbytes for role, nbytes, _ in streams if role == DST)
        + (_OFFSET_BYTES if relation else 0),
        sum(nbytes for role, nbytes, _ in streams if role == EDGE),
        sum(scratch for _, _, scratch in streams)
        + (relation.offsets.read_scratch if relation else 0),
    )


def with_sources(cost: PageCost, strategy: Strategy, sources: Sequence[RowSource]) -> PageCost:
    if strategy is Strategy.COALESCED:
        per_edge = sum(source.row_bytes for source in sources) + UNIQUE_BYTES
        scratch = sum(Coalescer(source).scratch_bytes for source in sources)
        return PageCost(cost.row, cost.edge + per_edge, cost.fixed + scratch)
    if strategy is Strategy.STRIPES:
        return PageCost(cost.row, cost.edge + TILE_BYTES, cost.fixed)
    return cost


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


def choose_strategy(
    kernel: Kernel,
    inputs: Sequence[RowSource],
    relation: Relation,
    memory: BufferManager,
    *,
    held_bytes: int,
    deterministic: bool,
) -> Choice:
    """Keep the source fields in memory if they fit; else take the plan that reads the least."""
    roles = [(node.attr, source) for node, source in zip(kernel.inputs, inputs, strict=True)]
    sources = [source for role, source in roles if role == SRC]
    total = sum(source.nbytes for source in sources)
    streams = [
        (role, source.row_bytes, source.read_scratch) for role, source in roles if role != SRC
    ]
    streams += [(EDGE, relation.columns.row_bytes, relation.columns.read_scratch)]
    streams += [(DST, state.nbytes, 0) for state in kernel.states]
    streams += [(EDGE, output.nbytes, 0) for output in kernel.edge_outputs]
    cost = page_cost(streams, relation)
    with memory.workspace("planning") as trial:
        missing = sum(s.nbytes + s.read_scratch for s in sources if trial.pin(s) is None)
        available = memory.available() - held_bytes
    for_pages = max(2 * cost.least(relation), min(available // 8, LARGEST_PAGE))
    if (
        missing + for_pages <= available
        or not total
        or (not missing and cost.least(relation) <= available)
    ):
        return Choice(Strategy.RESIDENT, f"the source fields ({format_bytes(total)}) fit", missing)

    enough = _enough(memory, missing + 2 * cost.least(relation) - available, total)
    available = memory.available() - held_bytes
    too_large = f"the source fields ({format_bytes(total)}) do not fit"
    choices = []
    room = max(min(available // 2, 3 * LARGEST_PAGE), 0)
    coalesced = with_sources(cost, Strategy.COALESCED, sources)
    if size := size_pages(coalesced, relation.num_dst, relation, room, relation.num_dst, 3) or (
        size_pages(coalesced, relation.num_dst, relation, max(available, 0), relation.num_dst, 1)
    ):
        moved = coalesced_cost(sources, relation.columns, size.edges)
        choices.append(Choice(Strategy.COALESCED, f"{too_large}; pages touch few of them", moved))
    blocks = 2 * source_block_rows(sources, available) * sum(s.row_bytes for s in sources)
    striped, room = with_sources(cost, Strategy.STRIPES, sources), max(available - blocks, 0)
    if size := size_pages(striped, relation.num_dst, relation, room, relation.num_dst, 1):
        stripes = max(relation.num_dst / size.rows, relation.num_edges / max(size.edges, 1))
        reason = f"{too_large}, and pages touch them all over"
        choices.append(Choice(Strategy.STRIPES, reason, math.ceil(stripes) * total))
    if not choices:
        raise memory.ram.shortage(
            min(missing + cost.least(relation), coalesced.least(relation)) + held_bytes,
            "the smallest plan for this pass",
            f"Raise the budget; with {enough} the source fields stay in memory",
        )
    best = min(choices, key=lambda choice: choice.source_bytes)
    if best.strategy is Strategy.COALESCED or (
        kernel.takes_edges_in_any_order and not deterministic
    ):
        return best
    why = "deterministic" if deterministic else "not associative and commutative"
    ruled_out = f"the reducer is {why}, which rules out streaming source blocks"
    advice = f"A RAM budget of {enough} would keep the source fields in memory"
    if len(choices) == 1:
        raise MemoryError(f"{too_large}, and {ruled_out}, the only plan that fits. {advice}")
    return Choice(
        Strategy.COALESCED, f"{too_large}, and {ruled_out}", choices[0].source_bytes, advice
    )


def _enough(memory: BufferManager, shortfall: int, total: int) -> str:
    """A budget under which the source fields would stay in memory, as `tg.execution` takes it."""
    needed = (memory.ram.limit or 0) + max(shortfall, 0)
    needed += min(needed // 6, LARGEST_PAGE) + total // 64
    needed += needed // 20
    return f"{-(-needed // MiB)}MiB" if needed > 8 * MiB else f"{-(-needed // KiB)}KiB"
