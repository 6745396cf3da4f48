"""Source fields whose rows are copied, in one sweep, to where each page will find them.

The sources are divided into blocks as large as a page.

1. Walk the pages, and list for each block the rows that they request of it, page after page.
2. Read each block once, and write the requested rows in that order: the block's run.
3. Each page reads its piece of every run, and its columns are renumbered to match.

The edges stay in their order, and the bytes moved are linear in the size of the graph.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tiga.compiler.kernel import EDGE, PARAM, SRC
from tiga.dtypes import Array
from tiga.kernels.runner import Page, Runner
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import routine
from tiga.paging.passes.buffered import Buffered
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.sources.base import SourceStrategy, with_inputs
from tiga.paging.passes.streams import Stream
from tiga.paging.planning.draft import Draft, NoRoomError, Offer, fewest_pages
from tiga.paging.planning.plan import BufferSpec, PageSize, PassPlan
from tiga.paging.planning.planner import TRANSFER_COST, WRITE_COST
from tiga.paging.planning.workload import Name, Workload
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.progress import SHARE_ONLY, progress_bar
from tiga.storage import shares
from tiga.storage.files.handles import OpenFile
from tiga.storage.memory.scratch import ScratchFile
from tiga.storage.rows import RowSource, spans

_SOURCE = Path(__file__).with_suffix(".c")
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
        sources = workload.operands(SRC)
        step = shares.SHUFFLE_WRITE(room) // (sum(x.row_bytes for x in sources) + INT64.itemsize)
        step = max(min(step, workload.edges), 1)
        for x in sources:
            draft.add(BufferSpec(("rows", x.name), EDGE, x.row_shape, x.dtype, on_host=True))
            draft.add_sent(x.name, EDGE, x.row_shape, x.dtype)
            shape = (step, *x.row_shape)
            draft.add(BufferSpec(("requested", x.name), PARAM, shape, x.dtype, on_host=True))
            draft.reserve((x.name, "scratch"), x.location.read_scratch)
        draft.reserve("NumPy's copy of requests", step * INT64.itemsize)
        draft.add(BufferSpec("numbers", EDGE, (), draft.index_dtype, on_host=True))
        draft.add_sent("columns", EDGE, (), draft.index_dtype)
        shape = (_power_of_two(min(shares.SEEN_SOURCES(room) // 16, 2 * workload.edges)), 2)
        draft.add(BufferSpec("seen", PARAM, shape, INT64, on_host=True))
        for x in map(workload.vector, ("offsets", "columns")):
            shape = (_power_of_two(shares.SPAN_BUFFER(room) // x.row_bytes),)
            draft.add(BufferSpec(("buffered", x.name), PARAM, shape, x.dtype, 0, True, True))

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
        length = max(min(room // most_blocks, workload.edges), _SHORTEST_LIST)
        draft.add(BufferSpec("lists", PARAM, (most_blocks * length,), INT32, 0, True, True))
        draft.add(BufferSpec("list", PARAM, (length,), INT32, on_host=True))
        draft.reserve("counting requests", most_blocks * _BYTES_PER_BLOCK, shared=True)
        if _count_blocks(workload, size := largest()) > most_blocks:
            raise NoRoomError(2 * draft.room.kernel_tier, "the smallest plan for this pass")
        return size

    @classmethod
    def cost(cls, draft: Draft, size: PageSize) -> int:
        """At the most: a page that names a source twice moves it once."""
        workload, sources = draft.workload, draft.workload.operands(SRC)
        pieces = fewest_pages(workload, size.rows, size.edges) * _count_blocks(workload, size)
        transfers = len(sources) * min(int(pieces), workload.edges) * TRANSFER_COST
        moved = sum(x.nbytes for x in sources) + (WRITE_COST + 1) * cls.scratch(draft, size)
        return moved + transfers + workload.edges * _WALK_COST

    @classmethod
    def scratch(cls, draft: Draft, size: PageSize) -> int:
        workload = draft.workload
        per_edge = sum(x.row_bytes for x in workload.operands(SRC)) + 2 * INT32.itemsize
        # Two pages in a row fill one, unless a split row ends between them.
        pages = 4 * int(fewest_pages(workload, size.rows, size.edges) + 1)
        per_block = pages * INT64.itemsize + _list_length(draft.buffers) * INT32.itemsize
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
            _renumber(columns, seen, block_rows, counts, np.empty_like(columns))
            pages += 1
        row_bytes, length = sum(x.row_bytes for x in sources.values()), _list_length(plan.buffers)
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
        requests = _Requests(memory, self._blocks, self._block_rows)
        lengths = self._list_requests(requests)
        self._starts = lengths.cumsum() - lengths  # of each block's run, among the rows of a file
        self._runs = {name: _new_file(memory) for name in self.names}
        blocks = np.flatnonzero(lengths).tolist()
        with progress_bar("shuffling sources", total=len(blocks), bar_format=SHARE_ONLY) as advance:

            def sweep(index: int, slot: int) -> None:
                self._write_run(blocks[index], requests, slot)
                advance()

            run_tasks(sweep, len(blocks), plan.size.slots)
        requests.file.close()

    def _list_requests(self, requests: _Requests) -> Array:
        """Returns how many each block has."""
        memory, relation = self.memory, self._relation
        stream = Stream(next(x for x in memory.plan.streams if x.name == "columns"), memory)
        self._bounds.append(requests.counts())
        for extent in self.extents(memory.plan, relation, memory.buffers["offset window"][0], None):
            columns = stream.load(extent, 0)
            relation.check_columns(columns, extent.edges.start)
            requests.add(columns)
            self._bounds.append(requests.counts())
        offsets = relation.offsets.nbytes * (not relation.offsets.resident)
        memory.report.count(read=offsets, written=self._bounds.size)
        return requests.counts()

    def _write_run(self, block: int, requests: _Requests, slot: int) -> None:
        memory, first, done = self.memory, block * self._block_rows, int(self._starts[block])
        last = min(first + self._block_rows, self._relation.num_src)
        fields = {
            name: memory.stores[name].rows(first, last, memory.buffers["rows", name][slot])
            for name in self.names
        }
        memory.report.count(read=sum(x.nbytes for x in fields.values()))
        for wanted in requests.of(block, slot):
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
        _renumber(page.columns, memory.buffers["seen"][slot], self._block_rows, places, numbers)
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


class _Requests:
    """The rows that pages want of each block, as a chain of lists whose last is in memory.

    A full list goes to the file, and ends with the place that is set aside there for the next one.
    """

    def __init__(self, memory: PassMemory, blocks: int, block_rows: int) -> None:
        self._memory, self._block_rows, self.file = memory, block_rows, _new_file(memory)
        self._capacity = _list_length(memory.plan.buffers) - 1
        self._lists = memory.buffers["lists"][0].reshape(-1, self._capacity + 1)[:blocks]
        self._lists[:, -1], self._free = np.arange(blocks), blocks
        self._lengths, self._full = np.zeros(blocks, INT64), np.zeros(blocks, INT64)

    def counts(self) -> Array:
        return self._full * self._capacity + self._lengths

    def add(self, columns: Array) -> None:
        """Those of one page."""
        request, seen, edge = routine(_SOURCE, "request"), self._memory.buffers["seen"][0], 0
        seen[...] = -1
        tables = seen, _bits(seen), self._block_rows, self._lists, self._capacity, self._lengths
        while edge < len(columns):
            edge = request(columns, columns.dtype == INT64, edge, len(columns), *tables)
            if self._lengths[block := columns.item(edge - 1) // self._block_rows] == self._capacity:
                self._put_away(block)

    def of(self, block: int, slot: int) -> Iterator[Array]:
        """Its lists in order, each valid until the next."""
        buffer, place = self._memory.buffers["list"][slot], block
        for _ in range(self._full[block]):
            self.file.read(place * buffer.nbytes, buffer)
            self._memory.report.count(read=buffer.nbytes)
            place = buffer.item(-1)
            yield buffer[:-1]
        yield self._lists[block, : self._lengths[block]]

    def _put_away(self, block: int) -> None:
        full = self._lists[block]
        place, full[-1] = full.item(-1), self._free
        self.file.write(place * full.nbytes, full)
        self._memory.report.count(written=full.nbytes)
        self._free, self._lengths[block] = self._free + 1, 0
        self._full[block] += 1


def _renumber(columns: Array, seen: Array, block_rows: int, places: Array, numbers: Array) -> None:
    seen[...] = -1
    tables = seen, _bits(seen), block_rows, places, numbers
    routine(_SOURCE, "renumber")(columns, columns.dtype == INT64, len(columns), *tables)


def _buffered(relation: Relation, memory: PassMemory) -> Relation:
    """A page of wide rows has few edges, which may be a small part of a store's checksum block."""
    arrays: dict[str, Any] = {}
    for name, needed in (("offsets", memory.plan.size.rows), ("columns", memory.plan.size.edges)):
        array, (buffer,) = getattr(relation, name), memory.buffers["buffered", name]
        if array.grain > OpenFile.grain and needed < 8 * len(buffer):
            arrays[name] = memory.stores[name] = Buffered(array, buffer)
    return replace(relation, **arrays)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def _bits(seen: Array) -> int:
    return len(seen).bit_length() - 1


def _new_file(memory: PassMemory) -> ScratchFile:
    file = memory.work.host.manager.scratch_file("shuffling source rows")
    memory.work.callback(file.close)
    return file


def _block_rows(workload: Workload, size: PageSize) -> int:
    return min(size.edges, workload.tuning.most_block_rows)


def _count_blocks(workload: Workload, size: PageSize) -> int:
    return -(-workload.counts[SRC] // _block_rows(workload, size))


def _list_length(buffers: Iterable[BufferSpec]) -> int:
    return next(each.row_shape[0] for each in buffers if each.name == "list")
