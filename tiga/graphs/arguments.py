"""Checks of what users pass to `Graph`."""

from __future__ import annotations

from collections.abc import Sequence, Sized
from numbers import Integral
from operator import attrgetter
from typing import Any

import numpy as np

from tiga.borrowed import current_call, is_lent
from tiga.compiler.ir import Node
from tiga.compiler.ops.lookups import BoundsError
from tiga.dtypes import Device, DType, NumpyDType, Shape, as_dtype
from tiga.graphs.attributes import Attributes, check_role
from tiga.graphs.explicit import extremes
from tiga.graphs.stencil import Neighborhood
from tiga.paging.execution.realize import readable, realize
from tiga.paging.topology.relations import Relation
from tiga.storage.rows import RowSource
from tiga.storage.strided import underlying
from tiga.tensors.creation import adopt
from tiga.tensors.tensor import Tensor

_NODE = attrgetter("node")


def index(value: object, name: str) -> RowSource:
    return _index(adopt(value, name).node, name)


def _index(node: Node, name: str) -> RowSource:
    if node.dtype.kind != "i" or node.dtype.itemsize < 4:
        raise TypeError(f"{name} must be int32 or int64, not {node.dtype}")
    if node.ndim != 1:
        raise ValueError(f"{name} must have one axis, but has shape {node.shape}")
    return readable(node)


class CsrArrays:
    """The arrays that were given to `from_csr`, which their owner may change later."""

    def __init__(self, row_ptr: object, col_idx: object) -> None:
        arrays = [adopt(row_ptr, "row_ptr"), adopt(col_idx, "col_idx")]
        nodes = [array.node for array in arrays]
        self.offsets, self.columns = map(_index, nodes, ("row_ptr", "col_idx"))
        # A native tensor changes only by a tile's store, so its history need not be kept.
        is_borrowed = is_lent(self.offsets) or is_lent(self.columns)
        self._arrays, self._nodes = (arrays, nodes) if is_borrowed else ([], [])
        self._note_writes()
        self._latest: Relation | None = None
        self._compared_in: object = None

    def followed(self, relation: Relation) -> Relation:
        """`relation` if it has the present edges, or else one from which nothing is derived yet."""
        if (call := current_call()) is not None and call is self._compared_in:
            return self._latest or relation
        nodes, (offsets, columns) = list(map(_NODE, self._arrays)), self._memory
        if nodes != self._nodes or offsets.writes + columns.writes != self._writes:
            for old, new in zip(self._nodes, nodes, strict=True):
                if (old.shape, old.dtype, old.device) != (new.shape, new.dtype, new.device):
                    raise ValueError(
                        f"an array of the graph was a {old} and is now a {new} on {new.device}; "
                        "make a new graph"
                    )
            if nodes:
                self.offsets, self.columns = map(readable, nodes)
            self._nodes = nodes
            self._note_writes()
            self._latest = Relation(relation.num_src, self.offsets, self.columns)
        self._compared_in = call
        return self._latest or relation

    def _note_writes(self) -> None:
        self._memory = underlying(self.offsets), underlying(self.columns)
        self._writes = sum(each.writes for each in self._memory)


def common_device(**arrays: object) -> Device:
    devices = {name: adopt(value, name).device for name, value in arrays.items()}
    if len(set(devices.values())) > 1:
        places = " but ".join(f"{name} is on {device}" for name, device in devices.items())
        raise ValueError(f"{places}; move one with .to()")
    return devices.popitem()[1]


def count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < 0:
        raise ValueError(f"{name} must be an integer of at least 0, not {value!r}")
    return int(value)


def node_count(ids: RowSource, given: int | None, role: str) -> int:
    """The number of nodes that `ids` are among: `given`, or else just enough."""
    low, high = extremes(ids)
    nodes = max(high + 1, 0) if given is None else count(given, f"num_{role}")
    if low < 0 or high >= nodes:
        raise BoundsError(
            f"{role} has the id {low if low < 0 else high}, outside the range [0, {nodes})"
        )
    return nodes


def index_dtype(dtype: DType, nodes: int) -> NumpyDType:
    chosen = as_dtype(dtype).dtype
    if chosen.kind != "i" or chosen.itemsize < 4:
        raise TypeError(f"index_dtype is tg.int32 or tg.int64, not {dtype}")
    if nodes > np.iinfo(chosen).max:
        raise ValueError(f"{nodes} nodes need index_dtype=tg.int64")
    return chosen


def stencil_offsets(offsets: Sequence[Any] | Neighborhood, ndim: int) -> list[Shape]:
    steps = offsets.offsets(ndim) if isinstance(offsets, Neighborhood) else list(offsets)
    if not ndim or not steps:
        raise ValueError("a stencil needs at least one dimension and one offset")
    for step in steps:
        fits = isinstance(step, Sized) and len(step) == ndim
        if not fits or not all(isinstance(each, Integral) for each in step):
            raise ValueError(
                f"the offset {step!r} is not a sequence of {ndim} integers, as dims is"
            )
    return [tuple(map(int, step)) for step in steps]


def elements(value: object, name: str) -> RowSource:
    """The elements of an array. An expression is computed now, to disk if need be."""
    node = adopt(value, name).node
    realize([node], hold=False)
    return readable(node)


def checked_field(relation: Relation, role: str, name: str, value: Any) -> Tensor:
    check_role(role)
    if not isinstance(name, str) or not name:
        raise ValueError(f"a field's name is a string that is not empty, not {name!r}")
    if role == "node" and relation.num_src != relation.num_dst:
        raise ValueError(
            f"the graph has {relation.num_src} sources and {relation.num_dst} destinations, so "
            f"{name!r} cannot be a node field; give it the role 'src' or 'dst'"
        )
    field = adopt(value, f"the {role} field {name!r}")
    rows = {"src": relation.num_src, "edge": relation.num_edges}.get(role, relation.num_dst)
    check_shape(field.shape, rows, role, name)
    return field


def edge_weights(relation: Relation, attributes: Attributes, weight: Any) -> RowSource:
    """One number for each edge, from an edge field's name or from an array."""
    if isinstance(weight, str):
        rows = attributes.edge_field(weight)
        if ("edge", weight) in attributes.categories:
            raise TypeError(f"{weight!r} holds texts, which cannot be weights")
    else:
        rows = elements(checked_field(relation, "edge", "weight", weight), "weight")
    if len(rows.shape) != 1:
        raise ValueError(f"a weight is one number for each edge, not of shape {rows.shape}")
    return rows


def check_shape(shape: Shape, rows: int, role: str, name: str) -> None:
    if shape[:1] != (rows,):
        each = {"src": "source", "dst": "destination"}.get(role, role)
        raise ValueError(
            f"the {role} field {name!r} has shape {shape}, but needs {(rows, *shape[1:])}: "
            f"one row for each {each}"
        )
