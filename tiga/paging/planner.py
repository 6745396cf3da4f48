"""How a pass fits the budget: what happens to the source fields, and how edges are laid out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum

from tiga.compiler.kernel import BLOCK_EDGES, SRC, Kernel
from tiga.dtypes import CPU
from tiga.kernels.runner import BAND_ROWS, ENTRIES_AHEAD, Layout, Runner, tile_state_dtypes
from tiga.paging import lanes
from tiga.paging.jobs import MOST_WORK, Job
from tiga.paging.routines.gathering import UNIQUE_BYTES, Coalescer, coalesced_cost
from tiga.paging.sizing import LARGEST_PAGE, PageCost, PageSize, size_pages
from tiga.paging.streams import Stream
from tiga.paging.topology.relations import Relation
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.memory.buffers import UNLIMITED, Tier
from tiga.storage.memory.scope import current_scope

_LARGEST_STRIPE = (1 << 31) - 1
_BAND_TILES = 16  # in a page, for the threads to share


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
    whole: bool = False  # the pass is one page, which is used where it is


_WHOLE = Choice(Strategy.RESIDENT, "the source fields fit, and all is in memory", whole=True)


def source_block_rows(job: Job, available: int) -> int:
    """A power of two, so that a shift finds a column's block."""
    row_bytes = max(1, sum(source.row_bytes for source in job.with_role(SRC).values()))
    rows = max(1, min(available // 10, 2 * job.largest_page) // row_bytes)
    return 1 << rows.bit_length() - 1


def state_hosts(kernel: Kernel) -> list[int | None]:
    """For each state of a stripe, a row output of its form, in whose memory it can wait."""
    free = {index: (x.shape, x.dtype) for index, x in enumerate(kernel.row_outputs)}
    hosts = []
    for state, dtype in zip(kernel.states, tile_state_dtypes(kernel), strict=True):
        hosts.append(next((i for i, form in free.items() if form == (state.shape, dtype)), None))
        free = {index: form for index, form in free.items() if index != hosts[-1]}
    return hosts


def state_cost(kernel: Kernel) -> PageCost:
    forms = zip(kernel.states, tile_state_dtypes(kernel), state_hosts(kernel), strict=True)
    return PageCost(row=sum(x.size * dtype.itemsize for x, dtype, host in forms if host is None))


def strategy_cost(job: Job, strategy: Strategy) -> PageCost:
    """What a strategy adds to each page."""
    if strategy is Strategy.COALESCED:
        sources = job.with_role(SRC).values()
        per_edge = sum(source.row_bytes for source in sources) + UNIQUE_BYTES
        return PageCost(0, per_edge, sum(Coalescer(source).scratch_bytes for source in sources))
    if strategy is Strategy.STRIPES:  # each edge's entry, and its position if it has values
        per_edge = 8 + 4 * job.kernel.has_edge_values
        return state_cost(job.kernel) + PageCost(0, per_edge, per_edge * ENTRIES_AHEAD)
    return PageCost()


def choose_layout(job: Job, strategy: Strategy) -> Layout:
    if strategy is Strategy.RESIDENT:
        return job.resident_layout
    return Layout.TILE if strategy is Strategy.STRIPES else Layout.CSR


def choose_size(
    job: Job, strategy: Strategy, runner: Runner, buffered: Sequence[Stream], cost: PageCost
) -> PageSize:
    """The pages for the memory that is available now. `cost` includes the `buffered` streams."""
    if strategy is Strategy.RESIDENT and (
        size := lanes.size_pages_for(job, runner, buffered, cost)
    ):
        return size
    is_reading = any(stream.is_input for stream in buffered) or strategy is Strategy.COALESCED
    layout = runner.layout
    memory, cost = job.memory, job.in_its_tier(cost)
    available, least = memory.available(), cost.least(job.relation)
    if layout is Layout.TILE:
        slots, room, max_rows, most = 1, available * 15 // 16, _LARGEST_STRIPE, _LARGEST_STRIPE
    elif job.device is not CPU:  # launches do not keep the host, and the longer the better
        slots, most = 1 + job.prefetch_depth, UNLIMITED
        room = min(available * 3 // 4, slots * job.largest_page)
        max_rows = job.most_rows or most
    else:
        most = max(MOST_WORK // job.kernel.cost, BLOCK_EDGES)
        if layout is Layout.BAND and job.relation and job.relation.num_src * BAND_ROWS <= 4 * most:
            most *= 4 * _BAND_TILES
        slots = 1 + (job.prefetch_depth if is_reading else 0)
        room = min(available // 2, slots * LARGEST_PAGE)
        max_rows = min(job.paging.page_rows, most) if job.paging else most
    # Where fixed costs take most of that room, take more, but leave slack: buffers are rounded up.
    room = max(room, min(2 * least * slots, available * 3 // 4), min(least, available))
    if size := size_pages(cost, job.rows, job.relation, room, max_rows, slots):
        return replace(size, edges=min(size.edges, most))
    raise memory.ledger.shortage(least, "the smallest page of this pass")


def fit_host(
    job: Job, strategy: Strategy, size: PageSize, streams: Sequence[Stream], fixed: int
) -> PageSize:
    """A device's pages, made smaller if what the host does for them would not fit in RAM."""
    cost = PageCost.of(streams, job.relation) + strategy_cost(job, strategy)
    states = state_cost(job.kernel).row if strategy is Strategy.STRIPES else 0
    # Finding a page's longest row takes a temporary of its offsets' size.
    cost = PageCost(cost.row - states + 8 * bool(job.relation), cost.edge, fixed)
    memory = current_scope().memory
    room = memory.available() * 3 // 4
    if host := size_pages(cost, job.rows, job.relation, room, size.rows, size.slots):
        is_tight = room < size.slots * cost.at(size.rows, size.edges)
        return replace(host, edges=min(host.edges, size.edges)) if is_tight else size
    raise memory.ram.shortage(cost.least(job.relation), "reading a page for the device")


def choose_strategy(job: Job, held_bytes: int = 0) -> Choice:
    """Keep the source fields in memory if they fit; else take the plan that reads the least."""
    if job.needs_no_pages():
        return _WHOLE
    if job.relation is None or not job.kernel.reads_sources:
        return Choice(Strategy.RESIDENT, "there are no source fields")
    memory, sources = job.memory, job.with_role(SRC).values()
    total, least = sum(source.nbytes for source in sources), job.cost().least(job.relation)
    with memory.workspace("planning") as trial:
        absent = [source for source in sources if trial.pin(source) is None]
        missing = sum(s.nbytes + s.read_scratch * (job.device is CPU) for s in absent)
        available = memory.available() - held_bytes
    for_pages = max(2 * least, min(available // 8, LARGEST_PAGE)) if missing else least
    if missing + for_pages <= available or not total:
        return Choice(Strategy.RESIDENT, f"the source fields ({format_bytes(total)}) fit", missing)

    enough = _enough(memory, missing + 2 * least - available, total)
    too_large = f"the source fields ({format_bytes(total)}) do not fit"
    costs = _streaming_costs(job, job.relation, memory.available() - held_bytes)
    if not costs:
        least += min(
            missing, job.in_its_tier(strategy_cost(job, Strategy.COALESCED)).least(job.relation)
        )
        advice = f"Raise the budget; with {enough} the source fields stay in memory"
        raise memory.ledger.shortage(least + held_bytes, "the smallest plan for this pass", advice)
    best = min(costs, key=costs.__getitem__)
    if best is Strategy.COALESCED:
        return Choice(best, f"{too_large}; pages touch few of them", costs[best])
    if job.kernel.takes_edges_in_any_order and not job.deterministic:
        return Choice(best, f"{too_large}, and pages touch them all over", costs[best])
    why = "deterministic" if job.deterministic else "not associative and commutative"
    reason = f"{too_large}, and the reducer is {why}, which rules out streaming source blocks"
    tier = "RAM" if job.device is CPU else "device"
    advice = f"A {tier} budget of {enough} would keep the source fields in memory"
    if Strategy.COALESCED not in costs:
        raise MemoryError(f"{reason}, the only plan that fits. {advice}")
    return Choice(Strategy.COALESCED, reason, costs[Strategy.COALESCED], advice)


def _streaming_costs(job: Job, relation: Relation, available: int) -> dict[Strategy, int]:
    """The source bytes that each plan would read, for those that fit."""
    sources, costs = list(job.with_role(SRC).values()), {}

    def size(strategy: Strategy, room: int, slots: int) -> PageSize | None:
        cost = job.cost() + job.in_its_tier(strategy_cost(job, strategy))
        return size_pages(cost, job.rows, relation, max(room, 0), job.rows, slots)

    usual = size(Strategy.COALESCED, min(available // 2, 3 * job.largest_page), 3)
    if page := usual or size(Strategy.COALESCED, available, 1):
        costs[Strategy.COALESCED] = coalesced_cost(sources, relation.columns, page.edges)
    blocks = 2 * source_block_rows(job, available) * sum(s.row_bytes for s in sources)
    if stripe := size(Strategy.STRIPES, available - blocks, 1):
        stripes = max(job.rows / stripe.rows, relation.num_edges / max(stripe.edges, 1))
        costs[Strategy.STRIPES] = math.ceil(stripes) * sum(s.nbytes for s in sources)
    return costs


def _enough(memory: Tier, shortfall: int, total: int) -> str:
    """A budget under which the source fields would stay in memory, as `tg.execution` takes it."""
    needed = (memory.ledger.limit or 0) + max(shortfall, 0)
    needed += min(needed // 6, LARGEST_PAGE) + total // 64
    needed += needed // 20
    return f"{-(-needed // MiB)}MiB" if needed > 8 * MiB else f"{-(-needed // KiB)}KiB"
