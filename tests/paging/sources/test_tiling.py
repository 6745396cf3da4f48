"""Narrow sources that outgrow the CPU's cache get tiles, from a graph's second use on."""

import itertools

import numpy as np
import pytest
import torch
from scipy.sparse import csr_array

import tiga as tg
from tests.paging.support import tune
from tiga.kernels.oracle import unpacked
from tiga.kernels.runner import FRAME
from tiga.paging.topology import packed_tiles, row_order, tile_cache, tiling

NODES = 3000


@pytest.fixture(autouse=True)
def small_cache(monkeypatch):
    tune(cache_bytes=1024, cache_block=512, scatter_sample=64)
    tune(shortest_tile_read=1000, largest_page=1000)
    monkeypatch.setattr(packed_tiles, "_COUNTED_TOGETHER", 512)
    monkeypatch.setattr(tiling, "_EDGES_PER_THREAD", 64)


@pytest.fixture(scope="module", params=["even", "skewed"])
def matrix(request):
    """With empty rows at both ends, a stripe without edges, and a row that no stripe can hold.

    Skewed degrees have the rows sorted, in all stripes but those at the end.
    """
    random = np.random.default_rng(0)
    degrees = random.integers(0, 20, NODES)
    if request.param == "skewed":
        degrees[:2000] = 100 * random.random(2000) ** 10
    degrees[:5] = degrees[2000:2700] = degrees[-5:] = 0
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
    monkeypatch.setattr(packed_tiles, "ALIGNMENT", sector)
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
        stripes = tile_cache.existing(graph.relation).stripes
        assert all(x.packed.resident != stored for x in stripes if x.extent.edges)
        assert not all(x.extent.edges for x in stripes)
        call(program := Blend(), graph, *np.ones((2, NODES), np.float32))
    assert "side by side" in program.explain()


def test_tiles_that_must_come_from_the_disk_are_read_ahead(matrix, monkeypatch):
    depths, read_ahead = set(), packed_tiles.read_ahead
    monkeypatch.setattr(packed_tiles, "read_ahead", lambda *x: depths.add(x[1]) or read_ahead(*x))
    monkeypatch.setattr(tile_cache, "layout_room", lambda _: 0)
    monkeypatch.setattr(packed_tiles.PackedTiles, "part_to_keep", lambda *_: 0.3)
    monkeypatch.setattr("tiga.storage.memory.scratch.is_cached", lambda *_: False)
    graph, program = tg.Graph.from_csr(matrix.indptr, matrix.indices), Blend()
    x, y = np.random.default_rng(1).random((2, NODES), np.float32)
    with tg.execution(memory={"ram": "4MiB"}):
        for _ in range(3):
            np.testing.assert_allclose(call(program, graph, x, y)[1], (matrix @ x) * y + y, 1e-5)
    assert 1 in depths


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


@pytest.mark.parametrize("bits", [0, 13, 16, 17, 20, 24, 25, 28, 32])
@pytest.mark.parametrize("count", [1, FRAME, 5 * FRAME - 7])
def test_any_entries_survive_packing_in_as_many_bits_as_their_gaps_have(bits, count):
    gaps = np.random.default_rng(0).integers(1 << bits, size=count) - 4096
    entries, frames = np.zeros(5 * FRAME, np.uint32), np.empty(6, np.int64)
    entries[:count] = expected = gaps.cumsum().astype(np.uint32)
    packed = packed_tiles.pack(entries, count, np.empty(21 * FRAME, np.uint8), frames)
    spans = itertools.pairwise(np.unique(frames))
    found = np.concatenate([unpacked(packed[start:end]) for start, end in spans])
    np.testing.assert_array_equal(found[:count], expected)
    assert frames[-1] / len(found) <= max(-(-bits // 4), 4) / 2 + 0.02


@pytest.mark.parametrize("row_bits", [17, 19, 20])
def test_starting_the_next_tile_takes_no_more_bits(row_bits):
    random = np.random.default_rng(0)
    rows = np.arange(4 * FRAME) * 500 % (1 << row_bits)
    entries = (rows << 12 | random.integers(4096, size=len(rows))).astype(np.uint32)
    frames = np.empty(5, np.int64)
    packed = packed_tiles.pack(entries, len(entries), np.empty(17 * FRAME, np.uint8), frames)
    found = [unpacked(packed[start:end]) for start, end in itertools.pairwise(frames)]
    np.testing.assert_array_equal(np.concatenate(found), entries)
    assert frames[-1] / len(entries) < 3.02


@pytest.mark.parametrize("is_skewed", [False, True])
def test_a_stripe_is_shorter_where_all_its_rows_are_busy(monkeypatch, is_skewed):
    monkeypatch.setattr(tile_cache, "_MOST_EVEN_ROWS", 128)
    tune(scatter_sample=100)
    random, nodes = np.random.default_rng(0), 1 << 12
    degrees = np.where(np.arange(nodes) % 16, 0, 128) if is_skewed else np.full(nodes, 8)
    offsets = np.r_[0, degrees.cumsum()]
    matrix = csr_array((np.ones(offsets[-1]), random.integers(nodes, size=offsets[-1]), offsets))
    graph = tg.Graph.from_csr(matrix.indptr, matrix.indices, num_src=nodes)
    graph.expect_passes(4)
    assert (tile_cache.existing(graph.relation).rows > 128) == is_skewed
    x, y = random.random((2, nodes), np.float32)
    np.testing.assert_allclose(call(Blend(), graph, x, y)[1], (matrix @ x) * y + y, 1e-5)


def test_rows_far_apart_in_a_tile():
    """The fewer edges a block has, the more bits its entries take."""
    tune(cache_block=1 << 14, scatter_sample=1 << 15, largest_page=1 << 20)
    nodes, random = 1 << 21, np.random.default_rng(0)
    rows = np.sort(random.integers(1 << 16, size=400_000))
    columns = random.integers(nodes, size=len(rows))
    columns[random.random(len(rows)) < (columns / nodes) ** 0.2] %= 1 << 17
    matrix = csr_array((np.ones(len(rows)), (rows, columns)), (1 << 16, nodes)).sign()
    graph = tg.Graph.from_csr(matrix.indptr, matrix.indices, num_src=nodes)
    x, y = random.random(nodes, np.float32), np.ones(1 << 16, np.float32)
    graph.expect_passes(4)
    _, values, layout = call(Blend(), graph, x, y)
    assert layout == "tile"
    np.testing.assert_allclose(values, matrix @ x + 1, 1e-6)
    np.testing.assert_array_equal(graph.out_degree(), matrix.sum(0))
    tiles = tile_cache.existing(graph.relation)
    lengths = np.diff(tiles.tile(0, np.empty(tiles.tables.row_size, np.int64)).frames)
    assert lengths[lengths > 0].min() < 2.6 * FRAME < 3.5 * FRAME < lengths.max()


@pytest.mark.parametrize("backend", ["native", "python"])
@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("reducer", ["sum", "max", "mean"])
def test_skewed_rows_are_sorted_and_keep_their_own_fields(monkeypatch, reducer, threads, backend):
    class Scaled(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return (src.x * dst.scale + dst.shift).astype(tg.float64)

        def node(self, dst, aggregate):
            return tg.where(dst.degree > 0, aggregate, 0) + dst.shift

    monkeypatch.setenv("TIGA_NUM_THREADS", threads)
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", backend)
    monkeypatch.setattr("tiga.kernels.c.runner._WORK_PER_THREAD", 64)
    monkeypatch.setattr(tiling, "_EDGES_PER_THREAD", 16)
    monkeypatch.setattr("tiga.storage.shares.TILE_BUILDERS", lambda _: 0)  # threads share stripes
    random = np.random.default_rng(0)
    degree = (40 * random.random(500) ** 8).astype(np.int64)
    columns, rows = random.integers(600, size=degree.sum()), np.arange(500).repeat(degree)
    x, scale = random.random((600, 3), np.float32), random.random((500, 3), np.float32)
    shift = random.integers(9, size=(500, 1), dtype=np.uint8)
    graph, layer = tg.Graph.from_coo(columns, rows, num_src=600, num_dst=500), Scaled()
    layer.reducer = getattr(tg, reducer)()
    graph.expect_passes(12)
    found = layer(graph, {"x": x}, {"scale": scale, "shift": shift, "degree": degree[:, None]})
    messages, expected = x[columns] * scale[rows] + shift[rows], np.zeros((500, 3))
    (np.maximum if reducer == "max" else np.add).at(expected, rows, messages)
    expected /= np.maximum(degree, 1)[:, None] if reducer == "mean" else 1
    np.testing.assert_allclose(found, expected + shift, 1e-6)
    assert layer.last_variant.lowering == "tile"
    assert all(stripe.is_sorted for stripe in tile_cache.existing(graph.relation).stripes[:-1])


@pytest.mark.parametrize("reducer", ["sum", "max", "mean", "online_softmax"])
def test_gradients_through_sorted_tiles_of_both_directions(monkeypatch, reducer):
    class Gated(tg.MessagePassing):
        def edge(self, src, dst, edge):
            score = (src.x * dst.y).tanh()
            return (score, src.x) if reducer == "online_softmax" else score

    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    random = np.random.default_rng(0)
    ends = [random.permutation(900)[(900 * random.random(20_000) ** 5).astype(int)] for _ in "sd"]
    ends = np.c_[ends, np.tile(np.arange(900), (2, 1))]  # so that no row is empty
    graph, layer = tg.Graph.from_coo(*ends), Gated()
    layer.reducer = getattr(tg, reducer)()
    x, y = (torch.tensor(each, requires_grad=True) for each in random.normal(size=(2, 900)))

    def results(run):
        result = run(graph, {"x": x}, {"y": y})
        return result, *torch.autograd.grad(result.sin().sum(), (x, y))

    expected = results(layer.reference)
    for _ in range(3):
        torch.testing.assert_close(results(layer), expected)
    assert tile_cache.existing(graph.relation).has_sorted_rows


def test_sorting_skewed_rows_saves_bytes_and_even_ones_stay(monkeypatch):
    tune(cache_block=1 << 14, scatter_sample=1 << 15)
    random, nodes = np.random.default_rng(0), 1 << 20

    def tiles_of(degrees):
        offsets = np.r_[0, degrees.cumsum()]
        graph = tg.Graph.from_csr(offsets, random.integers(nodes, size=offsets[-1]), num_src=nodes)
        graph.expect_passes(4)
        tiles = tile_cache.existing(graph.relation)
        return tiles.has_sorted_rows, sum(stripe.packed.nbytes for stripe in tiles.stripes)

    assert not tiles_of(random.poisson(8, 1 << 16))[0]
    is_sorted, nbytes = tiles_of(skewed := (1000 * random.random(1 << 16) ** 60).astype(np.int64))
    monkeypatch.setattr(row_order, "_BUSY_ROWS", 0)
    assert is_sorted and nbytes < 0.9 * tiles_of(skewed)[1]


def test_states_too_wide_for_double_precision(matrix):
    class Mean(tg.MessagePassing):
        reducer = tg.mean()

        def edge(self, src, dst, edge):
            return src.x

    graph, mean = tg.Graph.from_csr(matrix.indptr, matrix.indices), Mean()
    x = np.random.default_rng(0).random((NODES, 4), np.float32)
    with np.errstate(invalid="ignore"):
        expected = matrix @ x / np.diff(matrix.indptr)[:, None]
    graph.expect_passes(16)
    np.testing.assert_allclose(mean(graph, {"x": x}, {}), expected, 1e-5)
    assert mean.last_variant.lowering == "tile"


def test_a_product_on_each_edge(matrix):
    first, second = (np.random.default_rng(0).normal(size=x) for x in ((2, 32), (32, 16)))

    class Layers(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return (np.tanh((src.x * dst.x) @ first) @ second).max(-1)

    graph, layers = tg.Graph.from_csr(matrix.indptr, matrix.indices), Layers()
    x, rows = np.random.default_rng(1).random((NODES, 2)), matrix.tocoo().row
    messages = (np.tanh((x[matrix.indices] * x[rows]) @ first) @ second).max(-1)
    graph.expect_passes(16)
    found = layers(graph, {"x": x}, {"x": x})
    np.testing.assert_allclose(found, np.bincount(rows, messages, NODES))
    assert layers.last_variant.lowering == "tile"


def test_spare_budget_keeps_tiles_and_is_the_first_to_give_way(tmp_path, monkeypatch):
    tune(largest_page=1 << 16)
    monkeypatch.setattr(tile_cache, "_MOST_EDGES_PER_LINE", 300)
    columns = np.random.default_rng(0).integers(NODES, size=200 * NODES)
    matrix = csr_array((np.ones(len(columns)), columns, 200 * np.arange(NODES + 1)))
    tg.save(tg.Graph.from_csr(matrix.indptr, matrix.indices), tmp_path / "g.gfg")
    graph, (x, y) = tg.load(tmp_path / "g.gfg"), np.random.default_rng(1).random((2, NODES))

    def bytes_read():
        before = scope.memory_report()["bytes_read"]
        np.testing.assert_allclose(call(Blend(), graph, x, y)[1], (matrix @ x) * y + y)
        return scope.memory_report()["bytes_read"] - before

    with tg.execution(memory={"ram": "1536KiB"}, eviction="lru", spill_dir=tmp_path) as scope:
        graph.expect_passes(8)
        older = tg.arange(20_000).realize()
        first, _, third, fourth = (bytes_read() for _ in range(4))
        assert 2 * len(columns) < first < 2.5 * len(columns)
        assert 0 < third == fourth < first / 2
        newer = tg.arange(100_000).realize()
        assert older.residency["resident"] and newer.residency["resident"]
        assert bytes_read() > third
        del older, newer
    assert scope.memory_report()["live_bytes"]["ram"] < 100_000


def test_a_source_field_without_columns(matrix):
    class WithEmpty(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x + src.empty.sum(-1)

    graph, layer = tg.Graph.from_csr(matrix.indptr, matrix.indices), WithEmpty()
    fields = {"x": (x := np.arange(NODES, dtype=float)), "empty": np.zeros((NODES, 0))}
    for _ in range(2):
        assert np.array_equal(layer(graph, fields, {}), matrix @ x)
    assert layer.last_variant.lowering == "tile"
