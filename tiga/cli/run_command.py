"""`tiga run`."""

from __future__ import annotations

import argparse
import sys
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import tiga as tg
from tiga.algorithms.degrees import DIRECTIONS
from tiga.cli.algorithms import ALGORITHMS, Algorithm, Steps
from tiga.cli.arguments import UsageError, add_memory, count, number_up_to, path_ending_in, row_of
from tiga.cli.results import SUFFIXES, Result, ids_of, result_writer
from tiga.cli.terminal import say
from tiga.progress import progress_bar
from tiga.storage.memory.scope import ram_budget

HELP = "run an algorithm on a .gfg store"

_DEFAULT_TOP = 10
_OPTIONS: dict[str, tuple[str, dict[str, Any]]] = {
    "source": ("the node to start from", {"metavar": "ID"}),
    "weight": (
        "the edge field that has the weights, by default 'weight'; only sssp uses one unasked",
        {"metavar": "FIELD", "nargs": "?", "const": "weight"},
    ),
    "personalize": (
        "the nodes at which the walk restarts (default: all)",
        {"metavar": "ID", "nargs": "+", "action": "extend"},
    ),
    "damping": (
        "the chance that the walk goes on (default: 0.85)",
        {"metavar": "P", "type": number_up_to(1)},
    ),
    "tolerance": (
        "stop once the ranks change by less, in sum (default: 1e-6)",
        {"metavar": "X", "type": number_up_to()},
    ),
    "iterations": (
        "run this many (default: until the ranks converge; 10 for cdlp)",
        {"metavar": "N", "type": count},
    ),
    "max_iterations": ("stop after this many, converged or not", {"metavar": "N", "type": count}),
    "dtype": ("the type of the ranks (default: float32)", {"choices": ("float32", "float64")}),
    "resolution": (
        "a higher one gives smaller communities (default: 1)",
        {"metavar": "X", "type": number_up_to()},
    ),
    "seed": ("for its random choices (default: 0)", {"metavar": "N", "type": count}),
    "direction": (
        "which edges count (default: both, but an undirected edge once)",
        {"choices": DIRECTIONS},
    ),
}


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(command=_run)
    add = parser.add_argument
    titles = "; ".join(f"{name}: {each.title}" for name, each in ALGORITHMS.items())
    add("algorithm", choices=ALGORITHMS, metavar="ALGORITHM", help=titles)
    add("graph", type=Path, metavar="GRAPH.gfg")
    add(
        "--top",
        type=count,
        metavar="K",
        help="print the K highest values, nearest nodes, or largest components or communities "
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
    group = parser.add_argument_group("options of the algorithms")
    for option, (text, how) in _OPTIONS.items():
        group.add_argument(_flag(option), help=f"{_takers(option)}: {text}", **how)


def _flag(option: str) -> str:
    return "--" + option.replace("_", "-")


def _takers(option: str) -> str:
    *others, last = (name for name, each in ALGORITHMS.items() if option in each.options)
    return f"{', '.join(others)} and {last}" if others else last


def _run(arguments: argparse.Namespace) -> None:
    name, top, options = arguments.algorithm, arguments.top, _checked_options(arguments)
    algorithm = ALGORITHMS[name]
    if top is None:
        top = 0 if arguments.out else _DEFAULT_TOP
    with ram_budget(arguments.memory), ExitStack() as stack:
        graph = tg.Graph.open(arguments.graph)
        options = _for_the_library(graph, options)
        write = arguments.out and stack.enter_context(result_writer(arguments.out))
        with progress_bar(name, unit=" steps") as advance:
            values, remark = algorithm.compute(graph, Steps(advance), **options)
        result = Result(graph, values, values_are_rows=algorithm.gives_labels)
        if write:
            write(result)
        stack.close()  # the file is in place even if nobody reads what follows
        facts = [*_reading(algorithm, graph, options.get("weight")), remark]
        say(f"{name}: {algorithm.title}, {', '.join(filter(None, facts))}", file=sys.stderr)
        if top:
            _print_top(algorithm, result, min(top, graph.num_dst))


def _checked_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Those that were given. The library has the defaults of the rest."""
    name, taken = arguments.algorithm, ALGORITHMS[arguments.algorithm].options
    given = {key: value for key in _OPTIONS if (value := getattr(arguments, key)) is not None}
    for option in given:
        if option not in taken:
            raise UsageError(f"{_flag(option)} is for {_takers(option)}, not for {name}")
        if option in ("tolerance", "max_iterations") and "iterations" in given:
            raise UsageError(f"--iterations runs exactly that many; drop it, or {_flag(option)}")
    if "source" in taken and "source" not in given:
        raise UsageError(f"{name} needs --source ID, the node to start from")
    return {"weight": "weight"} | given if name == "sssp" else given


def _for_the_library(graph: tg.Graph, options: dict[str, Any]) -> dict[str, Any]:
    store, options = graph.store, dict(options)
    assert store is not None
    if "source" in options:
        options["source"] = row_of(store, options["source"])
    if "personalize" in options:
        rows = [row_of(store, text) for text in options["personalize"]]
        options["personalize"] = graph.ids_of(rows).tolist()
    if "dtype" in options:
        options["dtype"] = getattr(tg, options["dtype"])
    return options


def _reading(algorithm: Algorithm, graph: tg.Graph, weight: str | None) -> tuple[str, str]:
    """What was made of the edges' weights and of their directions."""
    weights = "unweighted" if weight is None else f"weighted by {weight!r}"
    if weight is None and "weight" in algorithm.options and "weight" in graph.fields("edge"):
        weights += " (--weight would use the stored weights)"
    if graph.attributes.symmetric:
        return weights, "undirected"
    return weights, "directed" if algorithm.sees_directions else "edges taken as undirected"


def _print_top(algorithm: Algorithm, result: Result, top: int) -> None:
    if sys.stdout.isatty():
        say(*algorithm.heading)
    if top:
        rows, values = algorithm.ranking(result.values, top)
        for node, value in zip(ids_of(result.graph, rows), values, strict=True):
            say(node, value)
