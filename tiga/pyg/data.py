"""PyG's `Data`, to and from a `.gfg` store."""

from __future__ import annotations

import warnings
from collections import Counter
from typing import Any

import torch
from torch_geometric.data import Data
from torch_geometric.data.storage import GlobalStorage

from tiga.dtypes import CPU
from tiga.graphs import persistence
from tiga.graphs.attributes import Attributes
from tiga.graphs.graph import Graph
from tiga.pyg import expressions
from tiga.pyg.conversion import handle_of
from tiga.pyg.dispatch import elements
from tiga.pyg.edges import Edges, stored
from tiga.pyg.tensors import EdgeHandle
from tiga.storage.files.io import StrPath
from tiga.tensors.creation import DeviceLike, from_source, from_torch


def save(data: Data, path: StrPath, *, overwrite: bool = False) -> None:
    """Write `edge_index`, and each tensor that has a row for each node or edge, as a store."""
    if not isinstance(data, Data):
        advice = "; save data.to_homogeneous()" * hasattr(data, "to_homogeneous")
        raise TypeError(f"save takes a torch_geometric Data, not {type(data).__name__}{advice}")
    if data.edge_index is None:
        raise ValueError("this Data has no edge_index")
    edges, nodes = handle_of(data.edge_index).edges, data.num_nodes
    graph = edges.graph(nodes, nodes, CPU)
    order = edges.order
    graph.attributes = Attributes(
        ids=edges.ids if nodes == edges.relation.num_dst else None,
        edge_order="identity" if order is None else stored(order),
    )
    fields: dict[str, dict[str, Any]] = {"node": {}, "edge": {}}
    left_out = []
    for name, value in data.items():
        if name in ("edge_index", "num_nodes"):
            continue
        role = _role(data, name, value, edges.count)
        if role is None:
            left_out.append(name)
            continue
        rows = from_torch(elements(value), requires_grad=False).to(CPU)
        fields[role][name] = rows if role == "node" or order is None else rows.gather(order)
    persistence.save(graph, path, fields=fields, overwrite=overwrite)
    if left_out:
        warnings.warn(
            f"not saved, as they have no row for each node or edge: {', '.join(left_out)}",
            stacklevel=2,
        )


def _role(data: Data, name: str, value: object, edges: int) -> str | None:
    """Where there are as many nodes as edges, PyG decides."""
    if not isinstance(value, torch.Tensor) or not value.ndim or data.__cat_dim__(name, value):
        return None
    if len(value) == edges and (edges != data.num_nodes or data.is_edge_attr(name)):
        return "edge"
    return "node" if len(value) == data.num_nodes else None


class _StorageWithRoles(GlobalStorage):  # type: ignore[misc]
    """With as many nodes as edges, PyG would guess from a field's name which it belongs to."""

    _roles: dict[str, str]

    def is_node_attr(self, key: str) -> bool:
        role = self._role_in_tie(key)
        return role != "edge" if role else super().is_node_attr(key)

    def is_edge_attr(self, key: str) -> bool:
        role = self._role_in_tie(key)
        return role == "edge" if role else super().is_edge_attr(key)

    def _role_in_tie(self, key: str) -> str | None:
        is_tie = getattr(self[key], "shape", ())[:1] == (self.num_nodes,) == (self.num_edges,)
        return self._roles.get(key) if is_tie else None


def load(path: StrPath, *, device: DeviceLike = None) -> Data:
    """Any store as a `Data`, whose fields are paged tensors. None of it is read yet.

    A name that fields of several roles have gets the role before it, as in `edge_time`.
    """
    graph = Graph.open(path, device=device)
    data, edges = Data(), Edges.of(graph)
    roles: dict[str, str] = {}
    if graph.num_dst == edges.count:
        vars(data)["_store"] = _StorageWithRoles(_parent=data, _roles=roles)
    like = from_source(graph.relation.offsets, device=graph.device).as_torch()
    data.edge_index = EdgeHandle.of(edges, like.device)
    if graph.num_src == graph.num_dst:
        data.num_nodes = graph.num_dst
    fields = [
        (role, *each)
        for role in ("node", "src", "dst", "edge")
        for each in graph.fields(role).items()
    ]
    uses = Counter(["edge_index", "num_nodes", *(name for _, name, _ in fields)])
    for role, name, rows in fields:
        if role == "edge":
            tensor = expressions.in_given_order(edges, rows).as_torch()
            expressions.note_sorted(tensor, edges, rows)
        else:
            tensor = rows.as_torch()
        key = name if uses[name] == 1 else f"{role}_{name}"
        data[key], roles[key] = tensor, role
    return data
