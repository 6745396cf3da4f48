"""How a pass fits the budget: what happens to the source fields, and how edges are laid out."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from enum import Enum
from typing import cast

from tiga.compiler.ir import Node
from tiga.compiler.kernel import BLOCK_EDGES, DST, EDGE, SRC, Kernel
from tiga.dtypes import CPU, Device, NumpyDType, Shape
from tiga.kernels.runner import BAND_ROWS, Layout, tile_state_dtypes
from tiga.paging.gathering import UNIQUE_BYTES, Coalescer, coalesced_cost
from tiga.paging.relations import INT64, Relation
from tiga.paging.sizing import (
    LARGEST_DEVICE_PAGE,
    LARGEST_PAGE,
    PageCost,
    PageSize,
    Paging,
    size_pages,
)
from tiga.paging.streams import Stream
from tiga.storage.budgets import KiB, MiB, format_bytes
from tiga.storage.buffers import UNLIMITED, BufferManager, Tier
from tiga.storage.device_blocks import OnDevice, is_on
from tiga.storage.device_memory import DeviceMemory
from tiga.storage.rows import RowSource
from tiga.storage.scope import PAGE_ROWS, current_scope
from tiga.storage.strided import underlying

_LARGEST_STRIPE = (1 << 31) - 1
_MOST_WORK = 1 << 29  # for one launch, which may be a single task, so that Ctrl-C is noticed
_BAND_TILES = 16  # in a page, for the threads to share
_LARGEST_COPY = 256 * KiB  # copying an input up to this size costs less than paging it


@dataclass(frozen=True)
class Job:
    """A kernel and what it runs over."""

    kernel: Kernel
    inputs: Sequence[RowSource]
    rows: int
    relation: Relation | None = None
    paging: Paging | None = None
    deterministic: bool = False
    device: Device = CPU

    @property
    def memory(self) -> BufferManager | DeviceMemory:
        """The tier that its pages are in."""
        return current_scope().memory.of(self.device)

    @property
    def largest_page(self) -> int:
        return LARGEST_PAGE if self.device is CPU else LARGEST_DEVICE_PAGE

    def in_its_tier(self, cost: PageCost) -> PageCost:
        """A page's fixed costs are for reading, which takes RAM."""
        return cost if self.device is CPU else replace(cost, fixed=0)

    @property
    def whole_page(self) -> PageSize:
        return PageSize(self.rows, self.relation.num_edges if self.relation else 0, slots=1)

    def leading_axes(self, argument: Node) -> Shape:
        """What the whole array of one of the kernel's row, edge or shared inputs starts with."""
        if argument.attr == EDGE and self.relation:
            return (self.relation.num_edges,)
        return (self.rows,) if argument.attr == DST else ()

    def with_role(self, role: str) -> dict[int, RowSource]:
        return {i: self.inputs[i] for i, x in enumerate(self.kernel.inputs) if x.attr == role}

    def reads(self) -> dict[int, Stream]:
        """The streams of the row and edge inputs, by their place among all inputs."""
        pairs = enumerate(zip(self.kernel.inputs, self.inputs, strict=True))
        return {
            i: Stream(x.attr, x.shape, x.dtype, s) for i, (x, s) in pairs if x.attr in (DST, EDGE)
        }

    def writes(self) -> list[Stream]:
        groups = {DST: self.kernel.row_outputs, EDGE: self.kernel.edge_outputs}
        return [
            Stream(role, x.shape, x.dtype, is_input=False) for role in groups for x in groups[role]
        ]

    def cost(self) -> PageCost:
        """Of a page, if nothing is pinned."""
        streams = [*self.reads().values(), *self.writes(), self.columns(Layout.CSR)]
        return self.in_its_tier(PageCost.of(filter(None, streams), self.relation))

    def columns(self, layout: Layout) -> Stream | None:
        """The stream that says where each edge's source is, if the kernel reads any."""
        if self.relation is None or not self.kernel.reads_sources:
            return None
        if layout is Layout.BAND and (first := self.relation.first_sources):
            return Stream(DST, (), first.dtype, first)
        return Stream(EDGE, (), self.relation.columns.dtype, self.relation.columns)

    def index_dtype(self, layout: Layout) -> NumpyDType:
        """Of the columns that the kernel is given. A stripe's entries hold their rows too."""
        columns = self.columns(layout)
        return INT64 if columns is None or layout is Layout.TILE else columns.dtype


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
        return state_cost(job.kernel) + PageCost(edge=8 + 4 * job.kernel.has_edge_values)
    return PageCost()


def choose_layout(job: Job, strategy: Strategy) -> Layout:
    kernel, relation = job.kernel, job.relation
    if relation is None:
        return Layout.ROWS
    if strategy is Strategy.STRIPES:
        return Layout.TILE
    is_band = relation.first_sources and strategy is Strategy.RESIDENT and kernel.reads_sources
    # A band merges every block, which can round otherwise than the other plans do on short rows.
    may_tile = all(fold.merge for fold in kernel.folds) and (
        kernel.pruning or not job.deterministic
    )
    return Layout.BAND if is_band and may_tile and not kernel.reverse else Layout.CSR


def choose_size(job: Job, layout: Layout, cost: PageCost, is_reading: bool) -> PageSize:
    """The pages for the memory that is available now."""
    memory, cost = job.memory, job.in_its_tier(cost)
    available, least = memory.available(), cost.least(job.relation)
    if layout is Layout.TILE:
        slots, room, max_rows, most = 1, available * 15 // 16, _LARGEST_STRIPE, _LARGEST_STRIPE
    elif job.device is not CPU:  # launches do not keep the host, and the longer the better
        slots, most = 1 + (job.paging or Paging.resolve()).prefetch_depth, UNLIMITED
        room = min(available * 3 // 4, slots * job.largest_page)
        max_rows = job.paging.page_rows if _bounds_pages(job) and job.paging else most
    else:
        most = max(_MOST_WORK // job.kernel.cost, BLOCK_EDGES)
        if layout is Layout.BAND and job.relation and job.relation.num_src * BAND_ROWS <= 4 * most:
            most *= 4 * _BAND_TILES
        slots = 1 + ((job.paging or Paging.resolve()).prefetch_depth if is_reading else 0)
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


def _bounds_pages(job: Job) -> bool:
    """Whether the user has asked for pages smaller than the whole."""
    return job.paging is not None and PAGE_ROWS != job.paging.page_rows < job.rows


def _fits_on_its_device(job: Job) -> bool:
    """Whether the inputs are there, with room for the relation and the results beside them."""
    kernel, relation, available = job.kernel, job.relation, job.memory.available()
    needed, arrays = job.rows * sum(x.nbytes for x in kernel.row_outputs), list(job.inputs)
    small = min(_LARGEST_COPY, available // 64)
    if _bounds_pages(job) or not all(x.nbytes <= small or is_on(x, job.device) for x in arrays):
        return False
    if relation:
        needed += relation.num_edges * sum(x.nbytes for x in kernel.edge_outputs) + 8 * job.rows
        if columns := job.columns(choose_layout(job, Strategy.RESIDENT)):
            arrays.append(cast(RowSource, columns.store))
    # What is available counts Tiga's own idle values, which are about to be pinned.
    needed += sum(x.nbytes for x in arrays if not isinstance(underlying(x), OnDevice))
    return needed <= available // 2


def _needs_no_pages(job: Job) -> bool:
    """Whether all is in memory, with room for the results beside it."""
    kernel, relation, available = job.kernel, job.relation, current_scope().memory.available()
    needed = job.rows * sum(x.nbytes for x in kernel.row_outputs)
    if relation:
        if not (relation.offsets.resident and relation.columns.resident):
            return False
        # One row is never split here, so this bounds the time for which Ctrl-C may have to wait.
        if relation.num_edges * kernel.cost > 8 * _MOST_WORK:
            return False
        needed += relation.num_edges * sum(x.nbytes for x in kernel.edge_outputs)
        needed += relation.columns.nbytes + 4 * relation.offsets.nbytes
    if _bounds_pages(job):
        return False
    for source in job.inputs:
        if not source.resident and source.nbytes > min(_LARGEST_COPY, available // 64):
            return False
        needed += source.nbytes + source.read_scratch
    return needed <= available // 2


def choose_strategy(job: Job, held_bytes: int = 0) -> Choice:
    """Keep the source fields in memory if they fit; else take the plan that reads the least."""
    if _needs_no_pages(job) if job.device is CPU else _fits_on_its_device(job):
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
