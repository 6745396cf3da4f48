"""Whatever is done to blocks, no value changes, no budget is passed and no file is left."""

import itertools
import tempfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tiga.storage.budgets import KiB
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager

RAM = 512 * KiB
INT64 = np.dtype(np.int64)
LENGTHS = st.sampled_from([0, 100, 8192, 20_000, 40_000, 70_000])  # to the pool's size, and RAM's
PICKS = st.integers(0, 20)
ACTIONS = st.sampled_from(["spill", "restore", "read", "pin", "work"])
has_blocks = precondition(lambda machine: machine.blocks)


def expected(first, length):
    return np.arange(first, first + length)


class Blocks(RuleBasedStateMachine):
    @initialize(lru=st.booleans(), disk=st.sampled_from([0, 400 * KiB, 8 * RAM]))
    def start(self, lru, disk):
        self.folder = tempfile.TemporaryDirectory()
        limits = {"ram": RAM, "nvme": disk}
        self.manager = BufferManager(limits, lru=lru, spill_dir=Path(self.folder.name))
        self.firsts = itertools.count(step=1_000_000)
        self.blocks, self.pins = {}, []

    def pick(self, index):
        return list(self.blocks)[index % len(self.blocks)]

    @rule(length=LENGTHS, held=st.booleans())
    def allocate(self, length, held):
        with suppress(MemoryError):
            block = Block.create(self.manager, (length,), INT64, held=held)
            first = next(self.firsts)
            block.write(0, expected(first, length))
            self.blocks[first] = block

    @has_blocks
    @rule(index=PICKS)
    def pin(self, index):
        first, stack = self.pick(index), ExitStack()
        self.pins.append((first, stack.enter_context(self.blocks[first].pin()), stack))

    @precondition(lambda machine: machine.pins)
    @rule(index=PICKS)
    def unpin(self, index):
        self.pins.pop(index % len(self.pins))[2].close()

    @has_blocks
    @rule(index=PICKS)
    def free(self, index):
        del self.blocks[self.pick(index)]

    @has_blocks
    @rule(action=ACTIONS, index=PICKS)
    def act(self, action, index):
        first = self.pick(index)
        block = self.blocks[first]
        with suppress(MemoryError):
            if action == "spill":
                block.evict()
            elif action == "restore":
                block.restore()
            elif action == "work":
                with self.manager.workspace("a job") as work:
                    work.array(block.shape, INT64)[:] = -1  # shows if a live buffer is reused
            elif action == "read":
                assert np.array_equal(block.whole(), expected(first, block.size))
            else:
                with block.pin() as array:
                    assert array is None or np.array_equal(array, expected(first, block.size))

    @has_blocks
    @rule(scripts=st.lists(st.lists(st.tuples(ACTIONS, PICKS), max_size=8), min_size=2, max_size=3))
    def act_from_threads(self, scripts):
        with ThreadPoolExecutor(len(scripts)) as pool:
            list(pool.map(lambda script: [self.act(*step) for step in script], scripts))

    @invariant()
    def no_value_changes(self):
        for first, block in self.blocks.items():
            assert np.array_equal(block.whole(), expected(first, block.size))
        for first, array, _ in self.pins:
            assert array is None or np.array_equal(array, expected(first, array.size))

    @invariant()
    def no_budget_is_passed(self):
        ram, disk = self.manager.ram, self.manager.disk
        assert sum(block.nbytes for block in self.blocks.values() if block.resident) <= ram.used
        assert max(ram.peak, ram.used + self.manager.pool.nbytes) <= RAM
        files = Path(self.folder.name).glob("*/*")
        assert sum(file.stat().st_size for file in files) <= disk.used <= disk.peak <= disk.limit

    def teardown(self):
        if hasattr(self, "folder"):
            while self.pins:
                self.unpin(0)
            self.blocks.clear()
            assert self.manager.ram.used == self.manager.disk.used == 0
            assert not list(Path(self.folder.name).iterdir())
            self.folder.cleanup()


TestBlocks = Blocks.TestCase
TestBlocks.settings = settings(
    max_examples=60, stateful_step_count=30, derandomize=True, deadline=None, database=None
)


def test_the_least_recently_used_block_goes_first_and_a_pinned_one_never(tmp_path):
    manager = BufferManager({"ram": 2400}, spill_dir=tmp_path)
    blocks = [Block.create(manager, (100,), INT64, room=800) for _ in range(3)]
    with blocks[0].pin():
        blocks[1].whole()
        with manager.reserve(800, "a job"):
            assert [block.resident for block in blocks] == [True, True, False]
        with pytest.raises(MemoryError, match="a job needs 2 KiB of RAM"):
            manager.reserve(2048, "a job")
        assert blocks[1].resident  # nothing is evicted for a request that cannot be met
