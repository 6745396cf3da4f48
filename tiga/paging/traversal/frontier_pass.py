"""A traversal, in time and reads proportional to its frontiers. frontier.c has the rounds."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.kernel import EDGE
from tiga.dtypes import Array
from tiga.kernels.c.sending import Order, Rule, Sender
from tiga.kernels.threads import run_tasks, thread_count
from tiga.paging.topology.relations import Relation
from tiga.paging.traversal.edge_reader import EdgeReader, Edges
from tiga.paging.traversal.out_edges import OutEdges
from tiga.storage import shares
from tiga.storage.budgets import KiB
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import addresses_of
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

NOT_A_NUMBER = "the edge function gave NaN, which is neither better nor worse than a value"

_SOURCE = Path(__file__).with_name("frontier.c")
_NOT_A_NUMBER, _FINISHED, _PAUSED, _LARGE_ROUND = -2, 0, 1, 2
_NEVER = 2**62
_LEAST_WORK = 256 * KiB  # for a sort, and for what reads allocate
_SMALL_ROUND, _SMALL_PAGED_ROUND = 1 << 15, 1 << 12  # edges; for fewer, threads gain nothing
_MOST_COPIES = 4  # of the bitmap that threads write to
_FIRST_REVIEW = 32  # rows
_PATIENCE = 16  # sweeps' worth of work, after which buckets give way to Dijkstra's order
# A pushed edge costs as much as this many pulled ones. A level's pull stops at a row's first
# sender, hence GAP's ratio.
_PUSH_COST, _LEVEL_PUSH_COST = 2, 15
_EDGE_BYTES = 4  # to read as many takes about as long as to pull an edge


class _Search(ctypes.Structure):
    """`Search` in search.h."""

    _fields_ = tuple(
        (name, ctypes.c_int64)
        for name in """nodes edges inputs values sent
        frontier_bits frontier_list frontier_words frontier_count
        waiting_bits waiting_list waiting_words waiting_count copies visited queued tournament
        rounds_left small_round next_review sweep_rows patience
        is_level is_large was_pulled frontier_edges open_edges degree rows_read taken""".split()  # noqa: SIM905
    )


class FrontierPass:
    """Applies `rule` along the edges of a square relation or, if `backwards`, against them.

    `inputs` has a source for each input of the rule's kernel but the sender's value.
    """

    def __init__(
        self,
        relation: Relation,
        rule: Rule,
        inputs: Mapping[Node, RowSource],
        is_symmetric: bool = False,
        backwards: bool = False,
    ) -> None:
        self._rule, self._inputs, self._nodes = rule, inputs, relation.num_dst
        self._edges = Edges(relation, [inputs[x] for x in rule.kernel.inputs if x.attr == EDGE])
        self._is_symmetric, self._backwards = is_symmetric, backwards
        self._copies = min(thread_count(), _MOST_COPIES)

    @property
    def least_bytes(self) -> int:
        """The RAM that `run` needs besides the values: about a byte a node, and the node fields."""
        sent = self._nodes * self._rule.dtype.itemsize * (self._rule.order is Order.ROUNDS)
        sets = (6 + self._copies) * 8 * -(-self._nodes // 64)
        fields = sum(x.nbytes for node, x in self._inputs.items() if node.attr != EDGE)
        return sent + sets + fields + _LEAST_WORK + self._edges.room_to_read()

    def run(
        self,
        values: Array,
        frontier: Array | RowSource,
        rounds: int | None = None,
        progress: Callable[[], object] | None = None,
    ) -> bool:
        """Improve `values` in place, from these rows or this mask. Whether it came to an end."""
        memory, self._sender = current_scope().memory, Sender(self._rule, _SOURCE)
        spare = max(memory.available() - self.least_bytes, 0)
        self._threads = min(thread_count(), 1 + spare // (2 * self._edges.room_to_read() + 1))
        with memory.workspace("a traversal") as work, ExitStack() as self._readers:
            search = self._search = self._prepare(work, values, frontier)
            search.rounds_left = _NEVER if rounds is None else min(rounds, _NEVER)
            self._reverse = OutEdges(self._edges, self._is_symmetric)
            self._open(self._edges if self._backwards else self._reverse.if_worthwhile())
            while status := self._advance():
                if status == _LARGE_ROUND:
                    self._large_round()
                if progress:
                    progress()
        if progress:
            progress()
        return not search.frontier_count

    def _prepare(self, work: Workspace, values: Array, frontier: Array | RowSource) -> _Search:
        nodes, edges, order = self._nodes, self._edges.relation.num_edges, self._rule.order
        search, words = _Search(nodes, edges, open_edges=edges), -(-nodes // 64)
        search.patience = _PATIENCE * (nodes + edges)
        search.waiting_words = search.frontier_words = words
        search.copies = self._copies
        bitmaps = work.array((2 + self._copies, words), np.uint64)
        lists = work.array((4, words), np.int64)
        bitmaps[...], lists[2:] = 0, -1
        search.frontier_bits, search.visited, search.waiting_bits = addresses_of(bitmaps[:3])
        search.waiting_list, search.frontier_list, search.tournament = addresses_of(lists[:3])
        search.queued = search.visited  # no order needs both
        sent = work.array(nodes, values.dtype) if order is Order.ROUNDS else values
        search.values, search.sent = addresses_of([values, sent])
        whole = {x: work.load(source) for x, source in self._inputs.items() if x.attr != EDGE}
        search.inputs = self._sender.bind(whole)
        self._scratch = self._sender.scratch(work, self._threads)
        _set_bits(bitmaps[2].view(np.uint8), frontier, work)
        self._sender.call("start", ctypes.addressof(search))
        return search

    def _open(self, outward: Edges | None) -> None:
        """Share what memory there is between the directions that may be read."""
        self._readers.close()
        is_never_pulled = self._backwards or (outward and self._rule.order is Order.BEST_FIRST)
        inward = None if is_never_pulled else self._edges
        sides = {id(each): each for each in (outward, inward) if each}
        room = shares.TRAVERSED_EDGES(current_scope().memory.available() - _LEAST_WORK)
        readers = {
            key: self._readers.enter_context(EdgeReader(each, self._threads, room // len(sides)))
            for key, each in sides.items()
        }
        self._out, self._in = readers.get(id(outward)), readers.get(id(inward))
        self._credit = outward.relation.columns.nbytes if outward else 0
        self._set_limits()

    def _set_limits(self) -> None:
        search, out = self._search, self._out
        if out is None:
            return
        search.next_review = 2 * search.rows_read + _FIRST_REVIEW if out.may_load else _NEVER
        # A large round goes through the bitmaps, so it should have an edge for each word.
        least = _SMALL_ROUND if out.is_in_memory else _SMALL_PAGED_ROUND
        search.small_round = max(least, search.waiting_words * self._copies)
        search.sweep_rows = _NEVER if out.fits else search.waiting_words

    def _advance(self) -> int:
        cursors = self._out.cursors[0] if self._out else None
        status = self._sender.call(
            "advance", ctypes.addressof(self._search), cursors, self._scratch[0]
        )
        self._check(self._out, status)
        return status

    def _large_round(self) -> None:
        self._search.was_pulled = pulls = self._is_pulling_cheaper()
        reader = self._in if pulls else self._out
        assert reader
        (self._pull if pulls else self._push)(reader)

    def _is_pulling_cheaper(self) -> bool:
        search = self._search
        if not (self._in and self._out):
            return not self._out
        pushing = search.frontier_edges * (_LEVEL_PUSH_COST if search.is_level else _PUSH_COST)
        pulling = search.open_edges + search.nodes
        if pushing > pulling or not (search.was_pulled and self._out.may_load):
            return bool(pushing > pulling)
        # The last levels of a search are scattered, and would read most of the out-edges.
        # Pulls may put that off, until they have cost as much.
        reading = min(search.frontier_count * self._out.edges.relation.columns.grain, self._credit)
        self._credit -= _EDGE_BYTES * pulling
        return bool(pushing + reading // _EDGE_BYTES > pulling)

    def _push(self, reader: EdgeReader) -> None:
        search = self._search
        growth = 1 + search.frontier_count / max(search.rows_read, 1)
        search.rows_read += search.frontier_count
        reader.load_if_worthwhile(growth, search.frontier_edges)
        self._set_limits()
        self._on_all_threads("push", reader)

    def _pull(self, reader: EdgeReader) -> None:
        search = self._search
        reader.load()
        self._set_limits()
        sweeps = (search.open_edges + search.nodes) / (search.edges + search.nodes)
        search.open_edges = 0  # the pull counts them
        self._on_all_threads("pull", reader)
        if self._out:
            return
        self._reverse.count_sweeps(sweeps)
        if self._reverse.is_due():
            self._readers.close()  # a sort needs their memory
            self._open(self._reverse.if_worthwhile())

    def _on_all_threads(self, function: str, reader: EdgeReader) -> None:
        statuses, search = [_PAUSED] * self._threads, ctypes.addressof(self._search)

        def work(task: int, thread: int) -> None:
            while statuses[task] == _PAUSED and min(statuses) >= 0:
                cursors, scratch = reader.cursors[thread], self._scratch[thread]
                statuses[task] = self._sender.call(function, search, cursors, scratch, thread)

        run_tasks(work, self._threads, self._threads, on_error=lambda: statuses.append(-_NEVER))
        self._check(reader, min(statuses))

    def _check(self, reader: EdgeReader | None, status: int) -> None:
        if reader:
            reader.check(status)
        self._sender.raise_faults(self._scratch)
        if status == _NOT_A_NUMBER:
            raise ValueError(NOT_A_NUMBER)


def _set_bits(bitmap: Array, frontier: Array | RowSource, work: Workspace) -> None:
    if not isinstance(frontier, RowSource):
        np.bitwise_or.at(bitmap, frontier >> 3, (1 << (frontier & 7)).astype(np.uint8))
        return
    step = 8 * max(page_bytes(work.manager) // 16, 1)
    with work.manager.reserve(2 * min(step, frontier.size) + frontier.read_scratch, work.what):
        for begin, end in spans(frontier.size, step):
            bitmap[begin // 8 : -(-end // 8)] = np.packbits(
                frontier.rows(begin, end), bitorder="little"
            )
