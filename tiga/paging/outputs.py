"""Where a step's results go."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from operator import attrgetter

from tiga.compiler.ir import Node
from tiga.dtypes import CPU, Device, NumpyDType, Shape
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.device.blocks import is_on, new_block
from tiga.storage.memory.blocks import BaseBlock, Block
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource
from tiga.storage.strided import copy_rows


def fit_the_caller(results: Sequence[Node], memory: BufferManager) -> bool:
    """Whether they may be Torch's own tensors, which are whole and outside the budget."""
    budget = memory.ram.limit or UNLIMITED
    room = max(budget * shares.WHOLE_RESULT.part, min(budget, shares.UNNOTICED_RESULT))
    largest: int = max(map(attrgetter("nbytes"), results))
    return largest <= room


@dataclass
class Output:
    """A result that has yet to be written: to the caller's `sink`, or else to a new block."""

    shape: Shape
    dtype: NumpyDType
    held: bool = False  # the user asked for it, so the eviction policy decides where it may be
    sink: RowSink | None = None
    value: RowSource | None = None  # where it can be read afterwards, if anywhere
    device: Device = CPU
    replaces: RowSource | None = None  # an input that nothing will read again

    @property
    def bytes_to_hold(self) -> int:
        """The memory that it cannot do without."""
        if not self.held or self.sink or current_scope().memory.lru:
            return 0
        return math.prod(self.shape) * self.dtype.itemsize

    def adopt(self, value: RowSource) -> RowSource:
        """A finished value as this held result: itself if the policy allows, or else a copy."""
        may_stay = current_scope().memory.lru or is_on(value, self.device)
        if isinstance(value, BaseBlock) and value.device == self.device and may_stay:
            value.hold()
            return value
        copy_rows(value, self.open())
        return self.value or value

    def open(self, room: int | None = None, in_order: bool = True) -> RowSink:
        """Start writing. A new block is in memory if it takes at most `room`."""
        if isinstance(self.sink, RowSource) and self.sink.lent:
            is_same = self.sink.shape == self.shape
            self.value = self.sink if is_same else self.sink.reshape(self.shape)
            return self.sink
        if self.sink is not None and in_order:
            return self.sink
        if isinstance(self.replaces, Block) and self.replaces.resident:
            self.replaces.drop_spare_copy()
            self.value = self.replaces
            return self.replaces
        held = self.held and self.sink is None
        self.value = block = new_block(self.device, self.shape, self.dtype, held, room)
        return block
