"""A graph on the device is sorted, transposed and counted there, against NumPy."""

import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_array_equal

import tiga as tg
from tests.device.support import assert_close, get, gradients, live, native, put
from tests.messages.support import program
from tiga.storage.device.blocks import OnDevice

pytestmark = pytest.mark.usefixtures("card")

SOURCES, ROWS, EDGES = 70, 50, 2000


@pytest.fixture
def downloads(monkeypatch):
    """How many elements each of the host's reads of the device takes."""
    sizes, read = [], OnDevice.read

    def noted(self, start, out):
        sizes.append(out.size)
        read(self, start, out)

    monkeypatch.setattr(OnDevice, "read", noted)
    return sizes


def coordinates(dtype=np.int64):
    """With repeated edges, and with nodes at both ends that have none."""
    random = np.random.default_rng(0)
    return [random.integers(2, count - 2, EDGES, dtype) for count in (SOURCES, ROWS)]


def there(*arrays):
    return [put(torch.from_numpy(x)) for x in arrays]


def csr_of(src, dst, rows):
    order = np.argsort(dst, kind="stable")
    return np.r_[0, np.bincount(dst, minlength=rows).cumsum()].astype(src.dtype), src[order], order


def assert_has(graph, offsets, columns, order):
    relation = graph.relation
    assert_array_equal(relation.offsets.whole(), offsets)
    assert_array_equal(relation.columns.whole(), columns, strict=True)
    assert_array_equal(graph.attributes.edge_order.whole(), order)


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("budget", ["1MiB", "32KiB"])
def test_from_coo_transpose_and_degrees(dtype, budget, downloads):
    src, dst = coordinates(dtype)
    with tg.execution(memory={"device": budget}) as scope:
        graph = tg.Graph.from_coo(*there(src, dst), num_src=SOURCES, num_dst=ROWS)
        mirror, degrees = graph.transpose(), [graph.in_degree(), graph.out_degree()]
    assert (max(downloads) <= 2) == (budget == "1MiB")
    assert_has(graph, *(csr := csr_of(src, dst, ROWS)))
    assert_has(mirror, *csr_of(np.sort(dst), csr[1], SOURCES))
    assert_array_equal(get(degrees[0]), np.bincount(dst, minlength=ROWS))
    assert_array_equal(get(degrees[1]), np.bincount(src, minlength=SOURCES))
    del graph, mirror, degrees
    assert live(scope)["device"] == 0


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_a_first_backward_pass_downloads_no_edges(dtype, downloads):
    src, dst = coordinates(dtype)
    offsets, columns, _ = csr_of(src, dst, ROWS)
    x, w, cotangent = (torch.rand(n, dtype=torch.float64) for n in (SOURCES, EDGES, ROWS))
    rows, leaves = torch.from_numpy(np.sort(dst)), [x.requires_grad_(), w.requires_grad_()]
    expected = torch.zeros_like(cotangent).index_add(0, rows, x[torch.from_numpy(columns)] * w)
    graph, copies = tg.Graph.from_csr(*there(offsets, columns), num_src=SOURCES), [put(x), put(w)]
    layer = program(lambda src, dst, edge: src.x * edge.w)
    result = layer(graph, {"x": copies[0]}, {}, {"w": copies[1]})
    found = [result, *gradients(result, copies, put(cotangent))]
    assert max(downloads) <= 2
    assert_close(found, [expected, *torch.autograd.grad(expected, leaves, cotangent)])


def test_segments_and_weighted_degrees(downloads):
    (src, dst), values = coordinates(), torch.rand(EDGES, dtype=torch.float64)
    sums = native(values).segment_sum(tg.from_torch(*there(dst)), ROWS).realize()
    graph = tg.Graph.from_coo(*there(src, dst), num_src=SOURCES)
    degrees = graph.out_degree(native(values)).realize()
    assert max(downloads) <= 2
    np.testing.assert_allclose(get(sums), np.bincount(dst, values, ROWS))
    columns = csr_of(src, dst, ROWS)[1]
    np.testing.assert_allclose(get(degrees), np.bincount(columns, values, SOURCES))


@pytest.mark.parametrize("bad", [-1, ROWS])
def test_an_id_out_of_range_never_reaches_the_sort(bad):
    _, dst = coordinates()
    dst[7] = bad
    with pytest.raises(IndexError, match=str(bad)):
        tg.ones(EDGES, device="cuda").segment_sum(tg.from_torch(*there(dst)), ROWS).realize()


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("use", ["transpose", "in_degree", "out_degree"])
def test_damaged_arrays_are_refused(dtype, use):
    offsets, columns, _ = csr_of(*coordinates(dtype), ROWS)
    if use == "out_degree":
        columns[9] = SOURCES
    else:
        offsets[9], offsets[10] = np.iinfo(dtype).max, -2
    graph = tg.Graph.from_csr(*there(offsets, columns), num_src=SOURCES)
    with pytest.raises(ValueError, match="not valid CSR"):
        getattr(graph, use)()


def test_a_graph_sorted_there_survives_eviction_and_moves_to_the_host(tmp_path):
    (src, dst), layer = coordinates(), program(lambda src, dst, edge: src.x)
    x, expected = np.arange(SOURCES, dtype=float), np.bincount(dst, src, ROWS)
    with tg.execution(memory={"device": "256KiB"}):
        graph = tg.Graph.from_coo(*there(src, dst), num_src=SOURCES, num_dst=ROWS)
        assert graph.relation.columns.is_in_tier
        assert_array_equal(layer(graph.to("cpu"), {"x": x}, {}), expected)
        tg.arange(32_000, device="cuda").realize()
        assert not graph.relation.columns.is_in_tier
        assert_array_equal(get(layer(graph, {"x": tg.tensor(x, device="cuda")}, {})), expected)
    tg.save(graph, tmp_path / "g.gfg")
    for copy in (tg.load(tmp_path / "g.gfg"), pickle.loads(pickle.dumps(graph)).to("cpu")):
        assert_array_equal(layer(copy, {"x": x}, {}), expected)
        assert_array_equal(copy.out_degree(), np.bincount(src, minlength=SOURCES))
