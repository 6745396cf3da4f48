"""`tiga-inspect`."""

from __future__ import annotations

import argparse
import json
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import tiga as tg
from tiga.cli import survey
from tiga.cli.arguments import add_memory, path_ending_in, row_of
from tiga.cli.plot import plot_degrees
from tiga.cli.survey import Report
from tiga.cli.terminal import printable, say
from tiga.extras import require
from tiga.kernels.toolchain import CompilerError
from tiga.progress import progress_bar
from tiga.storage.budgets import GiB, format_bytes
from tiga.storage.formats.gfg import DegreeStatistics, Store
from tiga.storage.memory.scope import ram_budget

HELP = "describe a .gfg store"

_SHOWN = 20  # of a node's neighbours, and of the values in its row of a field
_IN_BYTES = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
_LARGEST_SCAN = GiB
_LONGEST_ID = 60


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_inspect)
    add = parser.add_argument
    add("path", type=Path, metavar="PATH")
    add("--json", action="store_true", help="print one JSON object")
    add("--verify", action="store_true", help="read everything, and fail at any damage")
    add(
        "--scan",
        action=argparse.BooleanOptionalAction,
        help="read the graph for its out-degrees, loops, duplicates, symmetry, ranges and first "
        f"edges (default: if the store has at most {format_bytes(_LARGEST_SCAN)})",
    )
    add("--node", metavar="ID", help="show a node's degrees, first in-neighbours and fields")
    add(
        "--plot",
        type=path_ending_in(".png", ".svg", ".pdf"),
        metavar="FILE.png",
        help="draw the degree distribution, log-log",
    )
    add_memory(parser)


def _inspect(arguments: argparse.Namespace) -> None:
    if arguments.plot:
        require("matplotlib", "--plot")  # before the work, so that none is lost
    graph = tg.Graph.open(arguments.path)
    store = graph.store
    assert store is not None
    scan = store.bytes_on_disk <= _LARGEST_SCAN if arguments.scan is None else arguments.scan
    row = None if arguments.node is None else row_of(store, arguments.node)
    if arguments.verify:
        with progress_bar("verifying", total=store.bytes_on_disk, **_IN_BYTES) as advance:
            store.verify(advance)
    degrees = store.degrees
    if degrees is None and (arguments.verify or arguments.plot or row is not None):
        degrees = store.scan_degrees()
    report: Report = _summary(store, degrees) | {"verified": arguments.verify, "scanned": False}
    if row is not None:
        report["node"] = _node(graph, store, row)
    with ram_budget(arguments.memory):
        try:
            report |= _scanned(graph, store, report["fields"]) if scan else {}
        except (ValueError, MemoryError, CompilerError) as error:
            if arguments.scan:
                raise
            # The summary is most wanted when something is wrong.
            warnings.warn(f"the graph could not be scanned: {error}", stacklevel=1)
        if arguments.plot:
            plot_degrees(arguments.path, arguments.plot)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _lines(report):
            say(f"{label:<14} {text}".rstrip())


def _summary(store: Store, degrees: DegreeStatistics | None) -> Report:
    return {
        "path": str(store.path),
        "format": store.format,
        "num_src": store.num_src,
        "num_dst": store.num_dst,
        "num_edges": store.num_edges,
        "index_dtype": store.columns.dtype.name,
        "sorted_by_dst": store.sorted_by_dst,
        "ids": store.ids.kind if store.ids else None,
        "in_degree": degrees and _in_degree(store, degrees),
        "fields": [
            {"role": role, "name": name, "shape": list(rows.shape), "dtype": rows.dtype.name}
            | _meaning(store, (role, name))
            for role, fields in store.fields.items()
            for name, rows in fields.items()
        ],
        "symmetric": store.symmetric,
        "transpose": store.transpose is not None,
        "account": store.account,
        "bytes_on_disk": store.bytes_on_disk,
        "checksums": store.has_checksums,
    }


def _in_degree(store: Store, degrees: DegreeStatistics) -> Report:
    return degrees._asdict() | {"mean": store.num_edges / max(store.num_dst, 1)}


def _meaning(store: Store, key: tuple[str, str]) -> Report:
    if key in store.categories:
        return {"categories": len(store.categories[key])}
    return {"time": True} if key in store.times else {}


def _scanned(graph: tg.Graph, store: Store, fields: list[Report]) -> Report:
    with progress_bar("scanning", total=graph.num_edges, unit=" edges", unit_scale=True) as advance:
        topology = survey.topology(graph, advance)
    return topology | {
        "scanned": True,
        "in_degree": _in_degree(store, store.degrees or store.scan_degrees()),
        "fields": [each | survey.field_range(graph, each["role"], each["name"]) for each in fields],
        "first_edges": survey.first_edges(graph),
    }


def _node(graph: tg.Graph, store: Store, row: int) -> Report:
    # In a rectangular graph the number may be that of a source only, or of a destination only.
    begin, end = store.offsets.rows(row, row + 2).tolist() if row < store.num_dst else (0, 0)
    neighbours, out_degree = store.columns.rows(begin, min(end, begin + _SHOWN)), 0
    with progress_bar("counting out-edges", total=store.columns.nbytes, **_IN_BYTES) as advance:
        for columns in store.scan_columns():
            out_degree += int(np.count_nonzero(columns == row))
            advance(columns.nbytes)
    return {
        "id": graph.ids_of(row).tolist(),
        "row": row,
        "in_degree": end - begin,
        "out_degree": out_degree,
        "first_in_neighbours": graph.ids_of(neighbours).tolist(),
        "fields": [
            {
                "role": role,
                "name": name,
                "size": rows.row_size,
                "first_values": survey.first_values(graph, role, name, row, _SHOWN),
            }
            for role in ("node", "src", "dst")
            for name, rows in store.fields[role].items()
            if row < rows.shape[0]
        ],
    }


def _lines(report: Report) -> Iterator[tuple[str, str]]:
    yield "store", report["path"]
    yield "format", report["format"]
    if report["num_src"] == report["num_dst"]:
        yield "nodes", f"{report['num_dst']:,}"
    else:
        yield "sources", f"{report['num_src']:,}"
        yield "destinations", f"{report['num_dst']:,}"
    yield "edges", f"{report['num_edges']:,}"
    yield "ids", f"{report['ids']}s" if report["ids"] else "row numbers"
    for side in ("in", "out"):
        if degrees := report.get(f"{side}_degree"):
            spread = "min {min:,}, mean {mean:,.2f}, max {max:,}; {empty_rows:,}"
            yield f"{side}-degree", f"{spread.format_map(degrees)} with no {side}-edge"
    if report["scanned"]:
        yield "loops", f"{report['loops']:,}"
        yield "duplicates", f"{report['duplicates']:,}"
    if report["symmetric"] is not None:
        yield "symmetric", "yes" if report["symmetric"] else "no"
    if report["transpose"]:
        yield "transpose", "stored"
    for field in report["fields"]:
        yield f"{field['role']} field", "; ".join(_field_facts(field))
    for index, edge in enumerate(report.get("first_edges", [])):
        ends = (_shortened(edge[end]) for end in ("source", "target"))
        values = (f"  {name}={_shortened(value)}" for name, value in edge["fields"].items())
        yield "" if index else "first edges", " -> ".join(ends) + "".join(values)
    if not report["scanned"]:
        missing = "degrees" if report["in_degree"] is None else "out-degrees"
        yield "not read", f"--scan adds {missing}, loops, duplicates, ranges and a few edges"
    yield "on disk", f"{format_bytes(report['bytes_on_disk'])} ({report['bytes_on_disk']:,} bytes)"
    if isinstance(report["account"], dict) and (lines := report["account"].get("lines")):
        yield "imported", ""
        yield from ((f"  {label}", text) for label, text in lines)
    if report["verified"]:
        checksums = "and so are the checksums" if report["checksums"] else "but it has no checksums"
        yield "verified", f"ok: its structure is sound, {checksums}"
    if node := report.get("node"):
        yield "node", f"{node['id']} (row {node['row']})"
        yield "  in-degree", f"{node['in_degree']:,}"
        yield "  out-degree", f"{node['out_degree']:,}"
        yield "  edges from", _listed(node["first_in_neighbours"], node["in_degree"])
        for field in node["fields"]:
            yield (
                f"  {field['role']}.{field['name']}",
                _listed(field["first_values"], field["size"]),
            )


def _field_facts(field: Report) -> Iterator[str]:
    yield "{name}: {dtype} {shape}".format_map(field)
    if "categories" in field:
        yield f"codes of {field['categories']:,} texts"
    if field.get("min") is not None:
        yield "magnitudes " * field["dtype"].startswith(
            "complex"
        ) + "from {min} to {max}".format_map(field)
    if field.get("missing"):
        yield f"{field['missing']:,} missing"


def _shortened(value: object) -> str:
    text = str(value)
    return text if len(text) <= _LONGEST_ID else text[: _LONGEST_ID - 3] + "..."


def _listed(first: list[object], total: int) -> str:
    more = f" and {total - len(first):,} more" if total > len(first) else ""
    return ", ".join(map(printable, first)) + more or "none"
