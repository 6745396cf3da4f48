"""The memory of an algorithm that keeps some bytes for each node in RAM, and pages the edges."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, closing
from typing import Any, Self, TypeVar

import numpy as np
from numpy.typing import DTypeLike

from tiga.dtypes import Array, Shape
from tiga.graphs.graph import Graph
from tiga.graphs.sweeping.adjacency import Adjacency
from tiga.graphs.sweeping.nodes import node_count, owned_range
from tiga.graphs.sweeping.sweep import Sweep
from tiga.kernels.threads import thread_count
from tiga.paging.sorting.external import Sorter
from tiga.paging.sorting.radix import Column
from tiga.paging.topology.pages import degree_chunks
from tiga.paging.traversal.edge_reader import EdgeReader, Edges
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED, KiB, MiB, format_bytes
from tiga.storage.files.checksums import READ_SCRATCH
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, InMemory, RowSource, Window, spans
from tiga.storage.strided import page_bytes
from tiga.tensors.creation import from_source
from tiga.tensors.tensor import Tensor

T = TypeVar("T")

MOST_NODES = 2**31 - 1  # so that a row, and a count of rows, is an int32
_LEAST_WORK = 24 * KiB  # for pages and sorts, besides a byte a node and what reads allocate
_SORT_READS = 7  # sorts take their shares first, and what they leave must hold two reads
_CHUNK_BYTES = 40  # for each element


class NodeJob:
    """A `with` block in which `algorithm` may have `node_bytes` for each node of `graph`.

    It may also have `other_bytes`, and `thread_bytes` for each of its `threads`. Entering raises
    a MemoryError that names the budget to give, if they and the least pages do not fit. The bytes
    are taken only by `array`, so a layout that is built before that has the whole budget.
    A job that `is_step` of another relies on that one's check.
    """

    def __init__(
        self,
        graph: Graph,
        algorithm: str,
        node_bytes: int = 0,
        thread_bytes: int = 0,
        other_bytes: int = 0,
        weighted: bool = False,
        is_step: bool = False,
    ) -> None:
        self.nodes = node_count(graph, algorithm)
        if self.nodes > MOST_NODES:
            raise ValueError(
                f"{algorithm} takes at most {MOST_NODES} nodes, but the graph has {self.nodes}"
            )
        self._graph, self._algorithm, self._thread_bytes = graph, algorithm, thread_bytes
        self._promised = self.nodes * node_bytes + thread_bytes + other_bytes
        self._is_step = is_step
        self._weight_reads = READ_SCRATCH * weighted  # they may be in a file, whatever the graph
        self._blocks: dict[int, Block] = {}  # by the id of their arrays
        self._stack = ExitStack()

    def __enter__(self) -> Self:
        scope, relation = current_scope(), self._graph.relation
        if relation.num_src != relation.num_dst:
            raise ValueError(f"{self._algorithm} takes the placed graph, not one rank's part")
        self._memory = scope.memory
        reads = max(
            relation.offsets.read_scratch, relation.columns.read_scratch, self._weight_reads
        )
        needed = _LEAST_WORK + max(self._promised + self.nodes + 2 * reads, _SORT_READS * reads)
        with ExitStack() as stack:
            stack.enter_context(Job(scope, needed + relation.columns.nbytes, self._algorithm))
            if (spare := self._memory.available() - needed) < 0 and not self._is_step:
                raise self._shortage(needed)
            affordable = shares.THREAD_STATES(max(spare, 0)) // max(self._thread_bytes, 1)
            self.threads = min(thread_count(), 1 + affordable)
            self._promised += (self.threads - 1) * self._thread_bytes
            self._stack = stack.pop_all()
        return self

    def __exit__(self, *exception: object) -> None:
        try:
            self._stack.close()  # sweeps first, whose readers may be running
        finally:
            while self._blocks:
                self._blocks.popitem()[1].__exit__()

    @property
    def spare(self) -> int:
        """What the budget has beyond the arrays that are still to come."""
        return self._memory.available() - max(self._promised, 0)

    def array(self, dtype: DTypeLike, shape: int | Shape | None = None) -> Array:
        """An uninitialised array, by default with an element for each node."""
        shape = self.nodes if shape is None else shape
        block = Block.create(
            self._memory,
            shape if isinstance(shape, tuple) else (shape,),
            np.dtype(dtype),
            room=UNLIMITED,
        )
        array: Array = block.__enter__()
        self._blocks[id(array)] = block
        self._promised -= block.nbytes
        return array

    def zeros(self, dtype: DTypeLike, shape: int | Shape | None = None) -> Array:
        array = self.array(dtype, shape)
        array[...] = 0
        return array

    def degrees(self, edges: Adjacency) -> Array:
        """The length of each row, as int32, for rows without duplicates."""
        degrees = self.array(np.int32)
        append = Appender(InMemory(degrees))
        with closing(degree_chunks(edges.relation)) as chunks:
            for chunk in chunks:
                append(chunk)
        return degrees

    def free(self, *arrays: Array) -> None:
        """Give arrays back before the job ends. The caller must drop them too."""
        for array in arrays:
            self._release(array)

    def tensor(self, array: Array) -> Tensor:
        """One of the job's arrays as a tensor, without a copy. It is no longer the job's."""
        return from_source(self._release(array))

    def result(self, array: Array, order: RowSource | None = None) -> Tensor:
        """The same for the graph: on its device and, if it is placed, with the owned rows.

        With `order` it is a copy, of `array[order]`.
        """
        graph = self._graph
        block = self._release(array) if order is None else self._reordered(array, order)
        if not graph.is_distributed:
            return from_source(block, device=graph.device)
        owned = owned_range(graph)
        return from_source(Window(block, (len(owned),), owned.start), device=graph.device)

    def sweep(self, *sides: Adjacency, room: int | None = None, **options: Any) -> Sweep:
        """A `Sweep` in `room` bytes: by default all that is spare."""
        room = self.spare if room is None else room
        return self.enter_context(Sweep(sides, self.threads, room, **options))

    def reader(self, edges: Adjacency, threads: int) -> EdgeReader:
        """For a routine that visits rows in any order. It takes all that the arrays have left."""
        room = shares.TRAVERSED_EDGES(self._memory.available())
        reader = self.enter_context(EdgeReader(Edges(edges.relation), threads, room))
        reader.load()
        return reader

    def sorter(
        self,
        columns: Sequence[Column] = (),
        expected: int | None = None,
        share: shares.Share = shares.SORT,
    ) -> Sorter:
        """An external sort, in a share of what is spare."""
        sorter = Sorter(self._memory, share(self.spare), columns, self._algorithm, expected)
        return self.enter_context(sorter)

    def enter_context(self, context: AbstractContextManager[T]) -> T:
        """It is left when the job ends."""
        return self._stack.enter_context(context)

    def chunks(self, source: RowSource) -> Iterator[tuple[slice, Array]]:
        """A vector in pieces, each with its place. A few temporaries of that size are reserved."""
        step = max(page_bytes(self._memory) // _CHUNK_BYTES, 1)
        with self._memory.reserve(step * _CHUNK_BYTES, self._algorithm):
            for begin, end in spans(source.size, step):
                yield slice(begin, end), source.rows(begin, end)

    def _reordered(self, array: Array, order: RowSource) -> Block:
        block = Block.create(self._memory, array.shape, array.dtype)
        for place, rows in self.chunks(order):
            block.write(place.start, array.take(rows))
        self._release(array)
        return block

    def _release(self, array: Array) -> Block:
        block = self._blocks.pop(id(array))
        self._promised += block.nbytes
        block.__exit__()
        return block

    def _shortage(self, needed: int) -> MemoryError:
        limit = self._memory.ram.limit or 0
        in_use = limit - self._memory.available()
        unit, name = (MiB, "MiB") if needed + in_use > MiB else (KiB, "KiB")
        used = f", of which {format_bytes(in_use)} is in use" if in_use else ""
        return MemoryError(
            f"{self._algorithm} needs {format_bytes(needed)} of RAM for {self.nodes} nodes, but "
            f"the budget is {format_bytes(limit)}{used}. "
            f"Give a budget of at least {-(-(needed + in_use) // unit)}{name}"
        )
