"""`tiga import`."""

from __future__ import annotations

import argparse
import csv
from pathlib import Path

import tiga as tg
from tiga.cli.arguments import add_memory, count
from tiga.cli.terminal import say
from tiga.dtypes import DTYPES
from tiga.graphs.importing.request import FORMATS, Wanted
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
        help="a file of edges, a folder of parts, a store to add to, or - for standard input",
    )
    add("graph", type=Path, metavar="GRAPH.gfg", help="the store to write")
    add_memory(parser)
    add("--overwrite", action="store_true", help="replace the store if it exists")
    add("--nodes", type=Path, metavar="FILE", help="a list or a table of nodes")
    add(
        "--undirected",
        action=either_way,
        help="give each edge its reverse, unless that is listed (default: as the file says)",
    )
    add("--simple", action="store_true", help="drop loops, and add up the edges of each pair")
    add("--bipartite", action="store_true", help="keep the two columns' ids apart by a prefix")
    add("--reverse", action="store_true", help="turn every edge around")
    add(
        "--relabel",
        action=either_way,
        help="number the ids that occur, or take ids as row numbers "
        "(default: number them in tables)",
    )
    add("--num-nodes", type=count, metavar="N", help="the node count, when ids are row numbers")
    add(
        "--columns",
        type=_columns,
        metavar="SRC,DST[,WEIGHT]",
        help="the columns to read, by name or by position from 0",
    )
    for table in ("edge", "node"):
        add(
            f"--{table}-columns",
            type=_wanted,
            metavar="NAME,...",
            help=f"the columns of the {table}s' table to store as fields, or all",
        )
    add("--node-id", type=_column, metavar="COLUMN", help="the column of --nodes that has the ids")
    add(
        "--node-fields",
        type=_named_file,
        action="append",
        metavar="NAME=FILE",
        help="a field from a file that has one row for each row number; may be repeated",
    )
    add("--format", choices=FORMATS, help="what the sources are (default: detect)")
    add(
        "--missing",
        type=_names,
        metavar="TEXT,...",
        help="what stands for no value, or '' for nothing (default: NULL, NA and the like)",
    )
    add("--header", action=either_way, help="whether the first row is a header (default: detect)")
    add(
        "--weight-dtype",
        choices=DTYPES,
        default="float64",
        metavar="DTYPE",
        help="the type of the stored weights (default: float64)",
    )
    add(
        "--both-directions",
        action=either_way,
        help="also store the edges by source, so that no later job has to sort them "
        "(default: if a source is a store that has them)",
    )
    add("--progress", action=either_way, help="show progress bars (default: on a terminal)")


def _names(text: str) -> list[str]:
    """Separated by commas. One that has a comma is in quotes."""
    return [name.strip() for name in next(csv.reader([text], skipinitialspace=True), [])]


def _column(name: str) -> int | str:
    return int(name) if name.isdecimal() else name


def _columns(text: str) -> list[int | str]:
    if len(names := _names(text)) not in (2, 3) or not all(names):
        raise argparse.ArgumentTypeError(f"{text!r} is not two or three columns, such as from,to")
    return [*map(_column, names)]


def _wanted(text: str) -> Wanted:
    return "all" if text == "all" else _names(text)


def _named_file(text: str) -> tuple[str, Path]:
    name, _, path = text.partition("=")
    if not name or not path:
        raise argparse.ArgumentTypeError(f"{text!r} is not a name and a file, such as x=feat.csv")
    return name, Path(path)


def _import(arguments: argparse.Namespace) -> None:
    graph = tg.import_edges(
        arguments.sources,
        arguments.graph,
        nodes=arguments.nodes,
        undirected=arguments.undirected,
        reverse=arguments.reverse,
        simple=arguments.simple,
        bipartite=arguments.bipartite,
        relabel=arguments.relabel,
        num_nodes=arguments.num_nodes,
        columns=arguments.columns,
        edge_columns=arguments.edge_columns,
        node_columns=arguments.node_columns,
        node_id=arguments.node_id,
        node_fields=dict(arguments.node_fields or ()),
        header=arguments.header,
        format=arguments.format,
        missing=arguments.missing,
        weight_dtype=DTYPES[arguments.weight_dtype],
        both_directions=arguments.both_directions,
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
    both = ", in both directions" if store.transpose else ""
    say(f"{arguments.graph}: {nodes}, {store.num_edges:,} edges, {size} on disk{both}")
    width = max(len(label) for label, _ in store.account["lines"])
    for label, text in store.account["lines"]:
        say(f"  {label:{width}}  {text}")
