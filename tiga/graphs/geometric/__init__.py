"""Radius and kNN graphs: edges that follow from positions, and are found again when those move."""

from tiga.graphs.geometric.nearest import NearestGraph
from tiga.graphs.geometric.radius import RadiusGraph
from tiga.graphs.geometric.rules import Rule

__all__ = ["NearestGraph", "RadiusGraph", "Rule"]
