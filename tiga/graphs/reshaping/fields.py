"""Fields that users give a graph."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from tiga.graphs.arguments import checked_field
from tiga.graphs.reshaping.streams import Contents
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import value_of
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope


def with_fields(old: Contents, given: Mapping[str, Mapping[str, Any]]) -> Contents:
    """The values are copied, since a graph does not change."""
    relation, attributes = old
    fields = {role: dict(named) for role, named in attributes.fields.items()}
    sources: dict[tuple[str, str], object] = {}
    for role, named in given.items():
        for name, value in named.items():
            if value is None:
                if fields.get(role, {}).pop(name, None) is None:
                    raise KeyError(f"the graph has no {role} field {name!r} to remove")
                sources[role, name] = None
                continue
            node = checked_field(relation, role, name, value).node
            sources[role, name] = value_of(node)
            block = fields[role][name] = Block.create(
                current_scope().memory, node.shape, node.dtype
            )
            if node.size:
                realize([node], {node: block})
    return Contents(relation, replace(attributes.with_meanings(sources), fields=fields))
