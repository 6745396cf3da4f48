"""What an algorithm's C routine stands on: arrays for the nodes, and sweeps over the edges."""

from tiga.graphs.sweeping.adjacency import Adjacency, AdjacencyBuilder, in_edges, out_edges
from tiga.graphs.sweeping.job import NodeJob
from tiga.graphs.sweeping.page import Page
from tiga.graphs.sweeping.ranked import Ranked, by_degree
from tiga.graphs.sweeping.simple import simple_undirected
from tiga.graphs.sweeping.summing import EdgeSum
from tiga.graphs.sweeping.sweep import Sweep

__all__ = [
    "Adjacency",
    "AdjacencyBuilder",
    "EdgeSum",
    "NodeJob",
    "Page",
    "Ranked",
    "Sweep",
    "by_degree",
    "in_edges",
    "out_edges",
    "simple_undirected",
]
