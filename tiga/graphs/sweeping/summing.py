"""An adjacency from weighted edges that come in any order, with each pair's weights added up."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sweeping.adjacency import Adjacency, AdjacencyBuilder
from tiga.kernels.toolchain import routine
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.degrees import DegreeCounter
from tiga.progress import Advance
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans

_SOURCE = Path(__file__).with_suffix(".c")


class EdgeSum(Sorter):
    """Its `add` takes int64 keys, `row << shift | column`, and float64 weights."""

    def __init__(self, nodes: int, room: int, what: str, expected: int) -> None:
        super().__init__(current_scope().memory, room, [((), np.dtype(np.float64))], what, expected)
        self._nodes, self.shift = nodes, nodes.bit_length()

    def finish(self, buffer: Array, advance: Advance) -> Adjacency:
        """`buffer` is int32. A pair that straddles two of its fillings stays two edges."""
        builder = AdjacencyBuilder(weighted=True)
        degrees = DegreeCounter(self._nodes, builder.add_degrees)
        for chunk in self.sorted():
            for begin, end in spans(len(chunk[0]), len(buffer)):
                rows, weights = (each[begin:end] for each in chunk)
                count = routine(_SOURCE, "merge_pairs")(
                    rows, weights, len(rows), self.shift, buffer
                )
                degrees.add(rows[:count])
                builder.add_edges(buffer[:count], weights[:count])
                advance(len(rows))
        degrees.finish()
        return builder.finish()
