"""`tg.save` and `tg.load`, for graphs and tensors."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tiga.graphs import explicit, stores
from tiga.graphs.graph import ROLES, Graph
from tiga.storage.files.io import StrPath
from tiga.tensors.creation import DeviceLike, adopt, check_device, load_snapshot, open_array
from tiga.tensors.tensor import Tensor


def save(
    graph: Graph | Tensor,
    path: StrPath,
    *,
    fields: Mapping[str, Mapping[str, Any]] | None = None,
    overwrite: bool = False,
) -> None:
    """Write a tensor as `Tensor.save` does, or a graph as a `.gfg` store, a page at a time.

    `fields` has arrays by role and name. A paged graph keeps its ids, and its stored fields
    unless `fields` has others of the same names.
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
    stored = {role: graph.fields(role) if graph.store else {} for role in ROLES}
    for role, named in (fields or {}).items():
        for name, field in named.items():
            stored.setdefault(role, {})[name] = checked_field(graph, role, name, field)
    ids = graph.store.ids if graph.store else None
    recipe = explicit.copy_of(graph.relation)
    stores.write_store(recipe, path, lambda: stored, ids, graph.schema.sorted_by_dst, overwrite)


def checked_field(graph: Graph, role: str, name: str, value: Any) -> Tensor:
    field = adopt(value, f"the {role} field {name!r}")
    check_rows(graph, role, name, field.shape)
    return field


def check_rows(graph: Graph, role: str, name: str, shape: tuple[int, ...]) -> None:
    if role not in ROLES:
        raise ValueError(f"a role is 'src', 'dst' or 'edge', not {role!r}")
    rows = graph.relation.num_edges if role == "edge" else getattr(graph, f"num_{role}")
    if shape[:1] != (rows,):
        each = {"src": "source", "dst": "destination", "edge": "edge"}[role]
        raise ValueError(
            f"the {role} field {name!r} has shape {shape}, but needs {(rows, *shape[1:])}: "
            f"one row for each {each}"
        )


def load(path: StrPath, *, device: DeviceLike = "cpu") -> Any:
    """The graph in a `.gfg` folder, or the tensor that `Tensor.save` wrote. Neither is read yet."""
    place = check_device(device)
    if Path(path).suffix.lower() in (".npy", ".zarr") and not Path(path, "manifest.json").exists():
        return open_array(path, device=place)
    return Graph.open(path, device=place) if Path(path).is_dir() else load_snapshot(path, place)
