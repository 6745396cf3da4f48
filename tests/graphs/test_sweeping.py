"""What algorithms' C routines stand on: node arrays, sweeps, and the simple undirected graph."""

import re

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from scipy import sparse

import tiga as tg
from tiga.graphs.sweeping import NodeJob, in_edges, out_edges, simple_undirected
from tiga.kernels.toolchain import routine

NODES = 700
SUMS = """
#include "tiga/graphs/sweeping/page.h"
int64_t sum(page_t *page, int64_t thread, double *sums) {
  int64_t count = 0;
  for (span_t span; take_rows(page, &span);)
    for (int64_t row = span.begin; row < span.end; row++) {
      if (!page->resumes) sums[row] = 0;
      for (int side = 0; side < page->sides; side++) {
        edges_t edges = edges_of(page, side, row);
        for (int64_t at = 0; at < edges.count; at++, count++)
          sums[row] += (side + 1) * edges.columns[at] * (edges.weights ? edges.weights[at] : 1);
      }
    }
  return count;
}
"""
BUDGETS = ["300KiB", "3MiB", "1GiB"]


@pytest.fixture(autouse=True)
def small_pages_are_read_ahead(monkeypatch):
    monkeypatch.setattr("tiga.graphs.sweeping.sweep._SMALLEST_READ_AHEAD", 100_000)


@pytest.fixture(scope="module")
def weighted_sum(tmp_path_factory):
    (path := tmp_path_factory.mktemp("c") / "sums.c").write_text(SUMS)
    return routine(path, "sum")


@pytest.fixture(scope="module")
def edges():
    """With loops, duplicates, isolated nodes, and a hub in each direction."""
    rng = np.random.default_rng(0)
    src, dst = rng.integers(NODES - 20, size=(2, 45_000))
    dst[:20_000], src[15_000:35_000] = 5, 5
    return src, dst, rng.integers(1, 9, len(src)).astype(np.float32)


@pytest.fixture(scope="module")
def stores(edges, tmp_path_factory):
    src, dst, weight = edges
    folder = tmp_path_factory.mktemp("stores")
    chunks = [(src, dst, {"w": weight})]
    tg.import_edges(chunks, folder / "undirected.gfg", num_nodes=NODES, undirected=True)
    graph = tg.import_edges(chunks, folder / "plain.gfg", num_nodes=NODES)
    tg.save(graph, folder / "both_directions.gfg", both_directions=True)
    return folder


@pytest.fixture(params=["in memory", "plain", "both_directions"])
def graph(request, edges, stores):
    if request.param != "in memory":
        return tg.load(stores / f"{request.param}.gfg")
    graph = tg.Graph.from_coo(*edges[:2], num_src=NODES, num_dst=NODES)
    return graph.with_fields(edge={"w": edges[2][graph.edge_order.to_numpy()]})


def matrix_of(relation):
    columns, offsets = relation.columns.whole(), relation.offsets.whole()
    return sparse.csr_array((np.ones(len(columns)), columns, offsets), (NODES, NODES)).toarray()


@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("weight", [None, "w"])
def test_each_sweep_sees_every_edge_once(graph, edges, budget, weight, weighted_sum):
    src, dst, weights = edges
    weights = weights if weight else 1
    expected = np.bincount(dst, src * weights, NODES) + 2 * np.bincount(src, dst * weights, NODES)
    with tg.execution(memory={"ram": budget}) as scope:
        with NodeJob(graph, "sums", node_bytes=8) as job:
            sides = in_edges(graph, weight), out_edges(graph, weight)
            sums, sweep = job.array(np.float64), job.sweep(*sides)
            next(iter(sweep))  # a sweep may be left early
            for _ in range(2):
                sums[:] = np.nan
                assert sweep.run(weighted_sum, sums) == 2 * len(src)
                assert_array_equal(sums, expected)
            result = job.result(sums)
        assert scope.memory.available() == scope.memory.ram.limit
        assert_array_equal(result.to_numpy(), expected)


def test_what_fits_is_read_once(stores, weighted_sum):
    graph = tg.load(stores / "plain.gfg")
    with tg.execution() as scope, NodeJob(graph, "sums", node_bytes=8) as job:
        sums, sweep = job.array(np.float64), job.sweep(in_edges(graph))
        sweep.run(weighted_sum, sums)
        read = scope.traffic.bytes_read
        sweep.run(weighted_sum, sums)
        assert scope.traffic.bytes_read == read > 0


def test_pages_can_be_skipped_and_long_rows_kept_whole(stores):
    graph = tg.load(stores / "plain.gfg")
    with tg.execution(memory={"ram": "250KiB"}), NodeJob(graph, "pages") as job:
        with job.sweep(in_edges(graph)) as sweep:
            parts = [(x.resumes, x.suspends) for x in sweep.pages(lambda rows: 5 in rows)]
        assert parts[0] == (False, True) and parts[-1] == (True, False)
        sweep = job.sweep(in_edges(graph), longest_row=graph.degree_bounds()[1])
        assert not any(page.suspends for page in sweep)


@pytest.mark.parametrize("columns", [[0, 3], [0, -1], [0, 2**32]])
def test_a_column_out_of_range_never_reaches_c(columns):
    graph = tg.Graph.from_csr(np.array([0, 1, 1, 2]), np.array(columns), num_src=3)
    with pytest.raises(ValueError, match="not valid CSR"), NodeJob(graph, "pages") as job:
        list(job.sweep(in_edges(graph)))


def test_the_budget_that_the_error_names_is_enough(graph, weighted_sum):
    def run(budget):
        with tg.execution(memory={"ram": budget}), NodeJob(graph, "sums", node_bytes=8) as job:
            neighbours = simple_undirected(graph)
            return job.sweep(neighbours).run(weighted_sum, job.array(np.float64))

    with pytest.raises(MemoryError, match=r"sums needs .* for 700 nodes") as error:
        run("4KiB")
    assert run(re.search(r"at least (\w+)$", str(error.value))[1]) > 0


@pytest.mark.parametrize("budget", BUDGETS[::2])
@pytest.mark.parametrize("store", ["plain", "both_directions", "undirected"])
def test_the_simple_undirected_graph(stores, edges, store, budget):
    expected = np.zeros((NODES, NODES))
    expected[edges[0], edges[1]] = expected[edges[1], edges[0]] = 1
    np.fill_diagonal(expected, 0)
    graph = tg.load(stores / f"{store}.gfg")
    with tg.execution(memory={"ram": budget}) as scope:
        simple = simple_undirected(graph)
        assert_array_equal(matrix_of(simple.relation), expected)
        assert simple_undirected(graph) is simple
        assert ("sorting edges" in scope.explain()) == (store == "plain")


def test_a_simple_symmetric_graph_is_not_copied_even_if_it_does_not_know(stores, tmp_path):
    graph = tg.load(stores / "undirected.gfg").simplify()
    unaware = tg.import_edges([matrix_of(graph.relation).nonzero()], tmp_path / "g.gfg")
    assert not unaware.attributes.symmetric
    for each in (graph, unaware):
        assert simple_undirected(each).relation is each.relation
