"""The algorithms of `tiga run`: their options, what is printed of them, and how each is called."""

from __future__ import annotations

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import tiga as tg
from tiga.algorithms.communities.louvain import find_communities
from tiga.algorithms.communities.propagation import ROUNDS, propagate
from tiga.cli.rankings import Ranking, highest, largest_groups, nearest
from tiga.graphs.importing.account import counted


class Steps:
    """A `progress` function that counts its calls."""

    def __init__(self, advance: Callable[[], object]) -> None:
        self._advance, self.count = advance, 0

    def __call__(self) -> None:
        self.count += 1
        self._advance()


class Outcome(NamedTuple):
    values: tg.Tensor
    remark: str = ""  # for the line that says what was computed


@dataclass(frozen=True)
class Algorithm:
    title: str
    compute: Callable[..., Outcome]  # takes the graph, its `Steps`, and the options by name
    ranking: Ranking
    heading: tuple[str, str]
    options: tuple[str, ...] = ()
    sees_directions: bool = True

    @property
    def gives_labels(self) -> bool:
        return self.ranking is largest_groups


def _plain(function: Callable[..., tg.Tensor]) -> Callable[..., Outcome]:
    return lambda graph, steps, **options: Outcome(function(graph, progress=steps, **options))


def _components(function: Callable[..., tg.Tensor]) -> Callable[..., Outcome]:
    def compute(graph: tg.Graph, steps: Steps) -> Outcome:
        labels = function(graph, progress=steps)
        return Outcome(labels, _found(labels))

    return compute


def _found(labels: tg.Tensor) -> str:
    """How many groups there are, where each is labelled by one of its rows."""
    return f"{(labels == tg.arange(len(labels))).sum().item():,} found"


def _pagerank(graph: tg.Graph, steps: Steps, personalize: Any = None, **options: Any) -> Outcome:
    chosen = personalize and dict.fromkeys(personalize, 1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ranks = tg.algorithms.pagerank(graph, personalization=chosen, progress=steps, **options)
    verdict = f"converged in {counted(steps.count, 'iteration')}"
    for each in caught:
        if "did not converge" in str(each.message):
            verdict = f"NOT {verdict}; raise --max-iterations"
        else:
            warnings.warn(each.message, stacklevel=1)
    if "iterations" in options:
        verdict = f"exactly {counted(steps.count, 'iteration')}, convergence not tested"
    personal = f"personalized to {counted(len(chosen), 'node')}, " if chosen else ""
    return Outcome(ranks, personal + verdict)


def _propagation(graph: tg.Graph, steps: Steps, iterations: int = ROUNDS) -> Outcome:
    labels, settled = propagate(graph, iterations, steps)
    verdict = "converged" if settled else "not converged"
    return Outcome(labels, f"{verdict} in {counted(steps.count, 'iteration')}")


def _louvain(graph: tg.Graph, steps: Steps, **options: Any) -> Outcome:
    labels, modularity = find_communities(graph, progress=steps, **options)
    return Outcome(labels, f"{_found(labels)}, modularity {modularity:.4f}")


def _degree(graph: tg.Graph, _: Steps, **options: Any) -> Outcome:
    default = "" if graph.attributes.symmetric else "both"
    counts = {"in": "in-edges", "out": "out-edges", "both": "in-edges and out-edges", "": ""}
    return Outcome(
        tg.algorithms.degree(graph, **options), counts[options.get("direction", default)]
    )


_PAGERANK_OPTIONS = (
    "weight",
    "personalize",
    "damping",
    "tolerance",
    "iterations",
    "max_iterations",
    "dtype",
)
_COMPONENTS, _COMMUNITIES = ("component", "nodes"), ("community", "nodes")

ALGORITHMS = {
    "pagerank": Algorithm("PageRank", _pagerank, highest, ("id", "rank"), _PAGERANK_OPTIONS),
    "degree": Algorithm("degrees", _degree, highest, ("id", "degree"), ("weight", "direction")),
    "bfs": Algorithm(
        "hops from a node", _plain(tg.algorithms.bfs), nearest, ("id", "hops"), ("source",)
    ),
    "sssp": Algorithm(
        "distances from a node",
        _plain(tg.algorithms.shortest_paths),
        nearest,
        ("id", "distance"),
        ("source", "weight"),
    ),
    "components": Algorithm(
        "weak components",
        _components(tg.algorithms.connected_components),
        largest_groups,
        _COMPONENTS,
        sees_directions=False,
    ),
    "scc": Algorithm(
        "strong components",
        _components(tg.algorithms.strongly_connected_components),
        largest_groups,
        _COMPONENTS,
    ),
    "cdlp": Algorithm(
        "communities by label propagation",
        _propagation,
        largest_groups,
        _COMMUNITIES,
        ("iterations",),
        sees_directions=False,
    ),
    "louvain": Algorithm(
        "communities by the Louvain method",
        _louvain,
        largest_groups,
        _COMMUNITIES,
        ("weight", "resolution", "seed"),
        sees_directions=False,
    ),
    "triangles": Algorithm(
        "triangles through each node",
        _plain(tg.algorithms.triangles),
        highest,
        ("id", "triangles"),
        sees_directions=False,
    ),
    "lcc": Algorithm(
        "local clustering coefficients",
        _plain(tg.algorithms.clustering),
        highest,
        ("id", "clustering"),
    ),
    "kcore": Algorithm(
        "core numbers",
        _plain(tg.algorithms.core_number),
        highest,
        ("id", "core"),
        sees_directions=False,
    ),
}
