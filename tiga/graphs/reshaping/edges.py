"""Adding and merging edges: `simplify`, `to_undirected` and `with_self_loops`."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import closing
from typing import Any

import numpy as np

from tiga.dtypes import Array, category
from tiga.graphs.attributes import MISSING_TIME, Attributes
from tiga.graphs.reshaping import pairs
from tiga.graphs.reshaping.combining import RULES
from tiga.graphs.reshaping.streams import Contents, EdgeCollector, edge_pages, edge_records
from tiga.paging.sorting.radix import Column
from tiga.paging.topology.relations import Relation


def simplify(old: Contents, combine: str | Mapping[str, str], loops: bool) -> Contents:
    relation, attributes = old
    rules = _rules(attributes, combine)
    counts = relation.num_src, relation.num_dst
    keep_loops = loops or counts[0] != counts[1]  # source 3 is then another node than destination 3
    collector = EdgeCollector(old)
    with (
        closing(edge_records(relation, old.edge_fields)) as records,
        closing(pairs.simple(records, _columns(old), *counts, rules, keep_loops)) as merged,
    ):
        collector.add_records(merged)
    return collector.finish(relation.num_src, "simplify", attributes.symmetric or None)


def to_undirected(old: Contents) -> Contents:
    relation, collector = old.relation, EdgeCollector(old)
    _require_square(relation, "to_undirected")
    with (
        closing(edge_records(relation, old.edge_fields)) as records,
        closing(pairs.undirected(records, _columns(old), relation.num_dst)) as both_ways,
    ):
        collector.add_records(both_ways)
    return collector.finish(relation.num_src, "to_undirected", symmetric=True)


def with_self_loops(old: Contents, fill: Any) -> Contents:
    relation, attributes = old
    _require_square(relation, "with_self_loops")
    fills, collector = _fills(attributes, fill), EdgeCollector(old)
    has_loop = np.zeros(0, bool)
    with closing(edge_pages(relation, old.edge_fields)) as pages:
        for page in pages:
            extent, ends = page.extent, page.offsets[1:]
            if not extent.resume:
                has_loop = np.zeros(len(extent.rows), bool)
            has_loop[page.columns[page.columns == page.destinations()] - extent.rows.start] = True
            lacking = np.flatnonzero(~has_loop & (not extent.suspend))
            if not extent.suspend:
                collector.end_rows(collector.count + ends + np.cumsum(~has_loop))
            collector.add_edges(
                np.insert(
                    page.columns.astype(np.int64), ends[lacking], lacking + extent.rows.start
                ),
                (
                    np.insert(values, ends[lacking], row[None], 0)
                    for values, row in zip(page.values, fills, strict=True)
                ),
            )
    return collector.finish(relation.num_src, "with_self_loops", attributes.symmetric)


def _columns(old: Contents) -> list[Column]:
    return [(each.shape[1:], each.dtype) for each in old.edge_fields]


def _require_square(relation: Relation, method: str) -> None:
    if relation.num_src != relation.num_dst:
        raise ValueError(
            f"{method} needs one set of nodes, but the graph has {relation.num_src} sources and "
            f"{relation.num_dst} destinations; build it with equal num_src and num_dst"
        )


def _by_name(attributes: Attributes, option: Any) -> Mapping[str, Any]:
    """The entries of an option that is given for each edge field by name."""
    if not isinstance(option, Mapping):
        return {}
    for name in option:
        attributes.edge_field(name)
    return option


def _rules(attributes: Attributes, combine: str | Mapping[str, str]) -> list[str]:
    named = _by_name(attributes, combine)
    default = "sum" if isinstance(combine, Mapping) else combine
    for rule in (default, *named.values()):
        if rule not in RULES:
            raise ValueError(f"combine is 'sum', 'min', 'max' or 'first', not {rule!r}")
    rules = []
    for name, rows in attributes.fields["edge"].items():
        rule = named.get(name, default)
        is_text, is_time = (
            ("edge", name) in attributes.categories,
            ("edge", name) in attributes.times,
        )
        if (is_text and rule != "first") or (is_time and rule == "sum"):
            if name in named:
                raise ValueError(
                    f"{name!r} holds {'texts' if is_text else 'times'}, which have no {rule}"
                )
            rule = "first"
        if category(rows.dtype) == "c" and rule in ("min", "max"):
            raise ValueError(f"{name!r} is complex, and has no {rule}; use 'sum' or 'first' for it")
        rules.append(rule)
    return rules


def _fills(attributes: Attributes, fill: Any) -> list[Array]:
    """A new loop's row of each edge field."""
    named, rows = _by_name(attributes, fill), []
    for name, field in attributes.fields["edge"].items():
        default = 1 if isinstance(fill, Mapping) else fill
        if ("edge", name) in attributes.categories:
            default = -1
        elif ("edge", name) in attributes.times:
            default = MISSING_TIME
        value = np.asarray(named.get(name, default))
        if category(value.dtype) not in ("bifc" if category(field.dtype) == "c" else "bif"):
            raise TypeError(
                f"the fill of {name!r} must be of {field.dtype}, not {value.tolist()!r}"
            )
        with np.errstate(invalid="ignore"):
            row = np.broadcast_to(value, field.shape[1:]).astype(field.dtype)
        if category(field.dtype) in "bi" and (row != value).any():
            raise ValueError(
                f"the {field.dtype} field {name!r} cannot hold the fill {value}; "
                f"give it its own, as in fill={{{name!r}: 1}}"
            )
        rows.append(row)
    return rows
