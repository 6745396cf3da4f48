"""What a loop overwrites, what it lets go of, and what it keeps in the budget that is left."""

import gc

import numpy as np
import pytest

import tiga as tg
from tests.robustness.programs import Weighted
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.topology.pages import cut_through
from tiga.paging.topology.relations import Checked, Relation
from tiga.storage.formats.arrays import open_array
from tiga.storage.rows import InMemory


def peak_in_states(loop):
    with tg.execution(memory={"ram": "64MiB"}) as scope:
        gc.disable()
        try:
            y = loop(tg.from_numpy(np.ones((1 << 18, 4), np.float32))).realize()
        finally:
            gc.enable()
    np.testing.assert_allclose(y.to_numpy(), 2, 1e-5)
    return round(scope.memory_report()["peak_bytes"]["ram"] / y.nbytes, 1)


def halve(x):
    return x * 0.5 + 1


def test_a_carried_value_is_updated_in_place():
    assert peak_in_states(lambda start: tg.repeat(start, halve, iterations=20)) == 1


def test_one_whose_elements_mix_takes_two_buffers_and_the_first_state_is_let_go():
    def body(x):
        return halve(x + x.mean(1, keepdims=True)) / 1.5

    assert peak_in_states(lambda start: tg.repeat(start.sin(), body, iterations=40)) == 2


def test_a_first_state_that_the_user_has_is_unchanged():
    array = np.ones(100)
    for start in (tg.from_numpy(array), tg.from_numpy(array) * 1.0):
        np.testing.assert_allclose(tg.repeat(start, halve, iterations=40).to_numpy(), 2)
        assert start.tolist() == array.tolist() == [1] * 100


MOVES = [
    lambda a, b: a,
    lambda a, b: a * 0.5 - b * 0.25,
    lambda a, b: a * 0.5 + b.mean(),
    lambda a, b: a[::-1],
    lambda a, b: a[::-1] * 0.5 + b * 0.25,
    lambda a, b: a.reshape(-1).reshape(a.shape),
    lambda a, b: a * 0.5 + b[:1] * 0.25,
    lambda a, b: a * 0.5 + b.mean(-1, keepdims=True),
]


@pytest.mark.parametrize("budget", ["64MiB", "300KiB"])
@pytest.mark.parametrize("seed", range(8))
def test_random_bodies_that_share_and_swap_their_values(tmp_path, seed, budget):
    random = np.random.default_rng(seed)
    moves = [(random.choice(MOVES), *random.integers(3 + i, size=2)) for i in range(5)]
    kept = random.integers(2, 8, size=3)

    def body(*state):
        values = list(state)
        for move, a, b in moves:
            values.append(move(values[a], values[b]))
        return tuple(values[i] for i in kept)

    shape, dtype = [(6000,), (2000, 3)][seed % 2], [np.float64, np.complex64][seed % 3 == 0]
    expected = [random.normal(size=shape).astype(dtype) for _ in range(3)]
    with tg.execution(memory={"ram": budget}, eviction="lru", spill_dir=tmp_path):
        found = tg.repeat(tuple(map(tg.from_numpy, expected)), body, iterations=5)
        for _ in range(5):
            expected = body(*expected)
        for ours, theirs in zip(found, expected, strict=True):
            np.testing.assert_allclose(ours.to_numpy(), theirs, atol=1e-5)


def test_results_may_cross_over_the_inputs_that_they_replace():
    a, b = np.arange(1000), np.ones(1000, int)
    start = tg.from_numpy(a), tg.from_numpy(b)
    found = tg.repeat(start, lambda a, b: (b - a, a + 2 * b), iterations=9)
    for _ in range(9):
        a, b = b - a, a + 2 * b
    assert [each.tolist() for each in found] == [a.tolist(), b.tolist()]


@pytest.mark.parametrize(("budget", "fewest", "most"), [("64MiB", 3, 5), ("3MiB", 6, 19)])
def test_a_loop_keeps_as_much_of_a_store_as_the_budget_spares(tmp_path, budget, fewest, most):
    random, nodes, degree = np.random.default_rng(0), 1000, 150
    columns, weights = random.integers(nodes, size=nodes * degree), random.random(nodes * degree)
    whole = tg.Graph.from_csr(np.arange(nodes + 1) * degree, columns)
    tg.save(whole, tmp_path / "g.gfg", fields={"edge": {"w": weights}})
    graph, product, expected = tg.load(tmp_path / "g.gfg"), Weighted(), np.ones(nodes)
    for _ in range(20):
        expected = (weights * expected[columns]).reshape(nodes, degree).sum(1)
    with tg.execution(memory={"ram": budget}) as scope:
        fields, start = graph.fields("edge"), tg.ones(nodes, dtype=tg.float64)
        result = tg.repeat(
            start, lambda x: product(graph, {"x": x}, {}, fields, page_rows=200), iterations=20
        )
        np.testing.assert_allclose(result.to_numpy(), expected, 1e-12)
    stored = graph.store.columns.nbytes + weights.nbytes
    assert fewest * stored <= scope.memory_report()["bytes_read"] <= most * stored


@pytest.mark.parametrize("known", [0, 1, 2, 17, 100, 200, 201])
def test_pages_are_the_same_however_many_offsets_are_kept(known):
    degrees = np.random.default_rng(0).choice([0, 3, 40, 700], 200, p=[0.4, 0.4, 0.15, 0.05])
    offsets = np.append(0, degrees.cumsum())
    relation = Relation(1, InMemory(offsets), InMemory(np.zeros(offsets[-1], int)))

    def pages(front):
        extents = cut_through(np.empty(17, int), relation, 16, 256, first_offsets=front)
        return [(x.rows, x.edges, x.offsets.tolist(), x.suspend) for x in extents]

    assert pages(offsets[:known].astype(np.int32)) == pages(None)


def checked(offsets, columns, part, dtype):
    """Under this budget, it takes steps of 64."""
    with tg.execution(memory={"ram": 4096}):
        relation = Relation(5, InMemory(offsets), InMemory(columns))
        return Checked(relation, part, np.dtype(dtype))


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
@pytest.mark.parametrize("place", [1, 63, 64, 65, 200])
def test_what_is_kept_is_checked_as_it_is_read(place, dtype):
    offsets, columns = np.arange(201), np.zeros(200, int)
    assert checked(offsets, columns, "offsets", dtype).rows(7, 201).tolist() == [*range(7, 201)]
    offsets[place], columns[place - 1] = offsets[place - 1] - 1, 1 << 32
    with pytest.raises(ValueError, match=f"decreases at row {place - 1}$"):
        checked(offsets, columns, "offsets", dtype).whole()
    with pytest.raises(ValueError, match=f"decreases at row {place - 1}$"):
        checked(offsets, columns, "offsets", dtype).rows(place, 201)
    with pytest.raises(ValueError, match=f"has {1 << 32} at edge {place - 1},"):
        checked(offsets, columns, "columns", dtype).whole()


def test_what_is_kept_gives_way_to_a_step_that_needs_more_than_the_first_two(tmp_path):
    np.save(tmp_path / "field.npy", np.arange(1 << 17))
    field, _ = open_array(tmp_path / "field.npy")
    with tg.execution(memory={"ram": "1MiB"}) as scope:
        (loop := LoopCache([field])).use_spare_budget(scope.memory)
        with scope.memory.workspace("a step") as work:
            assert loop.first_rows(field, work)[100_000] == 100_000
        with scope.memory.workspace("a larger step") as work:
            work.array(1 << 17, np.uint8)
            assert loop.first_rows(field, work) is None
    assert scope.memory_report()["bytes_written"] == 0
