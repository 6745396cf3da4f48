"""How an algorithm is timed: against a peer, under a small budget, as it grows, and for its RSS.

A module of this package lists its `ALGORITHMS`, and builds its `ROWS` from them.
"""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial

import tiga as tg
from benchmarks.budgets import unchecked
from benchmarks.graphs import Workload
from benchmarks.harness import Row
from benchmarks.rows.analytics import budget

SMALLEST_BUDGET = 2 << 20  # for graphs that `--shrink` has made tiny


@dataclass(frozen=True)
class Algorithm:
    """`call` takes a graph and returns a tensor. Both functions must pickle, so no lambdas."""

    name: str
    call: Callable
    store: Callable = Workload.store  # makes a workload's store, and returns its path

    def contender(self, workload, size=None):
        """The store is opened once, so only the first run builds layouts."""
        graph = tg.load(self.store(workload))
        scope = budget(workload, size) if size else nullcontext()

        def run():
            with scope:
                return self.call(graph).realize()

        return run

    def row(self, peer_name, peer, floor=0.7, goal=1.5, name=None, **options):
        """Against `peer`, the fastest of SciPy, igraph and NetworKit at this work."""
        options = {"floor": floor, "goal": goal, "needs": self.store} | options
        return Row(name or self.name, peer_name, self.contender, peer, **options)

    def quarter_row(self, scale=20, edges=1 << 24):
        """On R-MAT, with a quarter of the bytes of the store's columns and edge fields.

        An edge without a weight has four, so the budget is `edges >> scale` bytes for each node.
        """
        ours, peer = partial(_within_a_quarter, self), self.contender
        options = {"needs": self.store, "kinds": ("rmat",)}
        name = f"{self.name}-quarter"
        return Row(name, "Tiga, no budget", ours, peer, scale, edges, 0.3, 0.8, **options)

    def rss_job(self):
        """For `budgets.JOBS`: 256 MiB of columns, and 32 bytes of the budget for each node."""
        job = partial(_first_run, self)
        job.__name__ = self.name
        return job, 21, 1 << 26, "64MiB", self.store, unchecked


def _within_a_quarter(algorithm, workload):
    store = tg.load(algorithm.store(workload)).store
    nbytes = sum(each.nbytes for each in (store.columns, *store.fields["edge"].values()))
    return algorithm.contender(workload, max(nbytes // 4, SMALLEST_BUDGET))


def _first_run(algorithm, workload, size):
    with budget(workload, size):
        result = algorithm.call(tg.load(algorithm.store(workload)))
        result.save(workload.path("-result.npy"), overwrite=True)


def undirected_store(workload):
    """The workload's edges both ways, in a store that knows it is symmetric."""
    path = workload.path("-undirected.gfg")
    if not path.exists():
        options = {"num_nodes": workload.nodes, "undirected": True, "progress": False}
        tg.import_edges(workload.chunks(), path, memory="1GiB", **options)
    return path
