"""For an algorithm whose C follows the edges from row to row, rather than sweeping them."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import closing

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, bool_
from tiga.graphs.graph import Graph
from tiga.kernels.c.sending import Order, Rule
from tiga.paging.topology.pages import degree_chunks
from tiga.paging.traversal.edge_reader import Edges
from tiga.paging.traversal.frontier_pass import FrontierPass
from tiga.storage.memory.scope import current_scope

_REACHING = Rule(
    Kernel((), edge_outputs=(constant(True, (), bool_.dtype),)), None, True, Order.BREADTH_FIRST
)


def largest_hub(graph: Graph) -> int:
    """The first row with the most in-edges."""
    hub = most = first = 0
    with closing(degree_chunks(graph.relation)) as chunks:
        for degrees in chunks:
            if degrees[row := int(degrees.argmax())] > most:
                hub, most = first + row, degrees[row]
            first += len(degrees)
    return hub


def reach(
    graph: Graph,
    row: int,
    rounds: int,
    progress: Callable[[], object] | None,
    reached: Array,
    backwards: bool = False,
) -> bool:
    """Set the flags of the nodes that `row` has a path to or, if `backwards`, a path from.

    Returns False if that takes more than `rounds`, or more memory than is left.
    """
    is_symmetric = bool(graph.attributes.symmetric)
    search = FrontierPass(graph.relation, _REACHING, {}, is_symmetric, backwards)
    if search.least_bytes > current_scope().memory.available():
        return False
    reached[row] = True
    return search.run(reached, np.array([row]), rounds, progress)


def reader_bytes(graph: Graph) -> int:
    """What a job should set aside for `reader`, to read at full speed."""
    return Edges(graph.relation).room_to_read()
