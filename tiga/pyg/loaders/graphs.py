"""The graph of a `Data` or `HeteroData`, as a loader's options say that it is sampled."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler.base import NumNeighbors, SubgraphType

from tiga.dtypes import CPU
from tiga.graphs.sampling.neighborhoods import EdgeType, TypedGraph
from tiga.graphs.sampling.sampler import Sampler, checked_fanout
from tiga.graphs.sampling.timelines import Timeline
from tiga.graphs.sampling.weights import WeightTree
from tiga.paging.routines.gathering import reordered
from tiga.paging.topology.relations import Checked, Relation
from tiga.pyg import expressions
from tiga.pyg.conversion import handle_of
from tiga.pyg.edges import Edges, stored
from tiga.pyg.loaders.fields import source_of
from tiga.pyg.tensors import EdgeHandle
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource


def ends_of(edge_type: Any) -> tuple[Hashable, Hashable]:
    """The types of its sources and targets. A `Data` has one type of each kind, which is None."""
    return (None, None) if edge_type is None else (edge_type[0], edge_type[-1])


def store_of(data: Any, kind: Hashable) -> Any:
    return data._store if kind is None else data[kind]


@dataclass(eq=False)
class LoaderGraph:
    """What takes a pass over the edges is prepared on first use, under the budget of that time."""

    data: Any
    num_neighbors: Any
    replace: bool
    subgraph_type: SubgraphType
    disjoint: bool
    temporal_strategy: str
    time_attr: str | None
    weight_attr: str | None

    def __post_init__(self) -> None:
        data = self.data
        if not isinstance(data, Data | HeteroData):
            raise TypeError(
                f"data must be a Data or a HeteroData, not {type(data).__name__}; tiga.pyg.load "
                "gives one of a store, and takes the place of a FeatureStore and a GraphStore"
            )
        self.disjoint = self.disjoint or self.time_attr is not None
        self._check_options()
        self.edges = {store._key: _edges_of(store) for store in data.edge_stores}
        self.sizes = {store._key: store.num_nodes or 0 for store in data.node_stores}
        self.relations = {name: self._relation(name) for name in self.edges}
        self.fanouts = self._fanouts()
        self._weights = self._named("weight_attr", data.edge_stores, "is_edge_attr")
        self._edge_times = self._named("time_attr", data.edge_stores, "is_edge_attr")
        self._node_times = self._named("time_attr", data.node_stores, "is_node_attr")
        self._check_attributes()

    def _check_options(self) -> None:
        if self.temporal_strategy not in ("uniform", "last"):
            raise ValueError(
                f"temporal_strategy is 'uniform' or 'last', not {self.temporal_strategy!r}"
            )
        if self.time_attr is not None and self.weight_attr is not None:
            raise ValueError("time_attr and weight_attr cannot be used together")
        if self.subgraph_type is SubgraphType.induced and self.disjoint:
            raise ValueError("subgraph_type='induced' cannot be used with disjoint or time_attr")
        if self.subgraph_type is SubgraphType.bidirectional and isinstance(self.data, HeteroData):
            raise ValueError("subgraph_type='bidirectional' needs a Data, not a HeteroData")

    def _relation(self, name: Hashable) -> Relation:
        if missing := [kind for kind in ends_of(name) if kind not in self.sizes]:
            raise ValueError(f"data has edges {name} but no nodes {missing[0]!r}; set num_nodes")
        source, target = (self.sizes[kind] for kind in ends_of(name))
        return self.edges[name].graph(source, target, CPU).relation

    def _fanouts(self) -> dict[Hashable, list[int]]:
        given, is_plain = self.num_neighbors, isinstance(self.data, Data)
        if hasattr(given, "tolist"):
            given = given.tolist()
        if not isinstance(given, NumNeighbors):
            given = NumNeighbors(given)
        if not isinstance(given.values, list | tuple if is_plain else list | tuple | dict):
            raise TypeError(
                f"num_neighbors is a list with a fanout for each hop, not {given.values}"
            )
        lists = {None: given.values} if is_plain else given._get_values(list(self.edges))
        return {
            name: [checked_fanout(each, "each of num_neighbors") for each in lists[name]]
            for name in self.edges
        }

    def _named(self, option: str, stores: Any, belongs: str) -> dict[Hashable, Any]:
        """By type, the attribute that an option names."""
        name = getattr(self, option)
        return {x._key: x[name] for x in stores if name in x and getattr(x, belongs)(name)}

    def _check_attributes(self) -> None:
        if self.weight_attr is not None and not self._weights:
            raise ValueError(f"weight_attr is {self.weight_attr!r}, which is no edge attribute")
        if self.time_attr is not None and bool(self._edge_times) == bool(self._node_times):
            raise ValueError(
                f"time_attr is {self.time_attr!r}, which must be an attribute of nodes or of edges"
            )

    @cached_property
    def node_times(self) -> dict[Hashable, RowSource]:
        sources = {kind: source_of(x, "time_attr") for kind, x in self._node_times.items()}
        return {kind: checked_times(each, "time_attr") for kind, each in sources.items()}

    @cached_property
    def orders(self) -> dict[Hashable, RowSource]:
        """Where the caller has each edge, for the types whose edges were sorted."""
        return {name: stored(x.order) for name, x in self.edges.items() if x.order is not None}

    @cached_property
    def typed(self) -> TypedGraph:
        edge_types = {
            name: EdgeType(*ends_of(name), self._sampler(name), self.fanouts[name])
            for name in self.edges
        }
        is_induced = self.subgraph_type is SubgraphType.induced
        return TypedGraph(self.sizes, edge_types, self.disjoint, is_induced)

    def _sampler(self, name: Hashable) -> Sampler:
        relation, weights, timeline = self.relations[name], None, None
        with current_scope().memory.workspace("preparing to sample") as work:
            if name in self._weights:
                what = f"weight_attr {self.weight_attr!r}"
                weights = WeightTree(self._by_position(name, self._weights[name], work), what)
            if name in self._edge_times:
                times = self._by_position(name, self._edge_times[name], work)
                timeline = Timeline(relation, checked_times(times, "time_attr"))
            elif (of_sources := self.node_times.get(ends_of(name)[0])) and relation.num_edges:
                columns = Checked(relation, "columns", relation.columns.dtype)
                timeline = Timeline(relation, reordered(of_sources, columns, work))
        return Sampler(relation, self.replace, weights, timeline, self.temporal_strategy == "last")

    def _by_position(self, name: Hashable, value: Any, work: Workspace) -> RowSource:
        """An edge attribute in the graph's own order."""
        if (rows := expressions.sorted_rows(self.edges[name], value)) is not None:
            return stored(rows)
        source = source_of(value, "an edge attribute")
        return reordered(source, self.orders[name], work) if name in self.orders else source


def _edges_of(store: Any) -> Edges:
    if "edge_index" not in store:
        other = next((f", in place of {x}" for x in ("adj_t", "adj") if x in store), "")
        raise ValueError(f"a loader needs data with an edge_index{other}")
    edges = handle_of(store.edge_index).edges
    sources, targets = edges.relation.num_src, edges.relation.num_dst
    is_stored = isinstance(store.edge_index, EdgeHandle)
    if is_stored and sources != targets and store._key is None and "num_nodes" not in store:
        raise ValueError(
            f"the graph has {sources} sources and {targets} targets, but a Data has one set of "
            "nodes; put its edge_index and its fields in a HeteroData"
        )
    return edges


def checked_times(times: RowSource, name: str) -> RowSource:
    if times.dtype.kind not in "iu" or len(times.shape) != 1:
        raise TypeError(
            f"{name} must be integers with one axis, not {times.dtype} of shape {times.shape}"
        )
    return times
