"""Ready-made jobs. Each returns one value a row, and calls `progress` as it advances."""

from tiga.algorithms.cohesion.triangles import clustering, triangles
from tiga.algorithms.components import connected_components
from tiga.algorithms.ranking import pagerank
from tiga.algorithms.traversal import bfs, shortest_paths

__all__ = ["bfs", "clustering", "connected_components", "pagerank", "shortest_paths", "triangles"]
