"""For an algorithm whose C follows the edges from row to row, rather than sweeping them."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array, bool_
from tiga.graphs.graph import Graph
from tiga.kernels.c.sending import Order, Rule
from tiga.paging.topology.pages import degree_chunks
from tiga.paging.traversal.edge_reader import EdgeReader, Edges
from tiga.paging.traversal.frontier_pass import FrontierPass
from tiga.storage import shares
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


def random_access_bytes(graph: Graph) -> int:
    """What a job should set aside for `random_access`, which takes all that is available."""
    return Edges(graph.relation).room_to_read()


@contextmanager
def random_access(graph: Graph) -> Iterator[Callable[..., int]]:
    """Gives `run(function, *arguments)`, which passes the in-edges first, as in edges.h."""
    room = shares.TRAVERSED_EDGES(current_scope().memory.available())
    with EdgeReader(Edges(graph.relation), 1, room) as reader:
        reader.load()

        def run(function: Callable[..., int], *arguments: object) -> int:
            reader.check(status := function(reader.cursors[0], *arguments))
            return status

        yield run
