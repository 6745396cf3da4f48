"""Values of a GPU: on it as the budget allows, else in RAM, else on disk."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape, as_dtype
from tiga.storage import shares
from tiga.storage.budgets import MiB
from tiga.storage.device.accelerator import accelerator
from tiga.storage.device.memory import DeviceMemory, DeviceWorkspace, contiguous_on, device_tier
from tiga.storage.memory.blocks import BaseBlock, Block
from tiga.storage.memory.ledger import Reservation, lock
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource, Window, spans
from tiga.storage.strided import Strided, contiguous_strides, copy_rows, device_view_at

_CONVERSION_BYTES = MiB


class OnDevice(RowSource):
    """A contiguous device array that somebody else owns. The host waits to read or write it."""

    lent = True

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self.device = array, device
        self.shape, self.dtype = tuple(array.shape), as_dtype(array.dtype).dtype

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        return nullcontext(self.array if device == self.device else None)

    def read(self, start: int, out: Array) -> None:
        part = self.array.view(-1)[start : start + out.size]
        accelerator(self.device).copy(out.reshape(-1, copy=False), part, wait=True)

    def write(self, start: int, values: Array) -> None:
        part, copy = self.array.view(-1)[start : start + values.size], accelerator(self.device).copy
        # One element counts as contiguous even with a negative stride, which Torch refuses.
        if values.dtype == self.dtype and values.flags.carray and values.size > 1:
            copy(part, values.reshape(-1), wait=True)
            return
        for begin, end in spans(values.size, _CONVERSION_BYTES // self.dtype.itemsize):
            InMemory(values).read(begin, piece := np.empty(end - begin, self.dtype))
            copy(part[begin:end], piece, wait=True)

    def copy_on_device(self: RowSource, source: RowSource, offset: int, shape: Shape) -> bool:
        strides = contiguous_strides(shape)
        with self.pin_on(self.device) as target, source.pin_on(self.device) as array:
            if target is None or array is None:
                return False
            box = device_view_at(target, offset, source.shape, strides)
            accelerator(self.device).copy(box, array)
            return True

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (InMemory(self.whole()), self.device)


@dataclass
class _DeviceAllocation:
    array: DeviceArray
    reservation: Reservation


class DeviceBlock(BaseBlock):
    """A block on a GPU. `stored` has the same contents in RAM or in a file, if any does."""

    tier: DeviceMemory
    is_evicted = False  # `stored` is a block of its own, and not a user's copy

    @classmethod
    def create(
        cls,
        tier: DeviceMemory,
        shape: Shape,
        dtype: NumpyDType,
        *,
        held: bool = False,
        room: int | None = None,
    ) -> DeviceBlock:
        """An unwritten block: on the device if it takes at most `room`, else on the host."""
        block = cls(tier, shape, dtype, held=held)
        if block._starts_in_tier(room):
            with block:
                block._memory = _DeviceAllocation(*tier.reserved_array(shape, dtype, "the result"))
        else:
            block.stored, block.is_evicted = Block.create(tier.host, shape, dtype), True
        return block

    @classmethod
    def on_disk(cls, tier: DeviceMemory, shape: Shape, dtype: NumpyDType) -> DeviceBlock:
        block = cls(tier, shape, dtype, held=True)
        block.stored, block.is_evicted = Block.on_disk(tier.host, shape, dtype), True
        return block

    def __reduce__(self) -> tuple[Any, ...]:
        return placed, (self.stored or InMemory(self.whole()), self.device)

    @property
    def resident(self) -> bool:
        return self.stored is not None and self.stored.resident

    def pin(self) -> AbstractContextManager[Array | None]:
        return nullcontext() if self.stored is None else self.stored.pin()

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        return self if device == self.device else nullcontext()

    def read(self, start: int, out: Array) -> None:
        with lock:
            memory, source = self._memory, self.stored
        if memory and not (source and source.resident):
            source = OnDevice(memory.array, self.device)
        assert source is not None
        source.read(start, out)

    def write(self, start: int, values: Array) -> None:
        with self as array:
            if array is None:
                if not self.is_evicted:  # the user's copy stays as it is
                    self._copy_to(Block.create(self.tier.host, self.shape, self.dtype))
                cast(Block, self.stored).write(start, values)
            else:
                OnDevice(array, self.device).write(start, values)
                self.stored = None

    copy_on_device = OnDevice.copy_on_device

    def evict(self) -> None:
        with lock:
            if self._memory and self.stored is None:
                self._copy_to(Block.create(self.tier.host, self.shape, self.dtype))
            self._drop_memory()

    def spill(self) -> None:
        with lock:
            if self.is_evicted:
                cast(Block, self.stored).evict()
            else:
                self._copy_to(Block.on_disk(self.tier.host, self.shape, self.dtype))
            self.evict()

    def restore(self) -> None:
        """Tiga's own copy elsewhere is then dropped."""
        with lock, self:
            if self._memory:
                return
            assert self.stored is not None
            array, reserved = self.tier.reserved_array(self.shape, self.dtype, "restoring a value")
            try:
                copy_rows(self.stored, OnDevice(array, self.device))
            except BaseException:
                reserved.release()
                raise
            self._memory, self.spilled_on_request = _DeviceAllocation(array, reserved), False
            if self.is_evicted:
                self.stored, self.is_evicted = None, False
                self.tier.host.restores += 1

    def _copy_to(self, block: Block) -> None:
        source = OnDevice(self._memory.array, self.device) if self._memory else self.stored
        assert source is not None
        copy_rows(source, block)
        self.stored, self.is_evicted = block, True


class Element(Window):
    """One element on the host. It reaches a GPU as a kernel's argument: a copy would wait."""

    def pin_on(self, device: Device) -> Any:
        tier = device_tier(device)
        array = tier.allocate((1,), self.dtype, "a constant")
        tier.accelerator.call("full", (1,), self.whole().item(), out=array)
        return nullcontext(array)


def filled(element: Array, shape: Shape) -> RowSource:
    """An array of `shape` that has `element` everywhere."""
    return Strided.of(Element(InMemory(element), (1,) * len(shape))).broadcast(shape)


def new_block(
    device: Device, shape: Shape, dtype: NumpyDType, held: bool = False, room: int | None = None
) -> BaseBlock:
    if device is CPU:
        return Block.create(current_scope().memory, shape, dtype, held=held, room=room)
    return DeviceBlock.create(device_tier(device), shape, dtype, held=held, room=room)


def placed(source: RowSource, device: Device) -> RowSource:
    """`source` as a value of `device`. It is copied there when it is used, if there is room."""
    if device is CPU or source.device == device:
        return source
    return DeviceBlock(device_tier(device), source.shape, source.dtype, held=True, stored=source)


def is_on(source: RowSource, device: Device) -> bool:
    """Whether a kernel for `device` can use it where it is."""
    if device is CPU:
        return source.resident
    if isinstance(source, DeviceBlock):  # without the cost of a pin
        return source.is_in_tier and source.device == device
    with contiguous_on(source, device) as array:
        return array is not None


def extremes(vector: DeviceArray, work: DeviceWorkspace) -> Array:
    """The smallest and the largest element, if there are any. The host waits for them."""
    if not len(vector):
        return np.empty(0, np.int64)
    pair = work.array(2, as_dtype(vector.dtype).dtype)
    work.accelerator.call("amin", vector, 0, out=pair[0])
    work.accelerator.call("amax", vector, 0, out=pair[1])
    return OnDevice(pair, work.manager.device).whole()


def packed_on(source: RowSource, device: Device) -> RowSource:
    """`source`, or a copy that the device makes if it is a small enough view of values there."""
    view = Strided.of(source)
    if view.base.size == 1 and view.device is CPU:
        view = Strided(Element(view.base, (1,)), view.shape, (0,) * len(view.shape))
    elif view is not source:
        return source
    tier = device_tier(device)
    with view.pin_on(device) as array:
        if array is None or view.nbytes > shares.REUSED_VALUE(tier.available()):
            return source
        block = DeviceBlock.create(tier, view.shape, view.dtype)
        copy_rows(view, block)
        return block
