"""Borrowed memory: whatever was derived from it or deferred is right, or refuses to run."""

import copy
import pickle

import numpy as np
import pytest
import scipy.sparse
import torch
import xxhash

import tiga as tg
import tiga.language as tl

CHANGED = {"expected_exception": RuntimeError, "match": "changed in place"}


class Weighted(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return edge.weight * src.x


def weighted(graph, x, weight):
    return Weighted()(graph, {"x": x}, {}, {"weight": weight})


def as_numpy(values):
    array = np.array(values)
    return array, array.__setitem__


def as_view_of_base(values):
    base = np.stack([values, values], 1)
    return base[:, 1], lambda key, new: base.__setitem__((key, 1), new)


def as_torch(values):
    tensor = torch.from_numpy(np.array(values))
    return tensor, lambda key, new: tensor.__setitem__(key, torch.as_tensor(new))


def through_data(values):
    tensor = torch.from_numpy(np.array(values))
    return tensor, lambda key, new: tensor.data.__setitem__(key, torch.as_tensor(new))


def through_numpy(values):
    array = np.array(values)
    return torch.from_numpy(array), array.__setitem__


def in_inference_mode(values):
    with torch.inference_mode():
        return through_numpy(values)


@pytest.fixture(
    params=[as_numpy, as_view_of_base, as_torch, through_data, through_numpy, in_inference_mode]
)
def lend(request):
    """Gives an array, and a function that writes to it."""
    return request.param


def borrow(array, **options):
    return (tg.from_torch if torch.is_tensor(array) else tg.from_numpy)(array, **options)


@pytest.fixture
def hashed(monkeypatch):
    """The sizes of what has been fingerprinted."""
    sizes, digest = [], xxhash.xxh3_64_intdigest
    monkeypatch.setattr(xxhash, "xxh3_64_intdigest", lambda x: sizes.append(len(x)) or digest(x))
    return sizes


@pytest.mark.parametrize("size", [3, 600_000])
def test_a_lazy_value_never_has_later_elements(lend, size):
    array, write = lend(np.ones(size))
    value = borrow(array)
    stale, kept, tail = value * 2, (value * 2).realize(), value[1:]
    write(-1, 5.0)
    fresh = value * 2
    for _ in range(2):
        with pytest.raises(**CHANGED):
            stale.realize()
    assert [x[-1].item() for x in (kept, fresh, value, tail)] == [2, 10, 5, 5]


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[::-1, ::2],
        lambda x: x.T,
        lambda x: x[1, 1, ...],
        lambda x: np.broadcast_to(x[0], (5, 3)),
        lambda x: x.view(x.dtype.newbyteorder()).T,
        lambda x: np.ndarray((4,), x.dtype, x, offset=2),
    ],
    ids=["reversed", "transposed", "scalar", "broadcast", "swapped", "unaligned"],
)
def test_a_change_is_noticed_in_any_layout(view):
    table = np.arange(9, dtype=np.int32).reshape(3, 3)
    value = tg.from_numpy(view(table))
    stale = value + 1
    table += 1
    assert (value + 1).tolist() == (view(table) + 1).tolist()
    with pytest.raises(**CHANGED):
        stale.realize()


def test_a_change_beside_the_elements_is_none():
    table = np.arange(400.0).reshape(100, 4)
    column, rows = tg.from_numpy(table[:, 1]) * 2, tg.from_numpy(table)[:2] * 2
    chosen, other = (tg.from_numpy(table)[tg.tensor([3, row])] for row in (1, 50))
    expected = [table[:, 1] * 2, table[:2] * 2, table[[3, 1]]]
    table[50, 0] = -1
    assert [x.tolist() for x in (column, rows, chosen)] == [x.tolist() for x in expected]
    with pytest.raises(**CHANGED):
        other.realize()


@pytest.mark.parametrize("deferred", [False, True], ids=["call", "program"])
def test_a_refilled_field_gives_no_gradient(lend, deferred):
    weight, write = lend(np.array([2.0, 3.0]))
    x, graph = torch.ones(2, dtype=torch.float64, requires_grad=True), tg.Graph.regular(2, 1)
    result = tg.program(weighted)(graph, x, weight) if deferred else weighted(graph, x, weight)
    assert torch.autograd.grad(torch.sum(result), x, retain_graph=True)[0].tolist() == [2, 3]
    write(0, 9.0)
    with pytest.raises(**CHANGED):
        torch.sum(result).backward()


def test_a_result_that_the_gradient_reads_is_watched():
    class Exponential(Weighted):
        def node(self, dst, aggregate):
            return aggregate.exp()

    x = torch.zeros(2, requires_grad=True)
    result = Exponential()(tg.Graph.regular(2, 1), {"x": x}, {}, {"weight": torch.ones(2)})
    result.data.fill_(7)
    with pytest.raises(**CHANGED):
        result.sum().backward()


def test_a_leaf_keeps_its_gradient_through_a_change(lend):
    array, write = lend(np.array([1.0, 2.0]))
    x = borrow(array, requires_grad=True)
    linear, square = (x * 3).realize(), (x * x).realize()
    write(0, 10.0)
    assert tg.autograd.grad((linear + x * x).sum(), x).tolist() == [23, 7]
    with pytest.raises(**CHANGED):
        tg.autograd.grad(square.sum(), x).realize()


def test_a_graph_and_its_layouts_follow_its_arrays(lend):
    (offsets, write_offsets), (columns, write_columns) = lend([0, 1, 3, 4]), lend([0, 0, 1, 2])
    graph = tg.Graph.from_csr(offsets, columns)
    x = torch.tensor([1.0, 10, 100], dtype=torch.float64, requires_grad=True)
    weight = np.array([1.0, 2, 3, 4])
    step = Weighted().prepare(graph, {"x": x}, {}, {"weight": weight})
    prepared = step()
    for write, key, new in [(write_columns, 0, 0), (write_columns, 0, 2), (write_offsets, 1, 3)]:
        write(key, new)
        matrix = scipy.sparse.csr_array((weight, columns.tolist(), offsets.tolist()), (3, 3))
        degrees, expected = np.diff(matrix.indptr), (matrix @ x.detach().numpy()).tolist()
        assert graph.degree_bounds() == (degrees.min(), degrees.max())
        for each in (pickle.loads(pickle.dumps(graph)), copy.deepcopy(graph), graph):
            result = weighted(each, x, weight)
            assert result.tolist() == expected
            assert torch.autograd.grad(result.sum(), x)[0].tolist() == matrix.sum(0).tolist()
        assert step() is prepared and prepared.tolist() == expected
    write_columns(0, 3)
    with pytest.raises(ValueError, match="outside the 3 sources"):
        weighted(graph, x, weight)


def test_deferred_work_refuses_other_edges(lend):
    columns, write = lend([0, 0])
    graph, ones = tg.Graph.from_csr(np.arange(3), columns, num_src=2), np.ones(2)
    lazy, step = weighted(graph, ones, ones), weighted(graph, ones, ones).prepare()
    result = weighted(graph, torch.ones(2, dtype=torch.float64, requires_grad=True), ones)
    write(0, 1)
    for use in (lazy.realize, step, result.sum().backward):
        with pytest.raises(**CHANGED):
            use()


def test_memory_that_moves_is_not_read_where_it_was():
    count = 1 << 16  # so that the old memory goes back to the system
    columns, x, matrix = (
        torch.arange(count).flip(0),
        torch.rand(count).double(),
        torch.rand(9, count),
    )
    graph, weight = tg.Graph.from_csr(torch.arange(count + 1), columns), np.ones(count)
    doubled, transposed = tg.from_torch(x) * 2, tg.from_torch(matrix.T)
    step = Weighted().prepare(graph, {"x": x}, {}, {"weight": weight})
    for tensor in (columns, x, matrix):
        tensor.share_memory_()
    assert np.array_equal(doubled, x * 2) and np.array_equal(transposed, matrix.T)
    x += 1
    assert torch.equal(weighted(graph, x, weight), x.flip(0)) and torch.equal(step(), x.flip(0))


def test_a_tensor_that_is_given_other_memory_is_followed():
    x, columns = torch.ones(2, dtype=torch.float64), torch.tensor([0, 0])
    value, graph = tg.from_torch(x), tg.Graph.from_csr(torch.arange(3), columns, num_src=2)
    doubled = value * 2
    x.data, columns.data = torch.tensor([3.0, 4.0]).double(), torch.tensor([1, 0])
    assert (doubled.tolist(), value.tolist()) == ([2, 2], [3, 4])
    assert weighted(graph, x, np.ones(2)).tolist() == [4, 3]
    x.set_(torch.zeros(3).double())
    assert value.tolist() == [0, 0, 0]
    columns.resize_(1)
    with pytest.raises(ValueError, match="make a new graph"):
        graph.in_degree()


def test_a_prepared_result_is_borrowed_too():
    x, graph = np.ones(2), tg.Graph.regular(2, 1)
    step = (tg.from_numpy(x) * 2).prepare()
    in_torch = Weighted().prepare(graph, {"x": torch.from_numpy(x)}, {}, {"weight": x})
    later, result = step() + 1, in_torch().share_memory_()
    loss = (result * torch.ones(2, requires_grad=True)).sum()
    x[:] = 3
    assert (step() + 1).tolist() == [7, 7] and in_torch().tolist() == result.tolist() == [9, 9]
    with pytest.raises(**CHANGED):
        later.realize()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_stored_tile_spoils_no_torch_gradient():
    x, weight = torch.ones(2, dtype=torch.float64, requires_grad=True), tg.tensor(np.ones(2))
    factor = torch.ones(2, dtype=torch.float64)
    losses = weighted(tg.Graph.regular(2, 1), x, weight).sum(), (x * factor).sum()
    for target, loss, cause in zip((weight, factor), losses, ("tile", "inplace"), strict=True):
        tl.store(target, np.zeros(2), [0])
        with pytest.raises(RuntimeError, match=cause):
            loss.backward()


def test_lazy_conjugates_and_negations():
    z = torch.tensor([1 + 2j, 3 - 4j])
    conjugate, negated = tg.from_torch(z.conj()), tg.from_torch(z.conj().imag)
    for _ in range(2):
        assert conjugate.tolist() == z.conj().tolist() and negated.tolist() == (-z.imag).tolist()
        z.data.mul_(2)


def test_what_a_subclass_of_ndarray_means_is_not_lost():
    class Metres(np.ndarray):
        def __array_ufunc__(self, *args, **kwargs):
            return NotImplemented

    masked, graph = np.ma.array([1.0, 1000.0], mask=[False, True]), tg.Graph.regular(2, 1)
    uses = [tg.tensor, tg.from_numpy, lambda x: tg.tensor([[x]]), lambda x: tg.ones(2) * x]
    for use in [*uses, lambda x: weighted(graph, x, np.ones(2))]:
        with pytest.raises(TypeError, match="filled"):
            use(masked)
        with pytest.raises(TypeError, match="Metres"):
            use(np.ones(2).view(Metres))
        assert use(np.ma.array([1.0, 2.0])).sum().item() == 3


def test_only_what_is_deferred_is_hashed(hashed):
    count = 20_000
    graph, x, weight = tg.Graph.regular(count, 1), torch.ones(count).double(), np.ones(count)
    weighted(graph, x, weight)
    assert not hashed
    value = tg.from_numpy(weight)
    assert value[7].item() + value[tg.tensor([1, 2])].sum().item() == 3
    assert max(hashed) <= 16
    hashed.clear()
    with tg.execution(memory={"ram": "1MiB"}):
        tg.repeat(tg.zeros(count, dtype=tg.float64), lambda v: v + value, iterations=5).realize()
    assert hashed == [weight.nbytes] * 2
