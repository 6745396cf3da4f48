"""Ready-made jobs. Each returns one value a row, and calls `progress` after each pass."""

from tiga.algorithms.components import connected_components
from tiga.algorithms.ranking import pagerank
from tiga.algorithms.traversal import bfs, shortest_paths

__all__ = ["bfs", "connected_components", "pagerank", "shortest_paths"]
