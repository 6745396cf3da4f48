"""The calls that mean more than a function of one edge. Importing this registers them."""

from tiga.pyg.rules import edge_index, factories, indexing

__all__ = ["edge_index", "factories", "indexing"]
