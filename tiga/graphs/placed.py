"""A graph whose rows are divided among ranks, and the part of it that one rank computes."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from numbers import Number
from typing import Any, Literal

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops import indexing, reductions
from tiga.distributed.operations import Stacked, all_reduce
from tiga.distributed.placement import ByDestination, DeviceMesh, GraphPlacement, owned_ranges
from tiga.distributed.runtime import active_runtime
from tiga.distributed.shards import shard_of
from tiga.dtypes import category
from tiga.graphs.attributes import Attributes, check_role
from tiga.graphs.graph import Graph
from tiga.graphs.reshaping.streams import Contents
from tiga.paging.routines.forest import spanning_forest
from tiga.paging.topology.relations import Relation
from tiga.storage.device.blocks import filled
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Window
from tiga.tensors.creation import adopt
from tiga.tensors.operands import is_torch
from tiga.tensors.regions import is_staging, run_if_collective
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import Trace

Roles = Mapping[str, Mapping[str, Any]]

_REDUCTIONS = {"sum": reductions.sum_, "min": reductions.min_, "max": reductions.max_}


class PlacedGraph(Graph):
    """What `graph.halo` returns. Its counts, ids, edges and statistics are the whole graph's.

    Fields, degrees and the results of calls have this rank's rows.
    """

    is_distributed = True
    placement: GraphPlacement

    def __init__(
        self,
        graph: Graph,
        mesh: DeviceMesh,
        partition: ByDestination | None,
        depth: int | Literal["auto"],
    ) -> None:
        vars(self).update(vars(graph), provided_edge_fields=graph.provided_edge_fields)
        self._whole: Graph = graph._whole if isinstance(graph, PlacedGraph) else graph
        chosen = ByDestination() if partition is None else partition
        self.placement = GraphPlacement(mesh, chosen, depth)

    @property
    def relation(self) -> Relation:
        return self._whole.relation

    @property
    def num_edges(self) -> int | None:
        return self._whole.num_edges

    def owned_range(self, rank: int | None = None, role: str = "dst") -> tuple[int, int]:
        """`(begin, end)` of the destinations that `rank` owns, or of its `"src"` or `"edge"` rows.

        The default is this process's rank in the active runtime.
        """
        check_role(role)
        if rank is None:
            transport = active_runtime().transport
            if (rank := transport.rank) >= self.placement.mesh.size:
                self.placement.check_world(transport.world_size)
        owned = owned_ranges(self.relation, self.placement, rank)["dst" if role == "node" else role]
        return owned.start, owned.stop

    def local(self) -> LocalGraph:
        """This rank's rows. The first time, all ranks plan their halos together."""
        return LocalGraph(self, self._whole)

    def all_reduce(self, value: Any, op: str = "sum") -> Any:
        """The `"sum"`, `"min"` or `"max"` of the ranks' tensors or numbers, on every rank."""
        if isinstance(value, Number):
            return self.all_reduce(np.array(value), op).item()
        runtime, trace = active_runtime(), Trace()
        self.placement.check_world(runtime.transport.world_size)
        if op not in _REDUCTIONS:
            raise ValueError(f"op is 'sum', 'min' or 'max', not {op!r}")
        node = trace.capture(value) if is_torch(value) else adopt(value, "all_reduce's value").node
        ranks = self.placement.sharers(runtime.transport.rank)
        total = all_reduce(node, _REDUCTIONS[op], ranks, runtime)
        if not is_torch(value):
            return _at_once(total)
        if is_staging():
            raise TypeError("a staged loop takes tg.Tensor values; wrap this with tg.from_torch")
        from tiga.tensors.torch_bridge import run

        return run([total], list(trace.captured.values()), current_scope())[0]

    def fields(self, role: str, *, requires_grad: bool | None = None) -> dict[str, Tensor]:
        """The owned rows of the fields stored with the graph, which stay on disk."""
        begin, end = self.owned_range(role=role)
        self._require_stored("fields")
        return {
            name: self._tensor(
                Window(rows, (end - begin, *rows.shape[1:]), begin * rows.row_size),
                bool(requires_grad) and category(rows.dtype) in "fc",
            )
            for name, rows in self.attributes.fields[role].items()
        }

    def in_degree(self) -> Tensor:
        return self.local().in_degree()

    def out_degree(self, weights: Tensor | None = None) -> Tensor:
        local = self.local()
        counts = local.out_degree(weights)
        elsewhere = local.from_ghosts(counts.node, indexing.segment_sum)
        return _at_once((counts[: local.num_src] + wrap(elsewhere)).node)

    def expect_passes(self, row_bytes: int) -> None:
        """A rank's passes run on its own rows, which need no layout of the whole graph."""

    def transpose(self) -> Graph:
        return self._placed_alike(self._whole.to(self.device).transpose())

    def _reshaped(self, operation: Callable[..., Contents], *options: Any) -> Graph:
        """Each rank reshapes the whole graph, so masks and fields have all its rows."""
        return self._placed_alike(self._whole.to(self.device)._reshaped(operation, *options))

    def _placed_alike(self, graph: Graph) -> Graph:
        placement = self.placement
        return PlacedGraph(graph, placement.mesh, placement.partition, placement.halo_depth)

    def explain(self) -> str:
        return f"{super().explain()[:-1]}, placement={self.placement})"

    __repr__ = explain


class LocalGraph(Graph):
    """It counts the owned sources. In its relation the ghosts follow them."""

    def __init__(self, placed: PlacedGraph, whole: Graph) -> None:
        self.runtime = active_runtime()
        self.shard = shard_of(whole.relation, whole.store, placed.placement, self.runtime.team)
        relation = self.shard.relation
        schema = replace(whole.schema, num_src=self.shard.owned_sources, num_dst=relation.num_dst)
        super().__init__(schema, relation, device=placed.device)
        self.attributes = Attributes(edge_order=None)
        self.from_torch, self.provided_edge_fields = whole.from_torch, whole.provided_edge_fields
        self.placement, self._placed, self._whole = placed.placement, placed, whole

    def with_ghosts(self, owned: Node, name: str) -> Node:
        return self.shard.with_ghosts(owned, name, self.runtime)

    def from_ghosts(self, values: Node, combine: indexing.Segment) -> Node:
        return self.shard.from_ghosts(values, combine, self.runtime)

    def least_of_ghosts(self, values: Node) -> Node:
        return self.from_ghosts(values, indexing.segment_min)

    def spanning_forest(self) -> Tensor:
        """Of the owned nodes and the ghosts, which are rows without edges here."""
        relation = self.relation
        end = relation.offsets.rows(relation.num_dst, relation.num_dst + 1)
        offsets = Stacked(relation.offsets, filled(end, (relation.num_src - relation.num_dst,)))
        return self._tensor(spanning_forest(replace(relation, offsets=offsets)))

    @property
    def geometry(self) -> Roles:
        return {
            role: {
                name: x[slice(*self._placed.owned_range(role=role))] for name, x in named.items()
            }
            for role, named in self._whole.geometry.items()
        }

    def derived_edge_fields(self, values: Roles) -> dict[str, Any]:
        return self._whole.derived_edge_fields(values)


def _at_once(node: Node) -> Tensor:
    result = wrap(node)
    run_if_collective([node])
    return result
