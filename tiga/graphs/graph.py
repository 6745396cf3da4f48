"""`Graph`: an immutable relation from sources to destinations, in memory, on disk or implicit."""

from __future__ import annotations

import copy
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tiga.borrowed import uninterrupted
from tiga.compiler.ops.lookups import BoundsError
from tiga.dtypes import CPU, Array, Device, DType, as_dtype, category, int64
from tiga.graphs import arguments, explicit, statistics, stores
from tiga.graphs.attributes import Attributes, check_role
from tiga.graphs.explicit import Recipe
from tiga.graphs.matrices import to_scipy
from tiga.graphs.reshaping import edges, subgraphs
from tiga.graphs.reshaping.fields import with_fields
from tiga.graphs.reshaping.streams import Contents
from tiga.graphs.sampling.neighbors import sample_neighbors
from tiga.graphs.stencil import Neighborhood, von_neumann
from tiga.paging.routines.forest import spanning_forest
from tiga.paging.topology import relations
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import Relation
from tiga.paging.topology.tile_cache import expect_passes
from tiga.storage.device.accelerator import usable_device
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import Store
from tiga.storage.memory.scope import current_scope, offload_threshold
from tiga.storage.rows import RowSource
from tiga.storage.settings import positive_integer
from tiga.tensors.creation import DeviceLike, check_device, from_source
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor

if TYPE_CHECKING:
    from tiga.distributed import ByDestination, DeviceMesh, GraphPlacement
    from tiga.graphs.geometric import Rule

ROLES = ("src", "dst", "edge")
"""Those of a message-passing call."""


@dataclass(frozen=True)
class GraphSchema:
    """A graph's counts and kind: where it came from, whether it changes, how its edges are held."""

    num_src: int
    num_dst: int
    origin: str = "explicit"
    lifecycle: str = "static"
    realization: str = "materialized_csr"
    index_dtype: DType = int64
    sorted_by_dst: bool = True


class Graph:
    """Which sources each destination receives from. Get one from a constructor or `tg.load`."""

    device: Device = CPU
    placement: GraphPlacement | None = None
    is_distributed = False
    provided_edge_fields: tuple[str, ...] = ()
    _arrays: arguments.CsrArrays | None = None

    def __init__(
        self,
        schema: GraphSchema,
        relation: Relation,
        store: Store | None = None,
        device: Device = CPU,
    ) -> None:
        self.schema, self._relation, self.store, self.device = schema, relation, store, device
        self.from_torch = False  # it was built from Torch tensors, so it hands out Torch tensors
        self.attributes = Attributes.of(store) if store else Attributes()

    @property
    def relation(self) -> Relation:
        """The edges, as the executor pages them. Other edges are another `Relation`."""
        if self._arrays:
            self._relation = self._arrays.followed(self._relation)
        return self._relation

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | ({"_relation": self.relation, "_arrays": None} if self._arrays else {})

    @property
    def num_src(self) -> int:
        return self.schema.num_src

    @property
    def num_dst(self) -> int:
        return self.schema.num_dst

    @property
    def num_edges(self) -> int | None:
        """None for a radius or kNN graph whose neighbours have not been searched yet."""
        return self._relation.num_edges

    # Constructors.

    @classmethod
    @uninterrupted
    def from_csr(
        cls,
        row_ptr: Any,
        col_idx: Any,
        *,
        num_src: int | None = None,
        sorted_by_dst: bool = True,
        validate: str = "basic",
    ) -> Graph:
        """Destination `i` receives from `col_idx[row_ptr[i]:row_ptr[i + 1]]`. Nothing is copied.

        `validate="full"` checks every entry now; otherwise each is checked when it is used.
        """
        if validate not in ("basic", "full"):
            raise ValueError(f"validate is 'basic' or 'full', not {validate!r}")
        arrays = arguments.CsrArrays(row_ptr, col_idx)
        offsets, columns = arrays.offsets, arrays.columns
        device = arguments.common_device(row_ptr=row_ptr, col_idx=col_idx)
        if offsets.dtype.itemsize < columns.dtype.itemsize:
            raise TypeError(
                f"row_ptr is {offsets.dtype} but col_idx is {columns.dtype}; give both one dtype"
            )
        if not offsets.size:
            raise ValueError(
                "row_ptr needs one entry more than there are destinations, but is empty"
            )
        if num_src is None:
            num_src = (
                max(explicit.extremes(columns)[1] + 1, 0) if columns.size else offsets.size - 1
            )
        relation = Relation(arguments.count(num_src, "num_src"), offsets, columns)
        for row in (0, relation.num_dst):
            relation.check_offsets(offsets.rows(row, row + 1), row)
        if validate == "full":
            for _ in edge_chunks(relation):
                pass
        recipe = explicit.copy_of(relation)
        if device is CPU and _exceeds_threshold(offsets.nbytes + columns.nbytes):
            graph = _stored(stores.offloaded(recipe, sorted_by_dst=bool(sorted_by_dst)), device)
            graph.attributes = Attributes()
        else:
            schema = _schema(relation, sorted_by_dst=bool(sorted_by_dst))
            graph = Graph(schema, relation, device=device)
            graph._arrays = arrays
        graph.from_torch = is_torch(col_idx)
        return graph

    @classmethod
    @uninterrupted
    def from_coo(
        cls, src: Any, dst: Any, *, num_src: int | None = None, num_dst: int | None = None
    ) -> Graph:
        """An edge from `src[e]` to `dst[e]`, sorted stably by destination; see `edge_order`."""
        sources, destinations = arguments.index(src, "src"), arguments.index(dst, "dst")
        if sources.dtype != destinations.dtype:
            raise TypeError(
                f"src is {sources.dtype} but dst is {destinations.dtype}; give both one dtype"
            )
        if sources.size != destinations.size:
            raise ValueError(f"src has {sources.size} entries but dst has {destinations.size}")
        counts = (
            arguments.node_count(sources, num_src, "src"),
            arguments.node_count(destinations, num_dst, "dst"),
        )
        recipe = explicit.from_coordinates(sources, destinations, *counts)
        return _built(recipe, arguments.common_device(src=src, dst=dst), is_torch(src))

    @classmethod
    def regular(cls, num_nodes: int, degree: int, *, device: DeviceLike = "cpu") -> Graph:
        """Destination `i` receives from `(i * degree + k) % num_nodes` for each `k < degree`."""
        place = check_device(device)
        counts = arguments.count(num_nodes, "num_nodes"), arguments.count(degree, "degree")
        return _built(explicit.regular(*counts), place)

    @classmethod
    def stencil(
        cls,
        dims: Sequence[int],
        offsets: Sequence[Sequence[int]] | Neighborhood | None = None,
        *,
        periodic: bool = False,
        device: DeviceLike = "cpu",
    ) -> Graph:
        """Each point of a row-major grid receives from itself plus each offset, if that exists."""
        place = check_device(device)
        lengths = [positive_integer(length, "each of dims") for length in dims]
        steps = arguments.stencil_offsets(
            von_neumann() if offsets is None else offsets, len(lengths)
        )
        return _built(explicit.stencil(lengths, steps, bool(periodic)), place)

    @classmethod
    def cu_seqlens(cls, cu_seqlens: Any, *, causal: bool = True) -> Graph:
        """Packed sequences: a position receives from all of its own, or from it up to itself."""
        source = arguments.index(cu_seqlens, "cu_seqlens")
        bounds = source.whole().astype(np.int64)
        if not len(bounds) or bounds[0] != 0 or (np.diff(bounds) < 0).any():
            raise ValueError("cu_seqlens must start at 0 and never decrease")
        recipe = explicit.sequences(bounds, bool(causal), source.dtype)
        return _built(recipe, arguments.common_device(cu_seqlens=cu_seqlens), is_torch(cu_seqlens))

    @classmethod
    def cat(cls, graphs: Sequence[Graph]) -> Graph:
        """The graphs side by side, with no edge between them."""
        if not isinstance(graphs, list | tuple) or not all(isinstance(g, Graph) for g in graphs):
            raise TypeError("cat takes a list or tuple of graphs")
        if not graphs:
            raise ValueError("cat needs at least one graph")
        if len(devices := {str(graph.device) for graph in graphs}) > 1:
            raise ValueError(f"cat needs graphs on one device, not {' and '.join(sorted(devices))}")
        dtype = np.result_type(*(graph.schema.index_dtype.dtype for graph in graphs))
        recipe = explicit.joined([graph.relation for graph in graphs], dtype)
        joint = _built(recipe, graphs[0].device, any(graph.from_torch for graph in graphs))
        orders = [(graph.attributes.edge_order, graph.relation.num_edges) for graph in graphs]
        joint.attributes = Attributes(edge_order=explicit.joined_order(orders))
        return joint

    @classmethod
    def dense(
        cls,
        num_src: int,
        num_dst: int | None = None,
        *,
        device: DeviceLike = None,
        index_dtype: DType = int64,
    ) -> Graph:
        """Every source to every destination. The pairs are never stored."""
        place = check_device(device)
        counts = (
            arguments.count(num_src, "num_src"),
            arguments.count(num_src if num_dst is None else num_dst, "num_dst"),
        )
        relation = relations.dense(*counts, arguments.index_dtype(index_dtype, max(counts)))
        schema = _schema(relation, origin="cartesian", realization="implicit_dense")
        return Graph(schema, relation, device=place)

    @classmethod
    def triangular(
        cls, num_entities: int, *, device: DeviceLike = None, index_dtype: DType = int64
    ) -> Graph:
        """Destination `i` receives from sources 0 to `i`. The pairs are never stored."""
        place = check_device(device)
        size = arguments.count(num_entities, "num_entities")
        relation = relations.triangular(size, arguments.index_dtype(index_dtype, size))
        schema = _schema(relation, origin="lower_triangular", realization="implicit_dense")
        return Graph(schema, relation, device=place)

    @classmethod
    def radius(
        cls,
        positions: Any,
        cutoff: float,
        *,
        exclude_self: bool | None = True,
        fields: Mapping[str, Any] | None = None,
        metric: Rule | None = None,
        select: Rule | None = None,
        periodic: Any = None,
    ) -> Graph:
        """Each point receives from the points at most `cutoff` away.

        `periodic` has the lengths of a box, or a lattice with one vector a row; each image within
        the cutoff is then an edge. `metric` replaces the distance and `select` removes pairs; both
        are functions of `(src, dst, edge)`.
        """
        from tiga.graphs.geometric import RadiusGraph

        return RadiusGraph(
            positions, cutoff, exclude_self is not False, fields or {}, metric, select, periodic
        )

    @classmethod
    def knn(
        cls, positions: Any, k: int, *, candidates: Any = None, exclude_self: bool | None = None
    ) -> Graph:
        """Each point receives from its `k` nearest `candidates`, by default the other points."""
        from tiga.graphs.geometric import NearestGraph

        return NearestGraph(positions, k, candidates, exclude_self)

    @classmethod
    def open(cls, path: StrPath, *, device: DeviceLike = "cpu") -> Graph:
        """A `.gfg` store. Only its manifest is read until a pass asks for pages."""
        place = check_device(device)
        return _stored(Store(path), place)

    def to(self, device: str | Device) -> Graph:
        """The same edges for fields on `device`. They are copied there as passes need them."""
        place = usable_device(device)
        if place == self.device:
            return self
        if self.schema.lifecycle != "static":
            raise ValueError("a radius or kNN graph is where its positions are; move those")
        moved = copy.copy(self)
        moved.device, moved._arrays = place, self._arrays
        return moved

    def transpose(self) -> Graph:
        """The graph with each edge reversed. Its ids and stored fields go along."""
        mirror = self.relation.mirror() if self.relation.mirror else None
        if mirror and mirror.order:
            graph, order = self._derived(mirror), mirror.order
        else:
            recipe = explicit.transpose_of(self.relation)
            if self.store:
                graph = _stored(stores.in_scratch(recipe), self.device)
            else:
                graph = _built(recipe, self.device)
            if self.schema.origin == "derived":
                graph.schema = replace(graph.schema, origin="derived")
            assert recipe.order is not None
            order = recipe.order
        graph.attributes, graph.from_torch = self.attributes.transposed(order), self.from_torch
        return graph

    # Reshaping. Each result has the ids and fields, and is paged if need be.

    def subgraph(self, nodes: Any = None, edges: Any = None) -> Graph:
        """What two masks of bool keep. Nodes are renumbered in order, and keep their ids."""
        return self._reshaped(subgraphs.subgraph, nodes, edges)

    def simplify(self, combine: str | Mapping[str, str] = "sum", loops: bool = False) -> Graph:
        """One edge for each pair of nodes, and no loops unless `loops`.

        `combine` is `"sum"`, `"min"`, `"max"` or `"first"`, for all edge fields or by name.
        """
        return self._reshaped(edges.simplify, combine, bool(loops))

    def to_undirected(self) -> Graph:
        """Each edge both ways. One whose reverse is there, with equal fields, is not doubled."""
        return self._reshaped(edges.to_undirected)

    def with_self_loops(self, fill: Any = 1) -> Graph:
        """A loop on each node that has none. `fill` is for all its edge fields, or by name."""
        return self._reshaped(edges.with_self_loops, fill)

    def with_fields(self, **roles: Mapping[str, Any]) -> Graph:
        """The graph with copies of these fields, as in `edge={"w": w}`. None removes a field."""
        if self.schema.lifecycle != "static":
            raise ValueError(
                "a radius or kNN graph follows its positions, so it cannot hold fields; "
                "graph.subgraph() has its present edges"
            )
        return self._reshaped(with_fields, roles)

    def to_scipy(self, weight: Any = None) -> Any:
        """A `csr_array` A, with `A @ x` the sum over each row's sources.

        `weight` is an edge field's name or an array; without it, each edge is a 1.
        """
        return to_scipy(self.relation, self.attributes, weight)

    def _reshaped(self, operation: Callable[..., Contents], *options: Any) -> Graph:
        relation, attributes = operation(Contents(self.relation, self.attributes), *options)
        if relation is self._relation:
            graph = copy.copy(self)
            graph.schema, graph._arrays = replace(self.schema, origin="derived"), self._arrays
        else:
            graph = self._derived(relation)
        graph.attributes = attributes
        return graph

    def _derived(self, relation: Relation) -> Graph:
        realization = "materialized_csr" if relation.columns.resident else "paged_csr"
        schema = _schema(relation, origin="derived", realization=realization)
        graph = Graph(schema, relation, device=self.device)
        graph.from_torch = self.from_torch
        return graph

    # Several processes.

    def halo(
        self,
        mesh: DeviceMesh,
        *,
        partition: ByDestination | None = None,
        depth: int | Literal["auto"] = "auto",
    ) -> Graph:
        """The same graph with its rows divided among the ranks of `mesh`."""
        from tiga.graphs.placed import PlacedGraph

        return PlacedGraph(self, mesh, partition, depth)

    def all_reduce(self, value: Tensor, op: str = "sum") -> Tensor:
        """`value` combined over the ranks that share this graph; unchanged if it is not placed."""
        return value

    # Contents.

    def fields(self, role: str, *, requires_grad: bool | None = None) -> dict[str, Tensor]:
        """The fields stored with the graph, which stay on disk. Only floats take a gradient."""
        check_role(role)
        self._require_stored("fields")
        return {
            name: self._tensor(source, bool(requires_grad) and category(source.dtype) in "fc")
            for name, source in self.attributes.fields[role].items()
        }

    def categories(
        self, name: str, codes: ArrayLike | None = None, *, role: str | None = None
    ) -> Array:
        """The texts that a field's codes stand for: all, or those of `codes`, with None for -1."""
        return self.attributes.texts_of(name, codes, role)

    def paged_rows(self, begin: int, end: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
        """The offsets, counted from 0, and the sources of the rows from `begin` to `end`."""
        self._require_stored("paged_rows")
        if not 0 <= begin <= end <= self.num_dst:
            raise BoundsError(f"rows {begin} to {end} are outside the graph's {self.num_dst} rows")
        relation = self.relation
        relation.check_offsets(offsets := relation.offsets.rows(begin, end + 1), begin)
        first, last = int(offsets[0]), int(offsets[-1])
        relation.check_columns(columns := relation.columns.rows(first, last), first)
        return tuple((offsets - first).tolist()), tuple(columns.tolist())

    def resolve_csr(self) -> tuple[Any, Any]:
        """`(row_ptr, col_idx)`: Torch tensors if the graph was built from them, else native."""
        offsets, columns = self._tensor(self.relation.offsets), self._tensor(self.relation.columns)
        if self.store is None and self.relation.num_edges < 1 << 31 and self.relation.trusted:
            offsets = offsets.astype(columns.dtype)
        return self._handed_out(offsets), self._handed_out(columns)

    @property
    def edge_order(self) -> Any:
        """Where each edge was in what `from_coo`, `cat` or `transpose` was given.

        It is 0, 1, 2, ... if nothing was sorted, and a ValueError if the graph does not know.
        """
        if (order := self.attributes.edge_order) is None:
            raise ValueError(
                "this graph does not know the order in which its edges were given: it was "
                "imported, reshaped, or stored without one. Keep edge values as its fields "
                "(edge_columns= of import_edges, or with_fields), which stay with their edges"
            )
        if not isinstance(order, RowSource):
            order = relations.positions(self.relation.num_edges)
        positions = self._tensor(order)
        return self._handed_out(positions if order.dtype == np.int64 else positions.astype(int64))

    def ids_of(self, rows: ArrayLike) -> Array:
        """The user's ids of these rows, or the rows themselves if the graph has no ids."""
        if ids := self.attributes.ids:
            return ids.ids_of(rows)
        return self._own_ids(rows, IndexError)

    def rows_of(self, ids: ArrayLike) -> Array:
        """The rows of these ids. An unknown id is a KeyError."""
        if own := self.attributes.ids:
            return own.rows_of(ids)
        return self._own_ids(ids, KeyError)

    def in_degree(self) -> Tensor:
        """The number of edges into each destination, as int64."""
        return self._tensor(statistics.in_degrees(self.relation, self.device))

    def out_degree(self, weights: Tensor | None = None) -> Tensor:
        """The number of edges out of each source, as int64, or their `weights`' sum, as float64."""
        if weights is not None:
            return statistics.out_weights(self.relation, weights)
        return self._tensor(statistics.out_degrees(self.relation, self.device))

    @uninterrupted
    def sample_neighbors(
        self,
        rows: Any,
        fanout: int,
        *,
        replace: bool = False,
        weight: Any = None,
        seed: int | None = None,
    ) -> tuple[Array, Array, Array]:
        """`(offsets, sources, edge_positions)` of up to `fanout` random edges into each of `rows`.

        A fanout of -1 takes all. `weight` is an edge field's name or an array.
        """
        return sample_neighbors(
            self.relation, self.attributes, rows, fanout, bool(replace), weight, seed
        )

    def spanning_forest(self) -> Tensor:
        """For each row an earlier row of its weak component, or itself if it is the first."""
        if self.num_src != self.num_dst:
            raise ValueError("only a graph whose sources are its destinations has components")
        return self._tensor(spanning_forest(self.relation))

    # Statistics of the in-degrees.

    def degree_bounds(self) -> tuple[int, int]:
        """The smallest and largest in-degree."""
        if self.store and self.store.degrees:
            return self.store.degrees.min, self.store.degrees.max
        degrees = statistics.degree_counts(self.relation)
        return min(degrees, default=0), max(degrees, default=0)

    def degree_statistics(self) -> tuple[int, int, int]:
        """The smallest and largest degree, and the number of edges."""
        return (*self.degree_bounds(), self.relation.num_edges)

    def degree_histogram(self) -> tuple[int, ...]:
        """Entry `d` is the number of rows with degree `d`."""
        counts = statistics.degree_counts(self.relation)
        return tuple(counts.get(degree, 0) for degree in range(max(counts, default=-1) + 1))

    def fixed_degree(self) -> int | None:
        """The in-degree of every row, or None if they differ."""
        low, high = self.degree_bounds()
        return low if low == high else None

    def source_index_span_ratio(self, samples: int = 4096) -> float:
        """How far sources are from their destinations: near 0 for a band, 1/3 at random."""
        return statistics.span_ratio(self.relation, positive_integer(samples, "samples"))

    def explain(self) -> str:
        """The graph's kind, counts and place, in one line."""
        schema = self.schema
        edges = "not searched yet" if self.num_edges is None else self.num_edges
        text = (
            f"Graph(origin={schema.origin}, lifecycle={schema.lifecycle}, "
            f"realization={schema.realization}, num_src={schema.num_src}, "
            f"num_dst={schema.num_dst}, num_edges={edges}, device={self.device}"
        )
        return text + (f", store={str(self.store.path)!r})" if self.store else ")")

    __repr__ = explain

    # What message passing asks of a graph.

    def expect_passes(self, row_bytes: int) -> None:
        """Many passes over source rows of that size will follow, so build their layout now."""
        if self.device is CPU:
            expect_passes(self.relation, row_bytes)

    @property
    def geometry(self) -> Mapping[str, Mapping[str, Any]]:
        """Arrays by role that the graph adds to a call, for `derived_edge_fields`."""
        return {}

    def derived_edge_fields(self, values: Mapping[str, Mapping[str, Any]]) -> dict[str, Any]:
        """The edge fields that the graph provides, given each edge's share of `geometry`."""
        return {}

    def _require_stored(self, method: str) -> None:
        if self.store is None and self.schema.origin != "derived":
            raise NotPagedError(
                f"{method} is for a paged or reshaped graph; "
                "write this one with tg.save, then tg.load it"
            )

    def _tensor(self, source: RowSource, requires_grad: bool = False) -> Tensor:
        return from_source(source, requires_grad, self.device)

    def _handed_out(self, value: Tensor) -> Any:
        return value.to_torch(copy=True) if self.from_torch else value

    def _own_ids(self, values: ArrayLike, error: type[LookupError]) -> Array:
        array, count = np.asarray(values), max(self.num_src, self.num_dst)
        is_integer = array.dtype.kind in "iu"
        unknown = array[(array < 0) | (array >= count)] if is_integer else array.reshape(-1)
        if unknown.size:
            raise error(
                f"the graph has no node {unknown.tolist()[0]!r}; its nodes are 0 to {count - 1}"
            )
        return array.astype(np.int64)


class NotPagedError(TypeError, ValueError):
    """Only a graph in a store has this."""


def _schema(relation: Relation, **details: Any) -> GraphSchema:
    schema = GraphSchema(
        relation.num_src, relation.num_dst, index_dtype=as_dtype(relation.columns.dtype)
    )
    return replace(schema, **details)


def _stored(store: Store, device: Device) -> Graph:
    relation = stores.relation_of(store)
    details = {
        "origin": "persistent",
        "realization": "paged_csr",
        "sorted_by_dst": store.sorted_by_dst,
    }
    return Graph(_schema(relation, **details), relation, store, device)


def _exceeds_threshold(nbytes: int) -> bool:
    threshold = offload_threshold()
    return nbytes > (current_scope().memory.ram.limit or nbytes if threshold is None else threshold)


def _built(recipe: Recipe, device: Device, from_torch: bool = False) -> Graph:
    if _exceeds_threshold(recipe.nbytes):
        graph = _stored(stores.offloaded(recipe), device)
    else:
        relation = recipe.in_memory(device)
        graph = Graph(_schema(relation), relation, device=device)
    graph.attributes = Attributes(edge_order=recipe.order or "identity")
    graph.from_torch = from_torch
    return graph
