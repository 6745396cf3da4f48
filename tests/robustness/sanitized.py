"""Our C, shipped and generated, under AddressSanitizer and UBSan. `make sanitize` runs this."""

import ctypes
import signal
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.sparse import csgraph

import tiga as tg
from tests.graphs import test_sampling as sampling_tests
from tests.graphs.importing.support import assert_has_edges
from tests.messages.traversing.support import page_small_graphs
from tests.paging import test_row_cache as row_cache_tests
from tests.paging.support import tune
from tests.robustness.fuzzers import fuzz
from tests.robustness.programs import Gather, Weighted
from tests.storage.processes import in_fork
from tests.storage.stores import write_store
from tiga.graphs.sampling import neighborhoods
from tiga.graphs.sampling.sampler import shuffled
from tiga.kernels.toolchain import load_library
from tiga.paging.file_io import io_in_c
from tiga.paging.topology import tile_cache
from tiga.paging.traversal import frontier_pass
from tiga.storage.memory import buffers

libc = ctypes.CDLL(None)


@pytest.fixture(autouse=True)
def guarded_buffers(monkeypatch):
    """ASan guards only what malloc gives, and our buffers are otherwise padded or mapped."""

    def fresh_bytes(nbytes):
        address = ctypes.c_void_p()
        assert libc.posix_memalign(ctypes.byref(address), 64, ctypes.c_size_t(nbytes)) == 0
        memory = (ctypes.c_uint8 * nbytes).from_address(address.value)
        weakref.finalize(memory, libc.free, address).atexit = False
        return np.frombuffer(memory, np.uint8)

    monkeypatch.setattr(buffers, "fresh_bytes", fresh_bytes)
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")


@pytest.mark.parametrize("mistake", ["bytes[n]", "1 << n"])
def test_the_sanitizers_are_watching(mistake, capfd):
    function = load_library(f"int f(char *bytes, int n) {{ return {mistake}; }}").handle.f
    buffer = buffers.fresh_bytes(1 << 16)
    code = in_fork(lambda: function(ctypes.c_void_p(buffer.ctypes.data), len(buffer)))
    assert code in (1, -signal.SIGABRT)
    report = capfd.readouterr().err
    assert "heap-buffer-overflow" in report or "shift exponent" in report


@pytest.mark.parametrize(("name", "count"), [("scanner", 1000), ("matrix_market", 20)])
def test_the_scanner(name, count):
    assert fuzz(name, range(count))[1]


@pytest.mark.parametrize("memory", ["1MiB", "64MiB"], ids=["in runs", "at once"])
@pytest.mark.parametrize(
    "name",
    [np.asarray, lambda ids: ids << 50, lambda ids: ids.astype("U4")],
    ids=["dense", "sparse", "text"],
)
def test_relabelling_and_the_sort(name, memory, tmp_path):
    rng = np.random.default_rng(0)
    src, dst = name(rng.integers(-999, 999, (2, 70_001)))
    fields = {"w": rng.random((len(src), 3), np.float32)}
    graph = tg.import_edges([(src, dst, fields)], tmp_path / "g.gfg", relabel=True, memory=memory)
    assert_has_edges(graph.store, src, dst, **fields)


@pytest.fixture(scope="module")
def graph(tmp_path_factory):
    """It has empty rows, and a row that a small budget splits."""
    src, dst = np.random.default_rng(0).integers(0, 9001, (2, 50_000))
    dst[::2] = 7
    path = tmp_path_factory.mktemp("graph") / "g.gfg"
    return tg.import_edges([(src, dst)], path, num_nodes=9001)


def assert_equals_the_oracle(compute, monkeypatch):
    results = []
    for backend in ("native", "python"):
        monkeypatch.setenv("TIGA_TENSOR_BACKEND", backend)
        results.append(compute().to_numpy())
    assert_allclose(*results, rtol=1e-4, atol=1e-4)


def values(*shape, dtype=np.float32):
    return np.random.default_rng(1).random(shape).astype(dtype)


@pytest.mark.parametrize(
    ("reducer", "width", "budget"),
    [(tg.sum(), 1, "256KiB"), (tg.max(), 19, "512KiB"), (tg.mean(), 16, "64MiB")],
)
def test_kernels_over_a_store(graph, reducer, width, budget, tmp_path):
    x = values(graph.num_src, width)
    stored = tg.open_array(tg.from_numpy(x).save(tmp_path / "x.npy"))
    with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path):
        found = Gather(reducer)(graph=graph, src={"x": stored}, dst={}).to_numpy()
    offsets, messages = graph.store.offsets.whole(), x[graph.store.columns.whole()]
    reduce = getattr(np, reducer.name)
    for row in np.flatnonzero(np.diff(offsets[:20])):
        assert_allclose(found[row], reduce(messages[offsets[row] : offsets[row + 1]], 0), 1e-4)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize(
    "strategy", ["shuffled sources", "column panels", "only the sources in use"]
)
def test_sources_that_do_not_fit(graph, strategy, dtype):
    offsets, columns = graph.store.offsets.whole(), graph.store.columns.whole().astype(dtype)
    call = tg.Graph.from_csr(offsets.astype(dtype), columns), {"x": values(graph.num_src, 5)}, {}
    expected = Gather(tg.sum())(*call).to_numpy()
    tune(strategy=strategy, widest_panel=2)
    with tg.execution(memory={"ram": "256KiB"}):
        assert_array_equal((layer := Gather(tg.sum()))(*call).to_numpy(), expected)
    assert f"plan: {strategy}" in layer.explain()


def test_cached_tiles_side_by_side(graph, monkeypatch):
    tune(cache_bytes=1024, cache_block=512, scatter_sample=64)
    tune(shortest_tile_read=1000, largest_page=1000)
    monkeypatch.setattr(tile_cache, "layout_room", lambda _: 0)
    expected = tg.algorithms.pagerank(tg.Graph.from_csr(*graph.resolve_csr()), iterations=1)
    tile_cache.expect_passes((tiled := tg.load(graph.store.path)).relation, 4)
    assert tile_cache.existing(tiled.relation)
    assert_allclose(tg.algorithms.pagerank(tiled, iterations=1), expected, 1e-5)


@pytest.mark.parametrize("skew", [1, 8])
def test_packed_tiles_of_every_width(skew):
    tune(cache_bytes=1024)
    nodes, random = 1 << 21, np.random.default_rng(0)
    rows, columns = random.integers([[1 << 16], [nodes]], size=(2, 400_000))
    rows = random.permutation(1 << 16)[((rows / (1 << 16)) ** skew * (1 << 16)).astype(int)]
    columns[random.random(len(rows)) < (columns / nodes) ** 0.2] %= 1 << 17
    graph, x = tg.Graph.from_coo(columns, rows, num_src=nodes), random.random(nodes, np.float32)
    graph.expect_passes(4)
    assert tile_cache.existing(graph.relation).has_sorted_rows == (skew > 1)
    found = Gather(tg.sum())(graph=graph, src={"x": x}, dst={})
    assert_allclose(found, np.bincount(rows, x[columns]), 1e-5)
    assert_allclose(graph.out_degree(), np.bincount(columns, minlength=nodes))


def test_a_loop_on_kept_offsets_and_in_place(graph, monkeypatch):
    def step(x):
        y = Gather(tg.mean())(graph=graph, src={"x": x}, dst={}, page_rows=3001)
        return x + y / y.sum()

    def loop():
        with tg.execution(memory={"ram": "64MiB"}):
            return tg.repeat(tg.from_numpy(values(graph.num_src)), step, iterations=4).realize()

    assert_equals_the_oracle(loop, monkeypatch)


def test_exporting_numbers_and_texts(tmp_path):
    bits = np.random.default_rng(0).integers(2**64, size=3000, dtype=np.uint64)
    ids = sorted(['"', "-1e", "=", "é\u3000", '"' * 50, "-."], key=str.encode)
    graph = tg.load(write_store(tmp_path / "g.gfg", [0] * 6 + [3000], bits % 6, ids=ids))
    fields = {"a": bits.view("f8"), "b": bits.view("f4")[::2], "c": bits.view("i8")}
    with pytest.warns(UserWarning, match="Parquet is exact"):
        tg.export_edges(graph.with_fields(edge=fields), tmp_path / "e.csv")
    assert (tmp_path / "e.csv").read_bytes().count(b"\n") == 3001


def test_a_long_checked_read(tmp_path):
    columns = np.arange(300_001, dtype=np.int32)
    tg.save(
        tg.Graph.from_csr(np.array([0, len(columns)], np.int32), columns, num_src=len(columns)),
        tmp_path / "g.gfg",
    )
    with io_in_c():
        found = tg.load(tmp_path / "g.gfg").store.columns.rows(5, 250_000)
    assert_array_equal(found, columns[5:250_000])


def test_a_gradient(graph):
    x = tg.tensor(values(graph.num_src, 3), requires_grad=True)
    w = tg.tensor(values(graph.num_edges, 1), requires_grad=True)
    loss = Weighted()(graph=graph, src={"x": x}, dst={}, edge={"w": w}).sum()
    by_x, by_w = (each.to_numpy() for each in tg.autograd.grad(loss, [x, w]))
    sources = graph.store.columns.whole()
    assert_allclose(by_x[:, 2], np.bincount(sources, w.to_numpy()[:, 0], graph.num_src), 1e-4)
    assert_allclose(by_w[:, 0], x.to_numpy().sum(1)[sources], 1e-4)


def test_attention_over_a_band(monkeypatch):
    class Attention(tg.MessagePassing):
        reducer = tg.online_softmax()

        def edge(self, src, dst, edge):
            return self.reducer((src.x * dst.x).sum(-1), src.x)

    x = tg.from_numpy(values(71, 5))
    band = tg.Graph.triangular(71)
    assert_equals_the_oracle(lambda: Attention()(graph=band, ndata={"x": x}), monkeypatch)


@pytest.mark.parametrize("reducer", [tg.max(), tg.sum()], ids=["sparse", "dense"])
def test_products_on_blocks_of_edges(reducer, monkeypatch):
    class Layer(tg.MessagePassing):
        def edge(self, src, dst, edge, weight):
            return ((src.x * dst.x) @ weight).sin()

    def gradients():
        x, weight = (tg.tensor(values(*n) - 0.5, requires_grad=True) for n in [(50, 7), (7, 67)])
        found = tg.autograd.grad(layer(graph, ndata={"x": x}, weight=weight).sum(), [x, weight])
        return tg.concat([each.reshape(-1) for each in found])

    graph, layer = (
        tg.Graph.from_coo(*np.random.default_rng(0).integers(50, size=(2, 1201))),
        Layer(),
    )
    layer.reducer = reducer
    assert_equals_the_oracle(gradients, monkeypatch)


def test_tensor_kernels(monkeypatch):
    x = tg.from_numpy(values(1001, 7))
    assert_equals_the_oracle(lambda: (x.exp() / x.sum(0)).tanh().max(1), monkeypatch)


def test_components_and_degrees(graph):
    labels = tg.algorithms.connected_components(graph).to_numpy()
    sources = graph.store.columns.whole()
    assert_array_equal(labels[sources], np.repeat(labels, graph.in_degree().to_numpy()))
    assert_array_equal(graph.out_degree().to_numpy(), np.bincount(sources, minlength=9001))


@pytest.mark.parametrize(("budget", "threads"), [("400KiB", "2"), ("64MiB", "4")])
def test_triangles_and_cores(graph, budget, threads, monkeypatch):
    import networkx as nx

    monkeypatch.setenv("TIGA_NUM_THREADS", threads)
    simple = nx.Graph(graph.to_scipy())
    simple.remove_edges_from(list(nx.selfloop_edges(simple)))
    for each in (tg.load(graph.store.path), graph.to_undirected()):
        with tg.execution(memory={"ram": budget}):
            for name in ("triangles", "core_number"):
                found = getattr(tg.algorithms, name)(each).tolist()
                assert dict(enumerate(found)) == getattr(nx, name)(simple)


@pytest.mark.parametrize(("count", "dims"), [(1, 1), (17, 2), (513, 5), (8193, 3)])
@pytest.mark.parametrize(("scale", "budget"), [(1.0, "64MiB"), (2.0**700, "4MiB")])
def test_neighbour_search(count, dims, scale, budget):
    points = values(count, dims, dtype=np.float64) * scale
    points[: count // 40] = points[0]
    with tg.execution(memory={"ram": budget}):
        for periodic in (None, (np.eye(dims) + np.tri(dims, k=-1) / 2) * scale):
            graph = tg.Graph.radius(points, 2 * count ** (-1 / dims) * scale, periodic=periodic)
            assert_array_equal(graph.in_degree(), graph.out_degree())
        for k in (1, min(count, 200)):
            columns = tg.Graph.knn(points[:300], k, candidates=points).resolve_csr()[1]
            assert_array_equal(points[columns.to_numpy()[::k]], points[:300])


@pytest.mark.parametrize("budget", ["600KiB", "64MiB"])
def test_traversals_and_strong_components(graph, budget, monkeypatch):
    page_small_graphs(monkeypatch, threads=2)
    monkeypatch.setattr(frontier_pass, "_PATIENCE", 1)  # so that Dijkstra's order runs too
    graph, weights = tg.load(graph.store.path), values(graph.num_edges, dtype=np.float64)
    matrix = graph.to_scipy(weights).T
    labels = tg.algorithms.strongly_connected_components(graph).to_numpy()
    with tg.execution(memory={"ram": budget}):
        for _ in range(8):  # by pulls at first, and then with out-edges
            distances = tg.algorithms.shortest_paths(graph, 7, weight=weights).to_numpy()
        hops = tg.algorithms.bfs(graph, 7).to_numpy()
    assert_array_equal(hops < 9001, distances < np.inf)
    assert_array_equal(distances < np.inf, csgraph.dijkstra(matrix, indices=7) < np.inf)
    matrix.sum_duplicates()
    assert len(set(labels)) == csgraph.connected_components(matrix, connection="strong")[0]


@pytest.mark.parametrize("budget", ["512KiB", "64MiB"])
def test_communities(graph, budget, monkeypatch):
    monkeypatch.setattr("tiga.algorithms.communities.moves._FEWEST_SHARED", 100)
    monkeypatch.setattr("tiga.algorithms.communities.louvain._WORK_OF_TRIES", 0)
    weights, symmetric = values(graph.num_edges), graph.to_undirected()
    with tg.execution(memory={"ram": budget}):
        propagated = tg.algorithms.label_propagation(graph, iterations=2).to_numpy()
        assert np.bincount(propagated).argmax() == 7
        for labels in (
            tg.algorithms.louvain(graph).to_numpy(),
            tg.algorithms.louvain(graph, weight=weights).to_numpy(),
            tg.algorithms.louvain(symmetric, weight=np.ones(symmetric.num_edges)).to_numpy(),
        ):
            assert_array_equal(labels[labels], labels)


@pytest.mark.parametrize("seed", range(16))
def test_scattered_rows(seed, tmp_path):
    row_cache_tests.test_any_shape_budget_and_threads(seed, tmp_path)


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("replace", [False, True])
def test_sampling(graph, replace, weight):
    graph = graph.with_fields(edge={"w": values(graph.num_edges).round()})
    for fanout in (1, 16, 3000):
        with tg.execution(memory={"ram": "8MiB"}):
            sampling_tests.check(graph, range(20), fanout, replace, weight)


def test_shuffling_and_numbering():
    for count in (0, 1, 2, 255, 256, 1000):
        met = shuffled(np.arange(count), count, 1)
        assert_array_equal(np.sort(met), np.arange(count))
        nodes = neighborhoods._numbered(met[: count // 2] // 2, places := met // 2)
        assert_array_equal(nodes[places], met // 2)
