"""Which rank owns which rows. Nothing here starts a process or sends a byte."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from numbers import Integral
from typing import Literal

from tiga.paging.topology.relations import Derived, Relation
from tiga.storage.settings import positive_integer

_LAST_READ = 1 << 14  # offsets; reading fewer from a store costs as much


@dataclass(frozen=True, init=False)
class DeviceMesh:
    """A grid of ranks, numbered in row-major order. It starts no process and opens no device."""

    device_type: str
    shape: tuple[int, ...]
    names: tuple[str, ...]

    def __init__(
        self, device_type: str, shape: int | Sequence[int], *, names: Sequence[str] = ()
    ) -> None:
        if not isinstance(device_type, str) or not device_type:
            raise ValueError(f"device_type is a name such as 'cpu' or 'cuda', not {device_type!r}")
        given = shape if isinstance(shape, tuple | list) else [shape]
        lengths = tuple(positive_integer(each, "each length of a mesh") for each in given)
        if not lengths:
            raise ValueError("a mesh needs at least one axis")
        is_named = not isinstance(names, str) and all(isinstance(x, str) and x for x in names)
        if names and not (is_named and len(names) == len(set(names)) == len(lengths)):
            raise ValueError(
                f"names needs a different name for each axis of {lengths}, but is {names!r}"
            )
        vars(self).update(device_type=device_type, shape=lengths, names=tuple(names))

    @property
    def size(self) -> int:
        """The number of ranks."""
        return math.prod(self.shape)


@dataclass(frozen=True)
class ByDestination:
    """Gives each rank along `mesh_axis` a range of destinations, with all their edges.

    The ranges have equally many rows (`"entities"`, `"auto"`) or about equally many `"edges"`.
    """

    mesh_axis: int | str = 0
    balance: Literal["auto", "edges", "entities"] = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.mesh_axis, str) and not is_count(self.mesh_axis):
            raise ValueError(f"mesh_axis is an axis's number or name, not {self.mesh_axis!r}")
        if self.balance not in ("auto", "edges", "entities"):
            raise ValueError(f"balance is 'auto', 'edges' or 'entities', not {self.balance!r}")


@dataclass(frozen=True)
class GraphPlacement:
    """How a graph is divided: what `graph.halo` attaches to it."""

    mesh: DeviceMesh
    partition: ByDestination
    halo_depth: int | Literal["auto"]

    def __post_init__(self) -> None:
        for name, kind in {"mesh": DeviceMesh, "partition": ByDestination}.items():
            if not isinstance(value := getattr(self, name), kind):
                raise TypeError(f"{name} must be a tg.{kind.__name__}, not {type(value).__name__}")
        if self.halo_depth != "auto" and not is_count(self.halo_depth):
            raise ValueError(
                f"a halo's depth is 'auto' or an integer of at least 0, not {self.halo_depth!r}"
            )
        axis = self.partition.mesh_axis
        if axis not in (*self.mesh.names, *range(len(self.mesh.shape))):
            raise ValueError(f"{self.mesh} has no axis {axis!r}")

    def check_world(self, world_size: int) -> None:
        """Raise ValueError unless the mesh has a place for exactly that many ranks."""
        if self.mesh.size != world_size:
            raise ValueError(
                f"the mesh has {self.mesh.size} ranks, but the runtime's world size is "
                f"{world_size}; make the mesh from runtime.transport.world_size"
            )

    def sharers(self, rank: int) -> range:
        """The ranks that divide one copy of the graph with `rank`, in the order of their rows."""
        check_rank(rank, self.mesh.size)
        axis = self.partition.mesh_axis
        axis = self.mesh.names.index(axis) if isinstance(axis, str) else axis
        parts, stride = self.mesh.shape[axis], math.prod(self.mesh.shape[axis + 1 :])
        first = rank - rank // stride % parts * stride
        return range(first, first + parts * stride, stride)


_owned = Derived[dict[str, range]]()


def owned_ranges(relation: Relation, placement: GraphPlacement, rank: int) -> dict[str, range]:
    """The sources, destinations and edges of `rank`, by role. Only a few offsets are read."""
    sharers = placement.sharers(rank)
    part, parts = sharers.index(rank), len(sharers)

    def find() -> dict[str, range]:
        rows = even_share(relation.num_dst, part, parts)
        if placement.partition.balance == "edges" and relation.num_edges:
            edges = even_share(relation.num_edges, part, parts)
            end = relation.num_dst if part == parts - 1 else _first_row_from(relation, edges.stop)
            rows = range(_first_row_from(relation, edges.start), end)
        is_square = relation.num_src == relation.num_dst
        return {
            "src": rows if is_square else even_share(relation.num_src, part, parts),
            "dst": rows,
            "edge": range(_offset(relation, rows.start), _offset(relation, rows.stop)),
        }

    return dict(_owned.of(relation, find, (placement.partition.balance, part, parts)))


def even_share(count: int, part: int, parts: int) -> range:
    """The first `count % parts` parts have one more than the others."""
    each, extra = divmod(count, parts)
    return range(part * each + min(part, extra), (part + 1) * each + min(part + 1, extra))


def _offset(relation: Relation, row: int) -> int:
    relation.check_offsets(offset := relation.offsets.rows(row, row + 1), row)
    return int(offset[0])


def _first_row_from(relation: Relation, edge: int) -> int:
    """The first row whose edges start at `edge` or later."""
    low, high = 0, relation.num_dst if edge else 0
    while high - low > _LAST_READ:
        middle = (low + high) // 2
        low, high = (middle + 1, high) if _offset(relation, middle) < edge else (low, middle)
    return low + int(relation.offsets.rows(low, high).searchsorted(edge))


def is_count(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0


def check_rank(rank: int, world_size: int) -> None:
    positive_integer(world_size, "world_size")
    if not is_count(rank) or rank >= world_size:
        raise ValueError(f"rank must be an integer from 0 to {world_size - 1}, not {rank!r}")
