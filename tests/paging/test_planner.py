"""The planner by itself: sizes in, plan out."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tiga.compiler.ir import argument
from tiga.compiler.kernel import EDGE, SRC, Fold, Kernel
from tiga.compiler.ops.elementwise import mul
from tiga.compiler.ops.reductions import sum_
from tiga.kernels.c.runner import CRunner
from tiga.kernels.oracle import OracleRunner
from tiga.paging.passes.drivers import DRIVERS
from tiga.paging.passes.sources import STRATEGIES
from tiga.paging.planning.planner import plan_pass
from tiga.paging.planning.workload import (
    GraphSizes,
    Location,
    Paging,
    Place,
    Room,
    TileSizes,
    Vector,
    Workload,
)
from tiga.storage.budgets import GiB, KiB, MiB

MEMORY, FILE, NEW, _, HELD = map(Location, Place)
F32, I32, I64 = map(np.dtype, "fil")
NEARBY, SCATTERED = ((128, 16.0),), ((128, 32768.0),)


def summing(width, weighted=False):
    x, w = argument((width,), F32, SRC), argument((width,), F32, EDGE)
    fold = Fold.of(sum_, mul(x, w) if weighted else x)
    return Kernel((x, w) if weighted else (x,), fold.state, folds=(fold,))


def mixing(width):
    x = argument((width,), F32, SRC)
    fold = Fold.of(sum_, mul(x, sum_(x, [0])))
    return Kernel((x,), fold.state, folds=(fold,))


KERNELS = {width: summing(width) for width in (1, 16, 128)} | {"mixed": mixing(128)}


def workload(nodes=1 << 20, degree=16, width=128, x=FILE, graph=FILE, result=NEW, **others):
    copy = NEW if others.get("on_device") else None
    sizes = GraphSizes(nodes, nodes * degree, Vector(I64, graph, copy), Vector(I32, graph, copy))
    usual = {"locality": SCATTERED, "threads": 2, "paging": Paging(100_000)}
    backend = OracleRunner if others.get("on_device") else CRunner
    return Workload(KERNELS[width], backend, nodes, (x,), (result,), sizes, **usual | others)


def plan(budget, **sizes):
    return plan_pass(workload(**sizes), Room(budget, budget), STRATEGIES, DRIVERS)


def test_what_is_all_in_memory_is_one_page_without_buffers():
    found = plan(4 * GiB, x=MEMORY, graph=MEMORY)
    assert (found.driver, found.size, found.buffers) == ("one page", (1 << 20, 1 << 24, 1), ())
    assert found.result_bytes == 512 * MiB


def test_a_page_height_that_the_user_insists_on_holds_in_memory_too():
    found = plan(4 * GiB, x=MEMORY, graph=MEMORY, paging=Paging(1000, insists=True))
    assert (found.driver, found.size.rows, found.size.slots) == ("in turn", 1000, 1)


@pytest.mark.parametrize(
    ("budget", "sizes", "strategy"),
    [
        (GiB, {}, "resident sources"),
        (64 * MiB, {"locality": NEARBY}, "coalesced source reads"),
        (400 * MiB, {}, "source blocks"),
        (64 * MiB, {"width": "mixed"}, "source blocks"),
        (64 * MiB, {}, "column panels"),
        (64 * MiB, {"deterministic": True}, "column panels"),
        (8 * MiB, {"width": "mixed"}, "shuffled sources"),
        (64 * MiB, {"width": "mixed", "deterministic": True}, "shuffled sources"),
        (64 * MiB, {"width": 1, "nodes": 1 << 30}, "shuffled sources"),
        (64 * MiB, {"disk": GiB}, "column panels"),
        (64 * MiB, {"disk": 540 * MiB}, "source blocks"),
        (8 * MiB, {"width": "mixed", "disk": 8 * GiB}, "source blocks"),
    ],
)
def test_each_strategy_wins_somewhere(budget, sizes, strategy):
    assert plan(budget, **sizes).strategy == strategy


@pytest.mark.parametrize("width", [128, "mixed"])
def test_the_cost_of_an_edge_does_not_grow_with_the_graph(width):
    for scale in range(20, 27):  # from 2 to 128 times the budget
        assert plan(256 * MiB, nodes=1 << scale, width=width).source_bytes < (16 << scale) * 4 * 512


def test_panels_are_as_few_as_fit_and_leave_a_held_result_its_room():
    for found in (plan(64 * MiB), plan(600 * MiB, result=HELD, deterministic=True)):
        panels = [x.plan.workload for x in found.stages if x.plan.workload.graph]
        widths = [x.kernel.inputs[0].size for x in panels]
        assert sum(widths) == 128 and len(widths) <= 11
    assert widths == [64, 64] and found.result_bytes == 512 * MiB


def test_source_blocks_cost_all_the_sources_for_each_stripe():
    small, large = plan(64 * MiB, width="mixed"), plan(128 * MiB, width="mixed")
    assert small.source_bytes == -(-(1 << 20) // small.size.rows) * 512 * MiB
    assert small.source_bytes > 1.7 * large.source_bytes


def test_the_advice_names_a_budget_that_keeps_the_sources_resident():
    found = plan(64 * MiB, width="mixed", deterministic=True)
    assert (found.strategy, "deterministic" in found.reason) == ("shuffled sources", True)
    advised = int(found.advice.split()[4].removesuffix("MiB")) * MiB
    assert 512 * MiB < advised < 600 * MiB
    assert plan(advised, deterministic=True).strategy == "resident sources"


def test_a_held_result_comes_before_resident_sources():
    assert plan(700 * MiB).strategy == "resident sources"
    assert plan(700 * MiB, result=HELD).strategy != "resident sources"


@pytest.mark.parametrize(
    ("budget", "asked", "slots"),
    [(GiB, None, 9), (32 * MiB, None, 6), (8 * MiB, None, 3), (GiB, 1, 2)],
)
def test_a_device_is_fed_by_as_many_readers_as_its_room_allows(budget, asked, slots):
    paging = Paging(prefetch_depth=asked)
    found = plan(budget, width=1, degree=4096, on_device=True, paging=paging)
    assert (found.driver, found.size.slots) == ("device streams", slots)


def test_a_block_that_two_inputs_view_is_counted_once():
    view = Location(Place.IN_MEMORY, (1, 40 * MiB))
    work = workload(nodes=1000, graph=MEMORY)._replace(
        kernel=summing(128, True), inputs=(view, view)
    )
    found = plan_pass(work, Room(100 * MiB), STRATEGIES, DRIVERS)
    assert (found.driver, found.footprint - found.nbytes) == ("one page", 40 * MiB)


@pytest.mark.parametrize(("threads", "driver"), [(1, "in turn"), (4, "side by side")])
def test_pages_from_a_file_go_side_by_side_if_there_are_threads(threads, driver):
    assert plan(GiB, nodes=1 << 21, width=16, x=MEMORY, threads=threads).driver == driver


@pytest.mark.parametrize("budget", [24 * MiB, 32 * MiB, GiB])
def test_tiles_are_read_in_long_pieces_that_leave_most_of_the_budget(budget):
    found = plan(budget, width=1, x=MEMORY, tiles=TileSizes(9, 1 << 17, 1 << 22, 5000))
    assert (found.layout, found.driver, found.size.slots) == ("tile", "side by side", 2)
    assert (
        max(min(budget // 16, 7 * MiB), MiB) <= 3 * found.size.edges <= min(budget // 5, 16 * MiB)
    )


def test_a_budget_too_small_for_any_plan_says_what_would_do():
    with pytest.raises(MemoryError, match="the smallest plan") as error:
        plan(4 * KiB)
    assert "the source fields stay in memory" in error.value.advice


@settings(max_examples=150, deadline=None, derandomize=True)
@given(
    st.integers(17, 34),
    st.integers(0, 31),
    st.sampled_from([0, 1, 16, 1000]),
    st.sampled_from(list(KERNELS)),
    st.sampled_from([MEMORY, FILE, Location(Place.ELSEWHERE, read_scratch=4096)]),
    st.sampled_from([MEMORY, FILE]),
    st.sampled_from([NEARBY, SCATTERED]),
    st.booleans(),
)
def test_every_plan_fits_its_room(budget, scale, degree, width, x, graph, locality, on_device):
    work = workload(1 << scale, degree, width, x, graph, locality=locality, on_device=on_device)
    room = Room(1 << budget, 1 << budget, 8 * GiB)
    try:
        found = plan_pass(work, room, STRATEGIES, DRIVERS)
    except MemoryError:
        assert budget < 21
        return
    assert found.footprint <= room.kernel_tier
    assert found == plan_pass(work, room, STRATEGIES, DRIVERS)
    assert found.size.rows >= 1 and found.size.edges >= min(work.edges, 128)


@pytest.mark.parametrize("threads", [16, 64])
def test_reading_offsets_ahead_takes_no_pages_from_many_threads(threads):
    checked = FILE._replace(read_scratch=32 * KiB)
    found = plan(36 * MiB, width=1, x=MEMORY, graph=checked, nodes=1 << 24, threads=threads)
    plain = plan(36 * MiB, width=1, x=MEMORY, nodes=1 << 24, threads=threads)
    assert found.driver == plain.driver
    assert found.size.rows > 0.7 * plain.size.rows
