"""What a graph has besides its edges: ids, fields, categories, and what is known of its past."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np
from numpy.typing import ArrayLike

from tiga.dtypes import Array
from tiga.paging.routines.gathering import gather
from tiga.storage.formats.gfg import NodeIds, Store, TextColumn
from tiga.storage.formats.gfg.manifest import ROLES
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource

EdgeOrder = RowSource | Literal["identity"] | None
"""Where each edge was before it was sorted; None if that is not known."""

MISSING_TIME = -(2**63)
"""NumPy's NaT."""

_OPPOSITE = {"src": "dst", "dst": "src", "node": "node", "edge": "edge"}


def check_role(role: str) -> None:
    if role not in ROLES:
        raise ValueError(f"a role is 'src', 'dst', 'node' or 'edge', not {role!r}")


@dataclass(frozen=True, eq=False)
class Attributes:
    """Its arrays may lie in a store, in scratch or in RAM. Graphs share those that they can."""

    ids: NodeIds | None = None
    fields: Mapping[str, Mapping[str, RowSource]] = field(
        default_factory=lambda: {role: {} for role in ROLES}
    )
    categories: Mapping[tuple[str, str], TextColumn] = field(default_factory=dict)
    """By role and name, the texts that a field's codes stand for."""
    times: frozenset[tuple[str, str]] = frozenset()
    """The fields that count microseconds since 1970."""
    edge_order: EdgeOrder = "identity"
    symmetric: bool | None = None
    """Whether each pair of nodes has as many edges as its reverse; None if that is not known."""
    account: Any = None
    """How the graph was imported."""

    @classmethod
    def of(cls, store: Store) -> Attributes:
        order: EdgeOrder = "identity" if store.keeps_given_order else store.edge_order
        return cls(
            store.ids,
            store.fields,
            store.categories,
            store.times,
            order,
            store.symmetric,
            store.account,
        )

    def transposed(self, order: RowSource) -> Attributes:
        """Those of the transpose, whose edge `e` is the reverse of edge `order[e]`."""
        fields = {_OPPOSITE[role]: named for role, named in self.fields.items()}
        fields["edge"] = {name: _taken(rows, order) for name, rows in fields["edge"].items()}
        texts = {(_OPPOSITE[role], name): each for (role, name), each in self.categories.items()}
        times = frozenset((_OPPOSITE[role], name) for role, name in self.times)
        return replace(self, fields=fields, categories=texts, times=times, edge_order=order)

    def with_meanings(self, given: Mapping[tuple[str, str], object]) -> Attributes:
        """With the categories and times for the fields that are to get the `given` values.

        Those are plain numbers, unless they are one of the present fields, under any name.
        """
        origins = {
            (role, name): (role, name) for role, named in self.fields.items() for name in named
        }
        own = {id(self.fields[role][name]): (role, name) for role, name in origins}
        moved = {**origins, **{key: own.get(id(value)) for key, value in given.items()}}
        texts = {
            key: self.categories[old]
            for key, old in moved.items()
            if old and old in self.categories
        }
        times = frozenset(key for key, old in moved.items() if old in self.times)
        return replace(self, categories=texts, times=times)

    def edge_field(self, name: str) -> RowSource:
        if name not in self.fields["edge"]:
            known = ", ".join(map(repr, self.fields["edge"])) or "none"
            raise KeyError(f"the graph has no edge field {name!r}; it has {known}")
        return self.fields["edge"][name]

    def texts_of(self, name: str, codes: ArrayLike | None, role: str | None) -> Array:
        """`Graph.categories`."""
        keys = [key for key in self.categories if key[1] == name and role in (None, key[0])]
        if not keys:
            known = ", ".join(f"{each!r} ({role})" for role, each in self.categories) or "none"
            raise KeyError(f"the graph has no field of text named {name!r}; it has {known}")
        if len(keys) > 1:
            roles = " and ".join(repr(role) for role, _ in keys)
            raise ValueError(f"the roles {roles} each have a field {name!r}; choose one with role=")
        column = self.categories[keys[0]]
        codes = np.arange(len(column)) if codes is None else np.asarray(codes)
        if codes.size and not (
            codes.dtype.kind in "iu" and codes.min() >= -1 and codes.max() < len(column)
        ):
            raise IndexError(f"the codes of {name!r} are integers from -1 to {len(column) - 1}")
        texts = np.full(codes.shape, None, object)
        texts[codes >= 0] = column.take(codes[codes >= 0])
        return texts


def _taken(rows: RowSource, index: RowSource) -> Block:
    """`rows[index]`, in memory only if `rows` is."""
    room = None if rows.resident else 0
    block = Block.create(current_scope().memory, rows.shape, rows.dtype, room=room)
    if block.size:
        gather(rows, index, lambda: block)
    return block
