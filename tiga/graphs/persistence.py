"""`tg.save` and `tg.load`, for graphs and tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

import numpy as np

from tiga.graphs import explicit
from tiga.graphs.arguments import check_shape, checked_field
from tiga.graphs.attributes import Attributes
from tiga.graphs.graph import Graph
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import value_of
from tiga.paging.topology.building import sort_edges
from tiga.paging.topology.pages import edge_chunks
from tiga.paging.topology.relations import Relation
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import NodeIds, StoreWriter, Texts
from tiga.storage.rows import RowSink, RowSource
from tiga.tensors.creation import (
    DeviceLike,
    check_device,
    from_source,
    load_snapshot,
    open_array,
)
from tiga.tensors.tensor import Tensor


def save(
    graph: Graph | Tensor,
    path: StrPath,
    *,
    fields: Mapping[str, Mapping[str, Any]] | None = None,
    overwrite: bool = False,
    both_directions: bool | None = None,
    edge_order: bool = True,
) -> None:
    """Write a tensor as `Tensor.save` does, or a graph as a `.gfg` store, a page at a time.

    `fields` has arrays by role and name; edge fields are in the graph's order. A graph keeps its
    ids, and its own fields unless `fields` has others of the same names. `both_directions` also
    stores the transpose, by default if the graph's store has it. `edge_order=False` saves the
    four or eight bytes an edge that `graph.edge_order` takes.
    """
    if isinstance(graph, Tensor) and fields is None:
        graph.save(path, overwrite=overwrite)
        return
    if not isinstance(graph, Graph):
        raise TypeError(
            f"save takes a tg.Graph, or a tg.Tensor without fields, not {type(graph).__name__}"
        )
    if graph.schema.lifecycle != "static":
        raise ValueError(
            "a radius or kNN graph follows its positions, so it cannot be saved; "
            "save Graph.from_csr(*graph.resolve_csr()) for its present edges"
        )
    given = {
        (role, name): checked_field(graph.relation, role, name, field)
        for role, named in (fields or {}).items()
        for name, field in named.items()
    }
    if both_directions is None:
        both_directions = bool(graph.store and graph.store.transpose)
    attributes = graph.attributes.with_meanings({key: value_of(x.node) for key, x in given.items()})
    with StoreWriter(path, overwrite) as writer:
        writer.begin(graph.num_src, graph.num_dst, graph.schema.sorted_by_dst)
        writer.account, writer.symmetric = attributes.account, attributes.symmetric
        explicit.copy_of(graph.relation).write(writer)
        _add_fields(writer, attributes, given)
        if attributes.ids:
            _add_ids(writer, attributes.ids)
        writer.keeps_given_order = attributes.edge_order == "identity"
        if edge_order and isinstance(order := attributes.edge_order, RowSource):
            _copy(from_source(order), writer.csr.begin_order(order.size))
        if both_directions:
            add_transpose(writer)


def add_transpose(writer: StoreWriter) -> None:
    """Also store the edges by source. The writer must have been given all of them."""
    csr, transpose = writer.csr, writer.transpose()
    written = Relation(csr.num_src, csr.offsets.read_back(), csr.columns.read_back(), trusted=True)
    with closing(edge_chunks(written)) as chunks:
        swapped = ((rows, columns) for columns, rows in chunks)
        order = transpose.begin_order(csr.num_edges)
        sort_edges(swapped, csr.num_dst, csr.num_src, csr.num_edges, transpose, order)


def _add_fields(
    writer: StoreWriter, attributes: Attributes, given: Mapping[tuple[str, str], Tensor]
) -> None:
    own = {
        (role, name): from_source(rows)
        for role, named in attributes.fields.items()
        for name, rows in named.items()
    }
    for (role, name), value in {**own, **given}.items():
        _copy(value, writer.field(role, name, value.shape[1:], value.dtype))
    writer.times.update(attributes.times)
    for key, column in attributes.categories.items():
        for texts in itertools.chain([Texts.of([])], column.batches()):
            writer.add_categories(*key, texts)


def _add_ids(writer: StoreWriter, ids: NodeIds) -> None:
    writer.add_ids(Texts.of([]) if ids.kind == "string" else np.empty(0, ids.dtype))
    for batch in ids.batches():
        writer.add_ids(batch)


def _copy(value: Tensor, sink: RowSink) -> None:
    if (node := value.node).size:
        realize([node], {node: sink})


def check_rows(graph: Graph, role: str, name: str, shape: tuple[int, ...]) -> None:
    """For a field of a message-passing call."""
    rows = graph.relation.num_edges if role == "edge" else getattr(graph, f"num_{role}")
    check_shape(shape, rows, role, name)


def load(path: StrPath, *, device: DeviceLike = "cpu") -> Any:
    """The graph in a `.gfg` folder, or the tensor that `Tensor.save` wrote. Neither is read yet."""
    place = check_device(device)
    if Path(path).suffix.lower() in (".npy", ".zarr") and not Path(path, "manifest.json").exists():
        return open_array(path, device=place)
    return Graph.open(path, device=place) if Path(path).is_dir() else load_snapshot(path, place)
