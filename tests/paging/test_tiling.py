"""Narrow sources that outgrow the CPU's cache get tiles, from a graph's second use on."""

import numpy as np
import pytest
from scipy.sparse import csr_array

import tiga as tg
from tests.paging.support import tune
from tiga.paging.topology import tile_cache, tiling

NODES = 3000


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    tune(cache_bytes=1024, cache_block=512, scatter_sample=64)
    tune(shortest_tile_read=1000, largest_page=1000)
    monkeypatch.setattr(tile_cache, "_COUNTED_TOGETHER", 512)
    monkeypatch.setattr(tiling, "_EDGES_PER_THREAD", 64)


@pytest.fixture(scope="module")
def matrix():
    """With empty rows at both ends, and a row that no stripe can hold."""
    random = np.random.default_rng(0)
    degrees = random.integers(0, 20, NODES)
    degrees[:5] = degrees[-5:] = 0
    degrees[700] = 30_000
    columns = random.integers(NODES, size=degrees.sum())
    return csr_array((np.ones(len(columns)), columns, np.r_[0, degrees.cumsum()]), (NODES, NODES))


class Blend(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x * dst.y

    def node(self, dst, aggregate):
        return aggregate + dst.y


def call(program, graph, x, y):
    result = program(graph, {"x": x}, {"y": y})
    return result.sum().item(), result.to_numpy(), program.last_variant.lowering


@pytest.mark.parametrize(("threads", "row_shape"), [("3", ()), ("3", (3,)), ("1", (3,))])
def test_tiles_give_what_csr_gives(matrix, monkeypatch, tmp_path, threads, row_shape):
    monkeypatch.setenv("TIGA_NUM_THREADS", threads)
    monkeypatch.setattr("tiga.kernels.c.runner._WORK_PER_THREAD", 64)
    tg.save(tg.Graph.from_csr(matrix.indptr, matrix.indices), tmp_path / "g.gfg")
    x, y = np.random.default_rng(1).random((2, NODES, *row_shape), np.float32)
    graph, program, expected = tg.load(tmp_path / "g.gfg"), Blend(), (matrix @ x) * y + y
    with tg.execution(memory={"ram": "1MiB"}):
        runs = [call(program, graph, x, y) for _ in range(2)]
        monkeypatch.setenv("TIGA_TENSOR_BACKEND", "native" if row_shape else "python")
        runs.append(call(program, graph, x, y))
    assert [layout for *_, layout in runs] == ["csr", "tile", "tile"]
    assert "1 rows split" in program.explain()
    for total, values, _ in runs:
        np.testing.assert_allclose(values, expected, 1e-6)
        assert total == pytest.approx(expected.sum(), 1e-6)


@pytest.mark.parametrize("stored", [False, True])
@pytest.mark.parametrize("sector", [4096, 64])
def test_pagerank_builds_them_first_and_counts_degrees_from_them(
    matrix, monkeypatch, tmp_path, stored, sector
):
    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    monkeypatch.setattr(tile_cache, "ALIGNMENT", sector)
    graph = tg.Graph.from_csr(matrix.indptr, matrix.indices)
    if stored:
        tg.save(graph, tmp_path / "g.gfg")
        graph = tg.load(tmp_path / "g.gfg")
    degrees, ranks = np.bincount(matrix.indices, minlength=NODES), np.full(NODES, 1 / NODES)
    for _ in range(2):
        spread = matrix @ (ranks / np.maximum(degrees, 1)) + ranks[degrees == 0].sum() / NODES
        ranks = 0.15 / NODES + 0.85 * spread
    monkeypatch.setattr("tiga.graphs.statistics._count", None)
    with tg.execution(memory={"ram": "1MiB" if stored else "64MiB"}):
        np.testing.assert_allclose(tg.algorithms.pagerank(graph, iterations=2), ranks, 1e-5)
        np.testing.assert_array_equal(graph.out_degree(), degrees)
        assert tile_cache.existing(graph.relation).entries.resident != stored
        call(program := Blend(), graph, *np.ones((2, NODES), np.float32))
    assert "side by side" in program.explain()


def test_no_tiles_where_they_would_change_bits_or_not_help(matrix):
    class Fixed(Blend):
        reducer = tg.sum(deterministic=True)

    x = np.ones(NODES, np.float32)
    scattered, band = tg.Graph.from_csr(matrix.indptr, matrix.indices), tg.Graph.stencil((NODES,))
    for program, graph in ((Fixed(), scattered), (Blend(), band)):
        assert {call(program, graph, x, x)[2] for _ in range(3)} == {"csr"}


def test_tiles_never_use_up_the_disk_budget(matrix):
    graph, x = tg.Graph.from_csr(matrix.indptr, matrix.indices), np.ones(NODES, np.float32)
    with tg.execution(memory={"ram": "1MiB", "nvme": "64KiB"}):
        assert {call(Blend(), graph, x, x)[2] for _ in range(3)} == {"csr"}
