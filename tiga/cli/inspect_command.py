"""`tiga-inspect`. With no option that reads the data, it needs only the manifest."""

from __future__ import annotations

import argparse
import json
import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tiga.cli.arguments import add_memory, path_ending_in, row_of
from tiga.cli.plot import plot_degrees
from tiga.cli.terminal import printable, progress_bar, say
from tiga.dtypes import Array
from tiga.extras import require
from tiga.storage.budgets import format_bytes
from tiga.storage.formats.gfg import DegreeStatistics, Store
from tiga.storage.memory.scope import ram_budget
from tiga.storage.rows import RowSource

HELP = "describe a .gfg store"

_SHOWN = 20  # of a node's neighbours, and of the values in its row of a field
_IN_BYTES = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}

Report = dict[str, Any]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_inspect)
    add = parser.add_argument
    add("path", type=Path, metavar="PATH")
    add("--json", action="store_true", help="print one JSON object")
    add("--verify", action="store_true", help="read everything, and fail at any damage")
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
    store = Store(arguments.path)
    row = None if arguments.node is None else row_of(store, arguments.node)
    if arguments.verify:
        with progress_bar("verifying", total=store.bytes_on_disk, **_IN_BYTES) as advance:
            store.verify(advance)
    degrees = store.degrees
    if degrees is None and (arguments.verify or arguments.plot or row is not None):
        degrees = store.scan_degrees()
    report = _summary(store, degrees) | {"verified": arguments.verify}
    if row is not None:
        report["node"] = _node(store, row)
    if arguments.plot:
        with ram_budget(arguments.memory):
            plot_degrees(arguments.path, arguments.plot)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        for label, text in _lines(report):
            say(f"{label:<14} {text}")


def _summary(store: Store, degrees: DegreeStatistics | None) -> Report:
    mean = store.num_edges / max(store.num_dst, 1)
    return {
        "path": str(store.path),
        "format": store.format,
        "num_src": store.num_src,
        "num_dst": store.num_dst,
        "num_edges": store.num_edges,
        "index_dtype": store.columns.dtype.name,
        "sorted_by_dst": store.sorted_by_dst,
        "ids": store.ids.kind if store.ids else None,
        "in_degree": degrees._asdict() | {"mean": mean} if degrees else None,
        "fields": [
            {"role": role, "name": name, "shape": list(rows.shape), "dtype": rows.dtype.name}
            for role, fields in store.fields.items()
            for name, rows in fields.items()
        ],
        "bytes_on_disk": store.bytes_on_disk,
        "checksums": store.has_checksums,
    }


def _node(store: Store, row: int) -> Report:
    def ids_of(rows: Array) -> Any:
        return (store.ids.ids_of(rows) if store.ids else rows).tolist()

    # In a rectangular graph the number may be that of a source only, or of a destination only.
    begin, end = store.offsets.rows(row, row + 2).tolist() if row < store.num_dst else (0, 0)
    out_degree = 0
    with progress_bar("counting out-edges", total=store.columns.nbytes, **_IN_BYTES) as advance:
        for columns in store.scan_columns():
            out_degree += int(np.count_nonzero(columns == row))
            advance(columns.nbytes)
    return {
        "id": ids_of(np.array(row)),
        "row": row,
        "in_degree": end - begin,
        "out_degree": out_degree,
        "first_in_neighbours": ids_of(store.columns.rows(begin, min(end, begin + _SHOWN))),
        "fields": [
            {"role": role, "name": name, "size": rows.row_size, "first_values": _values(rows, row)}
            for role in ("src", "dst")
            for name, rows in store.fields[role].items()
            if row < rows.shape[0]
        ],
    }


def _values(field: RowSource, row: int) -> list[object]:
    """JSON has no complex, infinite or undefined numbers, so those become text."""
    values = np.empty(min(field.row_size, _SHOWN), field.dtype)
    field.read(row * field.row_size, values)
    if field.dtype.kind not in "fc":
        return list(values.tolist())
    is_real = field.dtype.kind == "f"
    return [float(str(each)) if is_real and math.isfinite(each) else str(each) for each in values]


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
    if degrees := report["in_degree"]:
        spread = "min {min:,}, mean {mean:,.2f}, max {max:,}; {empty_rows:,} with no in-edge"
        yield "in-degree", spread.format_map(degrees)
    else:
        yield "in-degree", "not in this format's manifest; --verify computes it"
    for field in report["fields"]:
        yield f"{field['role']} field", "{name}: {dtype} {shape}".format_map(field)
    yield "on disk", f"{format_bytes(report['bytes_on_disk'])} ({report['bytes_on_disk']:,} bytes)"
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


def _listed(first: list[object], total: int) -> str:
    more = f" and {total - len(first):,} more" if total > len(first) else ""
    return ", ".join(map(printable, first)) + more or "none"
