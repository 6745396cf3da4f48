"""The explicit constructors against SciPy and NumPy: in memory, and offloaded under a budget."""

import itertools
from contextlib import contextmanager

import numpy as np
import pytest
import scipy.sparse
import torch

import tiga as tg
from tests.tensors.support import Place
from tiga import Graph

NUM_SRC, NUM_DST, NUM_EDGES = 3000, 2000, 40_000


@pytest.fixture(params=["materialized_csr", "paged_csr"])
def realization(request, tmp_path):
    if request.param == "materialized_csr":
        yield request.param
        return
    with offloading(tmp_path):
        yield request.param


@contextmanager
def offloading(folder):
    scope = tg.execution(memory={"ram": "256 KiB"}, spill_dir=folder, eviction="lru")
    with scope, tg.runtime.auto_offload(0):
        yield


def random_edges(dtype="int64"):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(0, NUM_SRC, NUM_EDGES), rng.integers(0, NUM_DST, NUM_EDGES)
    dst[::5] = 7  # one row is longer than a page
    return src.astype(dtype), dst.astype(dtype)


def csr_of(graph):
    return [np.asarray(each) for each in graph.resolve_csr()]


def rows_of(graph):
    offsets, columns = csr_of(graph)
    return [columns[begin:end].tolist() for begin, end in itertools.pairwise(offsets)]


def matrix_of(graph):
    offsets, columns = csr_of(graph)
    shape = graph.num_dst, graph.num_src
    return scipy.sparse.csr_array((np.ones(len(columns)), columns, offsets), shape)


def assert_same(a, b):
    assert a.shape == b.shape and (a != b).nnz == 0


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_from_coo_sorts_stably_and_from_csr_takes_it_back(realization, dtype):
    src, dst = random_edges(dtype)
    graph, order = Graph.from_coo(src, dst), np.argsort(dst, kind="stable")
    assert (graph.num_src, graph.num_dst, graph.num_edges) == (NUM_SRC, NUM_DST, NUM_EDGES)
    np.testing.assert_array_equal(graph.edge_order, order)
    for each in (graph, Graph.from_csr(*graph.resolve_csr(), validate="full")):
        assert each.schema.realization == realization
        offsets, columns = csr_of(each)
        np.testing.assert_array_equal(offsets, np.searchsorted(dst[order], range(NUM_DST + 1)))
        np.testing.assert_array_equal(columns, src[order])


def test_transpose(realization):
    graph = Graph.from_coo(*random_edges())
    flipped = graph.transpose()
    assert flipped.schema.realization == realization
    assert_same(matrix_of(flipped), matrix_of(graph).T)
    np.testing.assert_array_equal(flipped.edge_order, np.argsort(csr_of(graph)[1], kind="stable"))


def test_statistics(realization):
    src, dst = random_edges()
    graph, degrees = Graph.from_coo(src, dst, num_src=50_000), np.bincount(dst)
    np.testing.assert_array_equal(graph.in_degree(), degrees)
    np.testing.assert_array_equal(graph.out_degree(), np.bincount(src, minlength=50_000))
    assert graph.in_degree().dtype == graph.out_degree().dtype == tg.int64
    assert graph.degree_bounds() == (degrees.min(), degrees.max())
    assert graph.degree_statistics() == (degrees.min(), degrees.max(), NUM_EDGES)
    assert graph.degree_histogram() == tuple(np.bincount(degrees))
    assert graph.fixed_degree() is None
    distances = abs(src - dst) / 50_000
    assert graph.source_index_span_ratio() == pytest.approx(distances.mean())
    ends = (dst == 0) | (dst == NUM_DST - 1)
    assert graph.source_index_span_ratio(samples=2) == pytest.approx(distances[ends].mean())


def test_regular(realization):
    graph = Graph.regular(5000, 3)
    assert (graph.schema.realization, graph.fixed_degree()) == (realization, 3)
    assert rows_of(graph) == [[(3 * i + k) % 5000 for k in range(3)] for i in range(5000)]


@pytest.mark.parametrize("periodic", [False, True])
@pytest.mark.parametrize(
    ("dims", "offsets"),
    [((40, 30), None), ((5, 1, 7), tg.stencil.moore(2)), ((9,), ((3,), (-20,), (3,)))],
)
def test_stencil(realization, dims, offsets, periodic):
    steps = offsets or ((-1, 0), (0, -1), (0, 0), (0, 1), (1, 0))
    steps = np.array(steps if isinstance(steps, tuple) else steps.offsets(len(dims)))
    expected = []
    for point in np.ndindex(dims):
        moved = steps + point
        kept = moved if periodic else moved[((moved >= 0) & (moved < dims)).all(1)]
        expected.append(np.ravel_multi_index(kept.T, dims, "wrap").tolist())
    graph = Graph.stencil(dims, offsets, periodic=periodic)
    assert graph.schema.realization == realization
    assert rows_of(graph) == expected


def test_neighbourhoods():
    cross, cube = tg.stencil.von_neumann(), tg.stencil.moore(include_center=False)
    assert (cross.kind, cross.radius, cross.include_center) == ("von_neumann", 1, True)
    assert [len(cross.offsets(3)), len(tg.stencil.von_neumann(2).offsets(2))] == [7, 13]
    assert cube.offsets(3) == tuple(x for x in itertools.product((-1, 0, 1), repeat=3) if any(x))
    with pytest.raises(AttributeError):
        cross.radius = 2


@pytest.mark.parametrize("causal", [True, False])
def test_packed_sequences_are_blocks_side_by_side(realization, causal):
    lengths = [0, 3, 0, 200, 1, 0]
    block = Graph.triangular if causal else Graph.dense
    expected = scipy.sparse.block_diag([np.tri(n, k=0 if causal else n) for n in lengths])
    packed = Graph.cu_seqlens(np.cumsum([0, *lengths]), causal=causal)
    for graph in (packed, Graph.cat([block(n) for n in lengths])):
        assert graph.schema.realization == realization
        assert_same(matrix_of(graph), expected)


def test_cat_shifts_sources_and_destinations_separately(realization):
    parts = (Graph.dense(3, 2, index_dtype=tg.int32), Graph.from_coo(*random_edges()))
    assert_same(matrix_of(Graph.cat(parts)), scipy.sparse.block_diag(list(map(matrix_of, parts))))


def test_graphs_without_edges(realization):
    none = np.zeros(0, np.int64)
    graphs = [Graph.from_coo(none, none), Graph.regular(0, 2), Graph.cu_seqlens(np.array([0]))]
    graphs += [Graph.from_csr(np.zeros(3, np.int64), none), Graph.dense(0, 2)]
    assert [(g.num_src, g.num_dst) for g in graphs] == [(0, 0)] * 3 + [(2, 2), (0, 2)]
    for graph in graphs:
        assert rows_of(graph.transpose()) == [[]] * graph.num_src
        assert graph.out_degree().tolist() == [0] * graph.num_src
        assert (graph.degree_statistics(), graph.source_index_span_ratio()) == ((0, 0, 0), 0)


def test_implicit_graphs_store_no_pairs():
    with tg.execution(memory={"ram": "4 MiB"}):
        dense, lower = Graph.dense(100_000), Graph.triangular(100_000, index_dtype=tg.int32)
        assert (dense.num_edges, dense.fixed_degree()) == (10**10, 100_000)
        assert lower.degree_statistics() == (1, 100_000, 5_000_050_000)
        np.testing.assert_array_equal(lower.out_degree(), np.arange(100_000, 0, -1))
    assert (dense.schema.origin, lower.schema.origin) == ("cartesian", "lower_triangular")
    assert (dense.schema.index_dtype, lower.schema.index_dtype) == (tg.int64, tg.int32)
    assert dense.schema.realization == lower.schema.realization == "implicit_dense"
    assert rows_of(Graph.triangular(3).transpose()) == [[0, 1, 2], [1, 2], [2]]


def test_introspection():
    offsets, columns = torch.tensor([0, 2, 3, 3]), torch.tensor([0, 1, 1])
    graph = Graph.from_csr(offsets, columns)
    assert graph.schema == tg.GraphSchema(
        2, 3, "explicit", "static", "materialized_csr", tg.int64, True
    )
    assert (str(graph.device), graph.placement, graph.is_distributed) == ("cpu", None, False)
    assert all(map(torch.equal, graph.resolve_csr(), (offsets, columns)))
    assert isinstance(graph.transpose().edge_order, torch.Tensor)
    assert graph.explain() == (
        "Graph(origin=explicit, lifecycle=static, realization=materialized_csr, "
        "num_src=2, num_dst=3, num_edges=3, device=cpu)"
    )
    assert Graph.from_csr(offsets, columns.int()).schema.index_dtype == tg.int32
    assert graph.ids_of([2, 0]).tolist() == graph.rows_of([2, 0]).tolist() == [2, 0]


def csr(offsets, columns, **options):
    return Graph.from_csr(np.array(offsets), np.array(columns), **options)


BAD_CALLS = {
    ValueError: [
        lambda: csr([1, 2], [0, 0]),
        lambda: csr([0, 1], [0, 0]),
        lambda: csr([[0, 1]], [0]),
        lambda: csr([0, 1], [0], num_src=-1),
        lambda: csr([0, 1], [0], validate="none"),
        lambda: csr([0, 2, 1, 2], [0, 0], validate="full"),
        lambda: csr([0, 1], [-1], validate="full"),
        lambda: csr([0, 1], [2], num_src=2, validate="full"),
        lambda: csr([0, 1], [2], num_src=2).out_degree(),
        lambda: csr([0, 1], [2], num_src=2).transpose(),
        lambda: csr([0, 1], [2], num_src=2).source_index_span_ratio(),
        lambda: Graph.from_coo(np.array([0]), np.array([0, 1])),
        lambda: Graph.from_coo(np.array([-1]), np.array([0])),
        lambda: Graph.from_coo(np.array([0]), np.array([3]), num_dst=3),
        lambda: Graph.regular(4, -1),
        lambda: Graph.dense(True),
        lambda: Graph.dense(1 << 31, index_dtype=tg.int32),
        lambda: Graph.cu_seqlens(np.array([1, 2])),
        lambda: Graph.cu_seqlens(np.array([0, 2, 1])),
        lambda: Graph.cat([]),
        lambda: Graph.stencil(()),
        lambda: Graph.stencil((3, 0)),
        lambda: Graph.stencil((3, 3), ((1,),)),
        lambda: Graph.stencil((3,), (-1, 1)),
        lambda: Graph.stencil((3,), ((0.5,),)),
        lambda: tg.stencil.moore(0),
        lambda: tg.stencil.von_neumann(True),
        lambda: tg.stencil.moore().offsets(True),
        lambda: Graph.dense(2).source_index_span_ratio(0),
        lambda: Graph.dense(2).paged_rows(0, 1),
        lambda: Graph.dense(2).fields("src"),
        lambda: tg.runtime.auto_offload(-1).__enter__(),
        lambda: tg.runtime.auto_offload("1 GiB").__enter__(),
    ],
    TypeError: [
        lambda: Graph.from_csr([0, 1], [0]),
        lambda: csr([0.0, 1.0], [0]),
        lambda: csr(np.int32([0, 1]), [0]),
        lambda: Graph.from_coo(np.int32([0]), np.int64([0])),
        lambda: Graph.triangular(2, index_dtype=tg.float32),
        lambda: Graph.cat([None]),
    ],
    KeyError: [lambda: Graph.dense(2).rows_of([2])],
}


@pytest.mark.parametrize(("error", "call"), [(e, c) for e, cs in BAD_CALLS.items() for c in cs])
def test_bad_input(error, call):
    with pytest.raises(error):
        call()


def test_the_context_outranks_the_environment(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_SPILL_DIR", str(tmp_path))
    monkeypatch.setenv("TIGA_GRAPH_RAM_BUDGET", "103")
    with tg.runtime.auto_offload(104):  # five offsets and eight columns
        assert Graph.regular(4, 2).schema.realization == "materialized_csr"
    assert Graph.regular(4, 2).schema.realization == "paged_csr"
    (lasting,) = tmp_path.glob("*.gfg")
    assert rows_of(tg.load(lasting)) == [[0, 1], [2, 3]] * 2


def test_nothing_else_outlives_its_graph_in_the_spill_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_SPILL_DIR", str(tmp_path))
    with tg.execution(memory={"ram": "256 KiB"}) as run:
        graph = Graph.from_coo(*random_edges())
        with tg.runtime.auto_offload(0):
            graphs = [graph, graph.transpose()]
        stored = sum(each.store.bytes_on_disk for each in graphs)
        assert run.memory_report()["live_bytes"]["nvme"] >= stored
    del graph, graphs
    assert not list(tmp_path.iterdir())


def test_a_graph_beyond_the_budget_is_on_disk_for_as_long_as_it_lives(tmp_path):
    place = Place(tmp_path, 256 << 10)
    with place.scope("error") as run:
        graph = Graph.from_coo(*map(place.put, random_edges())).transpose()
        assert graph.schema.realization == "paged_csr"
        assert run.memory_report()["live_bytes"]["nvme"] >= graph.store.bytes_on_disk
        del graph


def test_offloading_respects_the_disk_budget(tmp_path):
    with Place(tmp_path, 256 << 10).scope(nvme=1000), pytest.raises(MemoryError, match="disk"):
        Graph.regular(50_000, 4)
