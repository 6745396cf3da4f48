"""Neighbourhoods for `Graph.stencil`."""

from tiga.graphs.stencil import Neighborhood, moore, von_neumann

__all__ = ["Neighborhood", "moore", "von_neumann"]
