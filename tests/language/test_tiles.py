import numpy as np
import pytest
import torch

import tiga as tg
import tiga.language as tl

X = np.arange(35, dtype=np.float32).reshape(5, 7)


@pytest.mark.parametrize("suffix", ["npy", "zarr", "tga"])
def test_edge_tiles_are_clipped(tmp_path, suffix):
    path = tg.tensor(X).save(tmp_path / f"x.{suffix}")
    x = tg.load(path) if suffix == "tga" else tg.open_array(path)
    out, tile, padded = tg.empty((5, 7)).spill(), tg.empty((2, 3)), np.pad(X, ((0, 1), (0, 2)))
    for i, j in np.ndindex(3, 3):
        tl.load_tile(tile, x, [i, j])
        np.testing.assert_array_equal(tile, padded[2 * i : 2 * i + 2, 3 * j : 3 * j + 3])
        tl.store_tile(out, tile * 2 + 1, [i, j])
    assert not out.residency["resident"]
    np.testing.assert_array_equal(out, X * 2 + 1)


def test_a_wide_tile_reads_only_its_own_bytes(tmp_path):
    np.save(tmp_path / "x.npy", x := np.arange(8000.0).reshape(8, 1000))
    with tg.execution() as run:
        stored, tile = tg.open_array(tmp_path / "x.npy"), tg.empty((4, 300), dtype=tg.float64)
        before = run.memory_report()["bytes_read"]
        tl.load(tile, stored, [2, 800])
        assert run.memory_report()["bytes_read"] - before == x[2:6, 800:].nbytes
    np.testing.assert_array_equal(tile, np.pad(x[2:6, 800:], ((0, 0), (0, 100))))


def test_a_tile_with_fewer_axes_is_a_slice_of_the_last_ones():
    tl.load_tile(row := tg.empty(3), X, [4, 2])
    assert row.tolist() == [34, 0, 0]


def test_pending_readers_keep_the_old_values():
    array = X.copy()
    x, again = tg.from_numpy(array), tg.from_numpy(array[1:])
    doubled, through_a_view, other, alias = x * 2, (x.T * 2).T, again * 2, x.T
    tl.store(x, tg.ones((5, 7)), [0, 0])
    np.testing.assert_array_equal(doubled, X * 2)
    np.testing.assert_array_equal(through_a_view, X * 2)
    np.testing.assert_array_equal(other, X[1:] * 2)
    assert (array == 1).all() and (alias.to_numpy() == 1).all()


def test_a_formula_becomes_memory():
    x = tg.zeros((2, 2))
    before = x + 1
    tl.store(x, tg.tensor([[5.0]]), [1, 0])
    assert before.tolist() == [[1, 1], [1, 1]]
    assert (x + 1).tolist() == [[1, 1], [6, 1]]
    assert x.reshape(4).tolist() == [0, 0, 5, 0]


def test_a_store_reaches_torch_and_may_overlap_its_source():
    x = torch.arange(6.0)
    tl.store(x, x[:4], [2])
    assert x.tolist() == [0, 1, 0, 1, 2, 3]


def test_a_store_outlives_eviction(tmp_path):
    with tg.execution(memory={"ram": "64 KiB"}, spill_dir=tmp_path, eviction="lru"):
        x = tg.zeros(10_000).realize()
        for value in (1, 2):
            tl.store(x.realize(), tg.full(2, float(value)), [value])
            assert x.residency["resident"]
            tg.ones(10_000).realize()
            assert not x.residency["resident"]
        assert x.tolist()[:5] == [0, 1, 2, 2, 0]


def test_users_files_are_never_changed(tmp_path):
    snapshot, array = (tg.tensor(X).save(tmp_path / name) for name in ("x.tga", "x.npy"))
    tl.store(loaded := tg.load(snapshot), tg.ones((5, 7)), [0, 0])
    assert (loaded.spill().to_numpy() == 1).all()
    with pytest.raises(ValueError, match="file"):
        tl.store(tg.open_array(array), tg.ones((5, 7)), [0, 0])
    np.testing.assert_array_equal(tg.load(snapshot), X)
    np.testing.assert_array_equal(np.load(array), X)


def test_values_that_a_gradient_needs_are_not_overwritten():
    x, w = tg.tensor([1.0, 2.0]), tg.ones(2, requires_grad=True)
    loss = (w * x).sum().realize()
    with pytest.raises(RuntimeError, match="gradient"):
        tl.store(x, tg.zeros(2), [0])
    assert tg.autograd.grad(loss, w).tolist() == [1, 2]


@pytest.mark.parametrize(
    ("call", "error", "words"),
    [
        (lambda t, x: tl.load(t, x, [5, 0]), ValueError, "out of bounds"),
        (lambda t, x: tl.store(x, t, [0, -1]), ValueError, "out of bounds"),
        (lambda t, x: tl.load_tile(t, x, [0, 4]), ValueError, "out of bounds"),
        (lambda t, x: tl.store_tile(x, t, [3, 0]), ValueError, "out of bounds"),
        (lambda t, x: tl.load(t, x, [0]), ValueError, "axes"),
        (lambda t, x: tl.load(t, x[0], [0]), ValueError, "axes"),
        (lambda t, x: tl.load(t, x, [0.5, 0]), TypeError, "integer"),
        (lambda t, x: tl.store(x, t.astype(tg.int32), [0, 0]), TypeError, "astype"),
        (lambda t, x: tl.store(x[:1].expand(5, 7), t, [0, 0]), ValueError, "broadcast"),
        (lambda t, x: tl.store(np.broadcast_to(X, (5, 7)), t, [0, 0]), ValueError, "read-only"),
        (lambda t, x: tl.load(tg.empty(2, requires_grad=True), x, [0, 0]), ValueError, "gradient"),
    ],
)
def test_a_bad_tile_changes_nothing(call, error, words):
    tile, x = tg.ones((2, 2)), tg.tensor(X)
    with pytest.raises(error, match=words):
        call(tile, x)
    assert tile.tolist() == [[1, 1], [1, 1]]
    np.testing.assert_array_equal(x, X)


@pytest.mark.parametrize("make", [tg.tensor, np.array])
def test_a_store_into_a_graphs_columns_reaches_only_later_calls(make):
    class Send(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x

    def gradient():
        x = tg.tensor([1.0, 2.0], requires_grad=True)
        return tg.autograd.grad(Send()(graph=graph, ndata={"x": x}).sum(), x).tolist()

    columns, call = make([0, 1]), {"ndata": {"x": tg.tensor([1.0, 2.0])}}
    graph = tg.Graph.from_csr(make([0, 1, 2]), columns)
    assert gradient() == [1, 1]
    pending = Send()(graph=graph, **call)
    tl.store(columns, tg.tensor([1]), [0])
    assert (pending.tolist(), Send()(graph=graph, **call).tolist()) == ([1, 2], [2, 2])
    assert gradient() == [0, 2]


@pytest.mark.parametrize("make", [lambda: tg.full(4, 7), lambda: tg.arange(4)])
@pytest.mark.parametrize("through_the_view", [False, True])
def test_the_views_of_a_formula_share_the_memory_that_it_gets(make, through_the_view):
    x, other = make(), make()[1:]
    expected, middle, turned = x.to_numpy(), x[1:3], x.reshape(2, 2).T
    before, untouched = (turned + 0, turned.tolist()), other.tolist()
    tl.store(*((middle, tg.tensor([9]), [0]) if through_the_view else (x, tg.tensor([9]), [1])))
    expected[1] = 9
    assert (x.tolist(), middle.tolist()) == (expected.tolist(), expected[1:3].tolist())
    assert turned.tolist() == expected.reshape(2, 2).T.tolist()
    assert (before[0].tolist(), other.tolist()) == (before[1], untouched)
