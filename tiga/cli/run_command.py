"""`tiga run`."""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

import tiga as tg
from tiga.cli.arguments import UsageError, add_memory, count, path_ending_in, row_of
from tiga.cli.rankings import highest, largest_components, nearest
from tiga.cli.results import SUFFIXES, Result, ids_of, result_writer
from tiga.cli.terminal import say
from tiga.progress import progress_bar
from tiga.storage.memory.scope import ram_budget

HELP = "run an algorithm on a .gfg store"

_DEFAULT_TOP = 10
_RANKINGS = {
    "pagerank": (highest, ("id", "rank")),
    "components": (largest_components, ("component", "nodes")),
    "bfs": (nearest, ("id", "hops")),
    "sssp": (nearest, ("id", "distance")),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_run)
    add = parser.add_argument
    add("algorithm", choices=_RANKINGS)
    add("graph", type=Path, metavar="GRAPH.gfg")
    add("--source", metavar="ID", help="the node that bfs and sssp start from")
    add(
        "--top",
        type=count,
        metavar="K",
        help="print the K highest ranks, nearest nodes or largest components "
        f"(default: {_DEFAULT_TOP}, or none with --out)",
    )
    add(
        "--out",
        type=path_ending_in(*SUFFIXES),
        metavar="FILE",
        help="write every node's value, replacing FILE: .csv or .parquet with the ids, "
        "or .npy in ascending order of id",
    )
    add_memory(parser)


def _run(arguments: argparse.Namespace) -> None:
    name, top = arguments.algorithm, arguments.top
    if name in ("bfs", "sssp") and arguments.source is None:
        raise UsageError(f"{name} needs --source ID, the node to start from")
    if name not in ("bfs", "sssp") and arguments.source is not None:
        raise UsageError(f"--source is for bfs and sssp, not for {name}")
    if top is None:
        top = 0 if arguments.out else _DEFAULT_TOP
    with ram_budget(arguments.memory), ExitStack() as stack:
        graph = tg.Graph.open(arguments.graph)
        store = graph.store
        assert store is not None
        source = 0 if arguments.source is None else row_of(store, arguments.source)
        write = arguments.out and stack.enter_context(result_writer(arguments.out))
        with progress_bar(name, unit=" passes") as advance:
            values = _compute(name, graph, source, advance)
        result = Result(graph, values, values_are_rows=name == "components")
        if write:
            write(result)
        stack.close()  # the file is in place even if nobody reads what follows
        if top:
            _print_top(name, result, min(top, store.num_dst))


def _compute(name: str, graph: tg.Graph, source: int, advance: Callable[[], object]) -> tg.Tensor:
    def progress() -> None:
        advance()

    if name == "pagerank":
        return tg.algorithms.pagerank(graph, progress=progress)
    if name == "components":
        return tg.algorithms.connected_components(graph, progress=progress)
    search = tg.algorithms.bfs if name == "bfs" else tg.algorithms.shortest_paths
    return search(graph, source, progress=progress)


def _print_top(name: str, result: Result, top: int) -> None:
    ranking, heading = _RANKINGS[name]
    if sys.stdout.isatty():
        say(*heading)
    if top:
        rows, values = ranking(result.values, top)
        for node, value in zip(ids_of(result.graph, rows), values, strict=True):
            say(node, value)
