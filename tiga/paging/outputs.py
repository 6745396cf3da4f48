"""Where a step's results go."""

from __future__ import annotations

import math
from dataclasses import dataclass

from tiga.dtypes import CPU, Device, NumpyDType, Shape
from tiga.storage.device_blocks import new_block
from tiga.storage.rows import RowSink, RowSource
from tiga.storage.scope import current_scope


@dataclass
class Output:
    """A result that has yet to be written: to the caller's `sink`, or else to a new block."""

    shape: Shape
    dtype: NumpyDType
    held: bool = False  # the user asked for it, so the eviction policy decides where it may be
    sink: RowSink | None = None
    value: RowSource | None = None  # where it can be read afterwards, if anywhere
    device: Device = CPU

    @property
    def bytes_to_hold(self) -> int:
        """The memory that it cannot do without."""
        if not self.held or self.sink or current_scope().memory.lru:
            return 0
        return math.prod(self.shape) * self.dtype.itemsize

    def open(self, room: int | None = None, in_order: bool = True) -> RowSink:
        """Start writing. A new block is in memory if it takes at most `room`."""
        if isinstance(self.sink, RowSource) and self.sink.lent:
            self.value = self.sink.reshape(self.shape)
            return self.sink
        if self.sink is not None and in_order:
            return self.sink
        held = self.held and self.sink is None
        self.value = new_block(self.device, self.shape, self.dtype, held, room)
        return self.value
