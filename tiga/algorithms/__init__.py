"""Ready-made jobs. Each returns one value a row, and calls `progress` as it advances."""

from tiga.algorithms.cohesion.cores import core_number
from tiga.algorithms.cohesion.triangles import clustering, triangles
from tiga.algorithms.communities.louvain import louvain
from tiga.algorithms.communities.propagation import label_propagation
from tiga.algorithms.components import connected_components
from tiga.algorithms.degrees import degree
from tiga.algorithms.ranking import pagerank
from tiga.algorithms.traversal.bfs import bfs
from tiga.algorithms.traversal.shortest_paths import shortest_paths
from tiga.algorithms.traversal.strong_components import strongly_connected_components

__all__ = [
    "bfs",
    "clustering",
    "connected_components",
    "core_number",
    "degree",
    "label_propagation",
    "louvain",
    "pagerank",
    "shortest_paths",
    "strongly_connected_components",
    "triangles",
]
