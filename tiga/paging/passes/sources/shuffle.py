"""Source fields whose rows are copied, in one sweep, to where each page will find them.

The sources are divided into blocks as large as a page.

1. Walk the pages, and list for each block the rows that they request of it, page after page.
2. Read each block once, and write the requested rows in that order: the block's run.
3. Each page reads its piece of every run, and its columns are renumbered to match.

The edges stay in their order, and the bytes moved are linear in the size of the graph.
"""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tiga.compiler.kernel import EDGE, PARAM, SRC
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.kernels.runner import Page, Runner
from tiga.kernels.threads import run_tasks
from tiga.paging.passes.buffered import Buffered
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.sources.base import SourceStrategy, with_inputs
from tiga.paging.passes.sources.requests import Requests, renumber
from tiga.paging.passes.streams import Stream
from tiga.paging.planning.draft import Draft, NoRoomError, Offer, fewest_pages
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.planner import TRANSFER_COST, WRITE_COST
from tiga.paging.planning.workload import Name, Workload
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.progress import SHARE_ONLY, progress_bar
from tiga.storage import shares
from tiga.storage.budgets import power_of_two
from tiga.storage.files.handles import OpenFile
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSource, front, spans

_LONGEST_PAGE = 1 << 26  # edges, so that a walk over them returns in time for Ctrl-C
_BYTES_PER_BLOCK = 256  # its counts and positions, in all the arrays and lists that have them
_SHORTEST_LIST = 16  # requests
_WALK_COST = 32  # for each edge: listing it, and renumbering it


class Shuffle(SourceStrategy):
    """A slot's buffer of rows holds a block during the sweep, and afterwards a page's sources."""

    name, suits = "shuffled sources", "reading them for each stripe would cost more"

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.edges > 0

    @classmethod
    def buffers(cls, draft: Draft) -> None:
        workload, room = draft.workload, min(draft.left, draft.host_left)
        sources, edges, index_dtype = workload.operands(SRC), workload.edges, draft.index_dtype

        def table(name: Hashable, shape: Shape, dtype: NumpyDType, shared: bool = False) -> None:
            draft.add(BufferSpec(name, PARAM, shape, dtype, shared=shared, on_host=True))

        # Rows are taken from a block `step` at a time, by indices that NumPy widens.
        per_row = sum(x.row_bytes for x in sources) + INT64.itemsize
        step = max(min(shares.SHUFFLE_WRITE(room) // per_row, edges), 1)
        draft.reserve("widening requests", step * INT64.itemsize)
        for x in sources:
            draft.add(BufferSpec(("rows", x.name), EDGE, x.row_shape, x.dtype, on_host=True))
            draft.add_sent(x.name, EDGE, x.row_shape, x.dtype)
            table(("requested", x.name), (step, *x.row_shape), x.dtype)
            draft.reserve((x.name, "scratch"), x.location.read_scratch)
        draft.add(BufferSpec("numbers", EDGE, (), index_dtype, on_host=True))
        draft.add_sent("columns", EDGE, (), index_dtype)
        batch = min(shares.SHUFFLE_TABLE(room) // INT32.itemsize, edges)
        table("requests", (max(batch, _SHORTEST_LIST),), INT32)
        entries = min(shares.SHUFFLE_TABLE(room) // (2 * INT64.itemsize), 2 * edges)
        table("seen", (power_of_two(entries), 2), INT64)
        for x in map(workload.vector, ("offsets", "columns")):
            length = power_of_two(shares.SPAN_BUFFER(room) // x.row_bytes)
            table(("buffered", x.name), (length,), x.dtype, shared=True)

    @classmethod
    def pages(cls, draft: Draft, offer: Offer) -> PageSize | None:
        """Two long ones, since a page's piece of a run grows with the square of its size."""
        workload, paging = draft.workload, draft.workload.paging
        rows = paging.page_rows if paging.insists else _LONGEST_PAGE

        def largest() -> PageSize:
            nbytes = shares.STRIPE(draft.left)
            return draft.pages(Offer(nbytes, min(offer.slots, 2), rows, _LONGEST_PAGE))

        most_blocks = 2 * _count_blocks(workload, largest())  # the lists leave pages a bit less
        room = shares.REQUEST_LISTS(min(draft.left, draft.host_left)) // INT32.itemsize
        room = max(min(room, 2 * workload.edges), most_blocks * _SHORTEST_LIST)
        draft.add(BufferSpec("lists", PARAM, (room,), INT32, shared=True, on_host=True))
        draft.reserve("counting requests", most_blocks * _BYTES_PER_BLOCK, shared=True)
        if _count_blocks(workload, size := largest()) > most_blocks:
            raise NoRoomError(2 * draft.room.kernel_tier, "the smallest plan for this pass")
        return size

    @classmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        """At the most: a page that names a source twice moves it once."""
        workload, sources = draft.workload, draft.workload.operands(SRC)
        pieces = fewest_pages(workload, size.rows, size.edges) * _count_blocks(workload, size)
        lists = workload.edges // _list_length(workload, size, draft.buffers)
        transfers = (len(sources) * min(int(pieces), workload.edges) + 2 * lists) * TRANSFER_COST
        moved = sum(x.nbytes for x in sources) + (WRITE_COST + 1) * cls.scratch(draft, size)
        return moved + transfers + workload.edges * _WALK_COST

    @classmethod
    def scratch(cls, draft: Draft, size: PageSize) -> int:
        workload = draft.workload
        per_edge = sum(x.row_bytes for x in workload.operands(SRC)) + 2 * INT32.itemsize
        # On average a page is over half full of rows or of edges, split rows included.
        pages = 4 * int(fewest_pages(workload, size.rows, size.edges) + 1)
        length = _list_length(workload, size, draft.buffers)
        per_block = pages * INT64.itemsize + length * INT32.itemsize
        return workload.edges * per_edge + _count_blocks(workload, size) * per_block

    @classmethod
    def traffic(
        cls,
        plan: PassPlan,
        sources: Mapping[Name, RowSource],
        extents: Iterable[Extent],
        relation: Relation,
    ) -> tuple[int, int]:
        block_rows, pages = _block_rows(plan.workload, plan.size), 0
        counts = np.zeros(_count_blocks(plan.workload, plan.size), INT64)
        seen = np.empty(plan.buffer("seen").row_shape, INT64)
        for extent in extents:
            columns = relation.columns.rows(extent.edges.start, extent.edges.stop)
            relation.check_columns(columns, extent.edges.start)
            renumber(columns, seen, block_rows, counts, np.empty_like(columns))
            pages += 1
        row_bytes = sum(x.row_bytes for x in sources.values())
        length = _list_length(plan.workload, plan.size, plan.buffers)
        lists = int((counts // (length - 1)).sum()) * length * INT32.itemsize
        written = int(counts.sum()) * row_bytes + lists
        swept = np.minimum(block_rows, relation.num_src - np.flatnonzero(counts) * block_rows)
        read = written + int(swept.sum()) * row_bytes + 2 * pages * counts.nbytes
        read += relation.columns.nbytes * ("columns" not in plan.in_memory)
        read += relation.offsets.nbytes * (not relation.offsets.resident)
        return read, written + (pages + 1) * counts.nbytes

    def __init__(self, memory: PassMemory, runner: Runner, relation: Relation | None) -> None:
        assert relation
        super().__init__(memory, runner, relation := _buffered(relation, memory))
        plan, self._relation = memory.plan, relation
        self._block_rows = _block_rows(plan.workload, plan.size)
        self._blocks = _count_blocks(plan.workload, plan.size)
        self._bounds = _new_file(memory)  # before each page, and after the last: all runs' lengths
        shape = self._blocks, _list_length(plan.workload, plan.size, plan.buffers)
        lists, file = front(memory.buffers["lists"][0], shape), _new_file(memory)
        requests = Requests(self._block_rows, lists, file, memory.report)
        lengths = self._list_requests(requests)
        self._starts = lengths.cumsum() - lengths  # of each block's run, among the rows of a file
        self._runs = {name: _new_file(memory) for name in self.names}
        blocks = np.flatnonzero(lengths).tolist()
        with progress_bar("shuffling sources", total=len(blocks), bar_format=SHARE_ONLY) as advance:

            def sweep(index: int, slot: int) -> None:
                self._write_run(blocks[index], requests, slot)
                advance()

            run_tasks(sweep, len(blocks), plan.size.slots)
        file.close()

    def _list_requests(self, requests: Requests) -> Array:
        """Returns the length of each block's run."""
        memory, relation = self.memory, self._relation
        stream = Stream(next(x for x in memory.plan.streams if x.name == "columns"), memory)
        self._bounds.append(requests.counts())
        for extent in self.extents(memory.plan, relation, memory.buffers["offset window"][0], None):
            columns = stream.load(extent, 0)
            relation.check_columns(columns, extent.edges.start)
            requests.add(columns, memory.buffers["seen"][0])
            self._bounds.append(requests.counts())
        offsets = relation.offsets.nbytes * (not relation.offsets.resident)
        memory.report.count(read=offsets, written=self._bounds.size)
        return requests.counts()

    def _write_run(self, block: int, requests: Requests, slot: int) -> None:
        memory, first, done = self.memory, block * self._block_rows, int(self._starts[block])
        last = min(first + self._block_rows, self._relation.num_src)
        fields = {
            name: memory.stores[name].rows(first, last, memory.buffers["rows", name][slot])
            for name in self.names
        }
        memory.report.count(read=sum(x.nbytes for x in fields.values()))
        for wanted in requests.batches(block, memory.buffers["requests"][slot]):
            for name, rows in fields.items():
                buffer, row_bytes = memory.buffers["requested", name][slot], rows[0].nbytes
                for begin, end in spans(len(wanted), len(buffer)):
                    chosen = rows.take(wanted[begin:end], 0, buffer[: end - begin], "clip")
                    self._runs[name].write((done + begin) * row_bytes, chosen)
                memory.report.count(written=len(wanted) * row_bytes)
            done += len(wanted)

    def attach(self, page: Page, number: int, slot: int) -> Page:
        assert page.columns is not None
        memory, bounds, arrays = self.memory, np.empty((2, self._blocks), INT64), {}
        self._bounds.read(number * bounds[0].nbytes, bounds)
        firsts, counts = self._starts + bounds[0], bounds[1] - bounds[0]
        ends, numbers = counts.cumsum(), memory.buffers["numbers"][slot][: len(page.columns)]
        places = ends - counts
        renumber(page.columns, memory.buffers["seen"][slot], self._block_rows, places, numbers)
        if not np.array_equal(places, ends):
            raise ValueError(f"the columns of {self._relation.name} changed during a pass")
        for name, runs in self._runs.items():
            rows = memory.buffers["rows", name][slot][: ends[-1]]
            row_bytes = memory.stores[name].row_bytes
            runs.read_pieces((firsts * row_bytes).tolist(), (counts * row_bytes).tolist(), rows)
            arrays[name] = memory.send(name, slot, rows)
            memory.report.count(read=rows.nbytes)
        memory.report.count(read=bounds.nbytes)
        return with_inputs(replace(page, columns=memory.send("columns", slot, numbers)), arrays)


def _buffered(relation: Relation, memory: PassMemory) -> Relation:
    """A page of wide rows has few edges, which may be a small part of a store's checksum block."""
    arrays: dict[str, Any] = {}
    for name, needed in (("offsets", memory.plan.size.rows), ("columns", memory.plan.size.edges)):
        array, (buffer,) = getattr(relation, name), memory.buffers["buffered", name]
        if array.grain > OpenFile.grain and needed < 8 * len(buffer):
            arrays[name] = memory.stores[name] = Buffered(array, buffer)
    return replace(relation, **arrays)


def _new_file(memory: PassMemory) -> ScratchFile:
    file = memory.work.host.manager.scratch_file("shuffling source rows")
    memory.work.callback(file.close)
    return file


def _block_rows(workload: Workload, size: PageSize) -> int:
    return min(size.edges, workload.tuning.most_block_rows)


def _count_blocks(workload: Workload, size: PageSize) -> int:
    return -(-workload.counts[SRC] // _block_rows(workload, size))


def _list_length(workload: Workload, size: PageSize, buffers: Iterable[BufferSpec]) -> int:
    shapes = {each.name: each.row_shape for each in buffers}
    return min(shapes["lists"][0] // _count_blocks(workload, size), shapes["requests"][0])
