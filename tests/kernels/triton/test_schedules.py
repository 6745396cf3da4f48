"""Short rows, long rows, and what a program reports of them."""

import sys

import numpy as np
import pytest
import torch

import tiga as tg
from tests.kernels.triton.support import (
    DEVICE,
    assert_conforms,
    backend,
    by_triton,
    graph_of,
    launched,
    of_sources,
)
from tests.messages.support import PLANS, normal, program, take_plan
from tests.paging.support import tune
from tiga.compiler.ir import argument
from tiga.compiler.kernel import SRC, Fold, Kernel
from tiga.compiler.ops.reductions import max_, sum_
from tiga.kernels.runner import Degrees, Layout, Page, Tile
from tiga.kernels.triton import runner

HUBS = graph_of([2, 128, 0, 700, 129, 5, 256, 127], num_src=50)


@pytest.fixture
def block_edges():
    return 128


def summing(**options):
    return program(lambda src, dst, edge: src.x, tg.sum(**options))


def families(layer):
    return [schedule.family for schedule in layer.schedules]


def leave_room_for(blocks, monkeypatch):
    room_for = runner.TritonRunner._room_for
    monkeypatch.setattr(runner.TritonRunner, "_room_for", lambda self, _: room_for(self, blocks))


def test_only_a_graph_with_a_hub_takes_the_schedule_for_long_rows(monkeypatch):
    layer, x = summing(), normal(50, 4, dtype=torch.float32).detach()
    assert_conforms(of_sources(layer), HUBS, [x], rtol=1e-5, atol=1e-4)
    by_triton(of_sources(layer), HUBS, [x])
    assert families(layer) == ["short rows", "long rows"]
    monkeypatch.setattr(runner, "_TILES_TO_FILL_A_GPU", 0)
    for degrees, expected in [([3, 128], 1), ([200, 190], 1), ([200, 1, 1, 1, 1], 2)]:
        by_triton(of_sources(layer), graph_of(degrees, num_src=50), [x])
        assert len(layer.schedules) == expected


def test_deterministic_bits_depend_on_neither_pages_nor_the_schedule(monkeypatch):
    function, inputs = of_sources(summing(deterministic=True)), [normal(50, 4, dtype=torch.float32)]
    expected = by_triton(function, HUBS, inputs)
    changes = [
        lambda patch: patch.setattr(runner.TritonRunner, "_should_spread", lambda *_: False),
        lambda patch: patch.setattr(runner, "_MOST_PROGRAMS", 1),
        lambda _: take_plan(PLANS[1]),  # last, since it holds until the test ends
    ]
    for change in changes:
        with monkeypatch.context() as patch:
            change(patch)
            actual = by_triton(function, HUBS, inputs, page_rows=5)
        torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("room", [0, 1, 3])
def test_a_hub_with_more_blocks_than_there_is_room_for(room, monkeypatch):
    function, inputs = of_sources(summing()), [normal(50, 4, dtype=torch.float32).detach()]
    expected = by_triton(function, HUBS, inputs)
    leave_room_for(room, monkeypatch)
    torch.testing.assert_close(by_triton(function, HUBS, inputs), expected, rtol=0, atol=0)


@pytest.mark.parametrize("block_edges", [4])
@pytest.mark.parametrize("strategy", [None, "source blocks"])
@pytest.mark.parametrize("room", [1, 2, 5])
def test_rounds_of_blocks_finish_every_row_once(room, strategy, monkeypatch):
    degrees = np.random.default_rng(room).choice([0, 0, 0, 1, 3, 4, 4, 8, 13], 14)
    graph, x = graph_of([0, 0, *degrees, 0, 0], num_src=6), normal(6, 64).detach()
    layer = program(lambda src, dst, edge: src.x, node=lambda dst, total: total + 1)

    def with_their_sum(graph, x):
        result = layer(graph, {"x": tg.from_torch(x)}, {})
        return torch.as_tensor(tg.concat([result.sum(0)[None], result]).to_numpy())

    tune(strategy=strategy)
    leave_room_for(room, monkeypatch)
    assert_conforms(with_their_sum, graph, [x])
    by_triton(with_their_sum, graph, [x])
    assert "long rows" in families(layer)


@pytest.mark.skipif(DEVICE != "cpu", reason="it counts the interpreter's loads")
@pytest.mark.parametrize("block_edges", [4])
def test_a_round_of_blocks_visits_only_its_own_rows(monkeypatch):
    from triton.runtime.interpreter import InterpreterBuilder

    loads, load, counts = [], InterpreterBuilder.create_masked_load, []
    monkeypatch.setattr(
        InterpreterBuilder, "create_masked_load", lambda *x: loads.append(None) or load(*x)
    )
    monkeypatch.setattr(runner, "_MOST_PROGRAMS", 1)
    leave_room_for(1, monkeypatch)
    for rows in (8, 24):
        loads.clear()
        by_triton(of_sources(summing()), graph_of([5] * rows), [normal(9, 64).detach()])
        counts.append(len(loads))
    assert counts[1] < 4 * counts[0]  # the searches take a little longer too


def test_blocks_merge_in_double_precision():
    x = torch.tensor([[2.0**24] * 4, [2.0**-7] * 4])
    columns = np.r_[0, np.ones(128 * 9 - 1, np.int64)]
    graph = tg.Graph.from_csr(np.array([0, len(columns)]), columns)
    (total,) = by_triton(of_sources(summing()), graph, [x])
    assert total[0, 0] - 2**24 >= 8  # in float32, each block's 1 would be lost


def test_addresses_beyond_32_bits():
    x = argument((4,), np.dtype(bool), SRC)
    fold, last = Fold.of(max_, x), 1 << 29
    sources = torch.empty((last + 1, 4), dtype=torch.bool, device=DEVICE)  # pages come on first use
    sources[last] = torch.tensor([True, False, True, False])
    result = torch.zeros((1, 4), dtype=torch.bool, device=DEVICE)
    offsets, columns = torch.tensor([0, 1]), torch.tensor([last], dtype=torch.int32)
    page = Page(
        1, [sources], [result], offsets.to(DEVICE), columns.to(DEVICE), degrees=Degrees(1, 1)
    )
    launched(Kernel((x,), fold.state, folds=(fold,)), Layout.CSR, page)
    assert result.tolist() == [[True, False, True, False]]


def test_a_tile_with_several_blocks_of_sources():
    x = argument((), np.dtype(np.float64), SRC)
    fold, edges = Fold.of(sum_, x), [(0, 1), (2, 0), (2, 3), (0, 9), (2, 8)]
    entries = torch.tensor([row << 2 | column % 4 for row, column in edges], dtype=torch.int32)
    sources, result = (torch.tensor(2.0 ** np.arange(n), device=DEVICE) for n in (10, 3))
    tile = Tile(2, np.array([0, 3, 3, 5]), np.empty(0), [result])
    page = Page(3, [sources], [result], columns=entries.to(DEVICE), tile=tile)
    launched(Kernel((x,), fold.state, folds=(fold,)), Layout.TILE, page)
    assert result.tolist() == [2 + 512, 0, 1 + 8 + 256]


def test_without_triton_the_error_names_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "triton", None)
    with (
        backend("triton"),
        pytest.raises(ModuleNotFoundError, match=r"needs triton.*install triton"),
    ):
        (tg.ones(3) + 1).to_numpy()


def test_code_of_each_stage():
    layer = summing()
    by_triton(of_sources(layer), HUBS, [normal(50, 4, dtype=torch.float32).detach()])
    assert "def kernel(" in layer.code("triton")
    assert "tt.func" in layer.code("ttir")
    assert "#ttg.blocked" in layer.code("ttgir")
    assert "ld.global.v4" in layer.code("ptx")
    with pytest.raises(KeyError):
        layer.code("c")
