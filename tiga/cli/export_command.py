"""`tiga export`."""

from __future__ import annotations

import argparse
from pathlib import Path

import tiga as tg
from tiga.cli.arguments import add_memory, path_ending_in
from tiga.cli.terminal import say
from tiga.graphs.exporting.edges import EDGE_SUFFIXES
from tiga.graphs.exporting.files import TABLE_SUFFIXES
from tiga.progress import progress_bar
from tiga.storage.memory.scope import ram_budget

HELP = "write the edges of a .gfg store as a table or a matrix"


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_export)
    add = parser.add_argument
    add("graph", type=Path, metavar="GRAPH.gfg")
    add(
        "file",
        type=path_ending_in(*EDGE_SUFFIXES),
        metavar="FILE",
        help=".parquet or .csv, with source, target and the edge fields; or .mtx",
    )
    add(
        "--fields",
        type=lambda text: text.split(",") if text else [],
        metavar="A,B",
        help="the edge fields to write (default: all)",
    )
    add(
        "--nodes",
        type=path_ending_in(*TABLE_SUFFIXES),
        metavar="FILE",
        help="also write a table of every node's id and fields",
    )
    add("--overwrite", action="store_true", help="replace files that exist")
    add(
        "--no-escape",
        dest="escape",
        action="store_false",
        help="in a CSV file, leave texts such as =1+1 as they are, though a spreadsheet runs them",
    )
    add_memory(parser)


def _export(arguments: argparse.Namespace) -> None:
    graph = tg.Graph.open(arguments.graph)
    with (
        ram_budget(arguments.memory),
        progress_bar("writing", total=graph.num_edges, unit=" edges", unit_scale=True) as advance,
    ):
        tg.export_edges(
            graph,
            arguments.file,
            fields=arguments.fields,
            nodes=arguments.nodes,
            overwrite=arguments.overwrite,
            escape=arguments.escape,
            progress=advance,
        )
    is_matrix = arguments.file.suffix.lower() == ".mtx"
    names = "; nodes are numbered from 1, in the order of their ids" * is_matrix
    say(f"{arguments.file}: {graph.num_edges:,} edges{names if graph.attributes.ids else ''}")
