"""`tiga import`."""

from __future__ import annotations

import argparse
from pathlib import Path

import tiga as tg
from tiga.cli.arguments import add_memory, count
from tiga.cli.terminal import say
from tiga.dtypes import DTYPES
from tiga.graphs.importing.lines import DECOMPRESSORS
from tiga.graphs.importing.matrix_market import is_banner
from tiga.storage.budgets import format_bytes

HELP = "turn edge files into a .gfg store"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_import)
    add, either_way = parser.add_argument, argparse.BooleanOptionalAction
    add(
        "sources",
        nargs="+",
        type=Path,
        metavar="SOURCE",
        help="a text edge list (plain or compressed), Matrix Market, Parquet, .npy or Zarr",
    )
    add("graph", type=Path, metavar="GRAPH.gfg", help="the store to write")
    add_memory(parser)
    add("--overwrite", action="store_true", help="replace the store if it exists")
    add("--nodes", type=Path, metavar="FILE", help="more ids, one a line: nodes without edges")
    add("--undirected", action="store_true", help="add the reverse of each edge but loops")
    add("--reverse", action="store_true", help="turn every edge around")
    add(
        "--relabel",
        action=either_way,
        help="number the ids that occur, or take ids as row numbers "
        "(default: number them in text and Parquet)",
    )
    add("--num-nodes", type=count, metavar="N", help="the node count, when ids are row numbers")
    add(
        "--columns",
        type=_columns,
        metavar="SRC,DST[,WEIGHT]",
        help="the columns to read, by name or by position from 0",
    )
    add("--header", action=either_way, help="whether the first row is a header (default: detect)")
    add(
        "--weight-dtype",
        choices=DTYPES,
        default="float64",
        metavar="DTYPE",
        help="the type of the stored weights (default: float64)",
    )
    add("--progress", action=either_way, help="show progress bars (default: on a terminal)")


def _columns(text: str) -> tuple[int | str, ...]:
    names = [name.strip() for name in text.split(",")]
    if len(names) not in (2, 3) or not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not two or three columns, such as from,to")
    return tuple(int(name) if name.isdecimal() else name for name in names)


def _import(arguments: argparse.Namespace) -> None:
    graph = tg.import_edges(
        arguments.sources,
        arguments.graph,
        nodes=arguments.nodes,
        undirected=arguments.undirected,
        reverse=arguments.reverse,
        relabel=arguments.relabel,
        num_nodes=arguments.num_nodes,
        columns=arguments.columns,
        header=arguments.header,
        weight_dtype=DTYPES[arguments.weight_dtype],
        memory=arguments.memory,
        overwrite=arguments.overwrite,
        progress=arguments.progress,
    )
    store = graph.store
    assert store is not None
    nodes = f"{store.num_dst:,} nodes"
    if store.num_src != store.num_dst:
        nodes = f"{store.num_src:,} sources, {store.num_dst:,} destinations"
    size = format_bytes(store.bytes_on_disk)
    say(f"{arguments.graph}: {nodes}, {store.num_edges:,} edges, {size} on disk")
    if any(map(_is_matrix_market, arguments.sources)):
        say(f"Matrix Market direction: entry (i, j) is an edge {_direction(arguments)}")


def _is_matrix_market(source: Path) -> bool:
    if ".mtx" in map(str.lower, source.suffixes[-2:]):
        return True
    if not source.is_file():
        return False
    with DECOMPRESSORS.get(source.suffix.lower(), open)(source, "rb") as file:
        return is_banner(file.readline(200))


def _direction(arguments: argparse.Namespace) -> str:
    if arguments.undirected:
        return "both ways"
    if arguments.reverse:
        return "from i to j, as in SciPy's csgraph"
    return "from j to i, so a weighted sum of sources is A @ x; --reverse turns it around"
