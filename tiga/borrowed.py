"""The caller's NumPy and Torch memory, which Tiga uses without a copy.

The rule: whatever outlives the call that made it (a lazy value, the inputs of a backward pass, a
graph's layouts) holds a *snapshot*, which reads the same memory but only while that is unchanged.
A snapshot is a fingerprint, not a copy. Version counters would not do, since they miss writes
through `.data`, NumPy or a base array.
"""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from contextvars import ContextVar
from functools import partial, wraps
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, cast

import numpy as np

from tiga.dtypes import CPU, Array, Device, DeviceArray, as_dtype
from tiga.kernels.threads import run_spans, thread_count
from tiga.storage.budgets import KiB, MiB
from tiga.storage.device.accelerator import usable_device
from tiga.storage.device.blocks import OnDevice
from tiga.storage.rows import InMemory, RowSource, spans
from tiga.storage.strided import Strided, borrowed, underlying
from tiga.torch_tools import numpy_view, plain_tensor, uncompiled

if TYPE_CHECKING:
    import torch

P = ParamSpec("P")
T = TypeVar("T")

_SMALL = 64 * KiB  # hashed in a few microseconds
_HASHED_BY_A_THREAD = 4 * MiB


class ChangedError(RuntimeError):
    """A snapshot was read after its memory had changed."""


class _Call:
    """The snapshots that were made, and those that were found intact, since Tiga was called."""

    __slots__ = ("intact", "made")
    made: list[weakref.ref[_Guard]]
    intact: set[weakref.ref[_Guard]]


_call: ContextVar[_Call | None] = ContextVar("call", default=None)
current_call = _call.get


def uninterrupted(function: Callable[P, T]) -> Callable[P, T]:
    """Marks a function during which the caller cannot change its arrays.

    Inside, a snapshot is compared once, however often it is read. A new one is fingerprinted when
    the function ends, and only if it is still in use, so work that is done at once hashes nothing.
    `torch.compile` runs the function as it is.
    """

    @wraps(function)
    def run(*args: P.args, **kwargs: P.kwargs) -> T:
        if _call.get() is not None:
            return function(*args, **kwargs)
        return uncompiled(_as_one_call)(function, args, kwargs)

    return run


def _as_one_call(function: Callable[..., T], args: Any, kwargs: Any) -> T:
    token = _call.set(call := _Call())
    call.made, call.intact = [], set()
    try:
        return function(*args, **kwargs)
    finally:
        _call.reset(token)
        for reference in call.made:
            if (guard := reference()) is not None:
                guard.contents = _hash(guard.view, guard.rows)


class _Guard:
    """What some borrowed elements were when a snapshot was taken."""

    def __init__(self, view: RowSource, memory: _Lent, rows: Array | None) -> None:
        self.view, self.rows, self._tensor = view, rows, memory.versioned
        self._version = None if self._tensor is None else self._tensor._version
        self._was_read = False
        self.contents: Hashable = None
        if view.device is not CPU:  # to compare a GPU's memory, every call would wait for the GPU
            return
        # An edge function may refill a small array as it is traced, which only Torch would count.
        if (call := _call.get()) and (self._tensor is not None or memory.nbytes > _SMALL):
            call.made.append(weakref.ref(self))
        else:
            self.contents = (_hash if call else fingerprint)(view, rows)

    def check(self, is_read: bool = True) -> None:
        if self._tensor is None or self._tensor._version == self._version:
            if self.contents is None:
                return
            call, me = _call.get(), weakref.ref(self)
            # Outside a marked function, a job that reads page by page must not hash for each page.
            if me in call.intact if call else is_read and self._was_read:
                return
            if (_hash if call else fingerprint)(self.view, self.rows) == self.contents:
                self._was_read = is_read and not call
                if call:
                    call.intact.add(me)
                return
        self._was_read = False
        raise ChangedError(
            f"an array of shape {self.view.shape} was changed in place after Tiga took it, and its "
            "old values are still needed; compute the result or the gradient before you change it, "
            "or pass a copy"
        )


class _Lent(RowSource):
    """Borrowed memory: as it is now or, with a guard, as it was."""

    guard: _Guard | None = None
    versioned: torch.Tensor | None = None  # its tensor, if Torch counts the changes of that

    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        if self.guard:
            self.guard.check()
        return super().pin_on(device)

    def read(self, start: int, out: Array) -> None:
        if self.guard:
            self.guard.check()
        super().read(start, out)  # type: ignore[safe-super]


class _HostMemory(_Lent, InMemory):
    def view(self) -> Array | None:
        if self.guard:
            self.guard.check()
        return self.array if self.resident else None

    def __reduce__(self) -> tuple[Any, ...]:
        return InMemory, (self.array,)


class _TorchMemory(_HostMemory):
    """`share_memory_()` moves a tensor's elements, and frees those that its NumPy view shows."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self._tensor, self._address = tensor, tensor.data_ptr()
        self._array = array = numpy_view(tensor)
        self.shape, self.dtype, self.resident = array.shape, array.dtype, array.flags.aligned

    @property
    def array(self) -> Array:  # type: ignore[override]
        if (address := self._tensor.data_ptr()) != self._address:
            self._array, self._address = numpy_view(self._tensor), address
        return self._array

    def view(self) -> Array | None:
        if self.guard:
            self.guard.check()
        has_moved = self._tensor.data_ptr() != self._address
        return None if not self.resident else self.array if has_moved else self._array


class _DeviceMemory(_Lent, OnDevice):
    def pin_on(self, device: Device) -> AbstractContextManager[DeviceArray | None]:
        if self.size and self.array.data_ptr() == self.array.storage_offset() * self.dtype.itemsize:
            raise RuntimeError("the storage of a Torch tensor was freed while Tiga still needed it")
        return super().pin_on(device)


def plain_array(array: Array) -> Array:
    """The array as NumPy's own class, unless its subclass gives the elements another meaning."""
    if (kind := type(array)) is not np.ndarray:
        if kind.__array_ufunc__ is not np.ndarray.__array_ufunc__:
            raise TypeError(
                f"a {kind.__name__} has arithmetic of its own, which Tiga would lose; "
                "pass np.asarray() of it"
            )
        if np.ma.is_masked(array):
            raise TypeError(
                "Tiga has no masked values, and would use those under the mask; pass array.filled()"
            )
    return np.ndarray.view(array, np.ndarray)


def lend_numpy(array: Array) -> RowSource:
    """A source that reads the array as it is at the time."""
    as_dtype(array.dtype)
    return borrowed(plain_array(array), _HostMemory)


def lend_torch(tensor: torch.Tensor) -> RowSource:
    """A source that reads the tensor as it is at the time."""
    tensor = plain_tensor(tensor)
    as_dtype(tensor.dtype)
    versioned = None if tensor.is_inference() else tensor
    if tensor.is_conj() or tensor.is_neg():
        tensor = tensor.resolve_conj().resolve_neg()
    span = tensor
    if not (is_contiguous := tensor.is_contiguous()):
        reaches = ((n - 1) * step for n, step in zip(tensor.shape, tensor.stride(), strict=True))
        span = tensor.as_strided((1 + sum(reaches),), (1,))
    memory: _Lent = (
        _TorchMemory(span) if span.is_cpu else _DeviceMemory(span, usable_device(span.device))
    )
    memory.versioned = versioned
    return memory if is_contiguous else Strided(memory, tuple(tensor.shape), tensor.stride())


def is_lent(source: RowSource) -> bool:
    """Whether the source is borrowed memory, or a view of that."""
    return isinstance(underlying(source), _Lent)


def snapshot(source: RowSource, rows: Array | None = None) -> RowSource:
    """The source's present elements: reading them after a change is a RuntimeError.

    Whoever will read only some `rows` may say so. A source that is not borrowed is returned as is.
    """
    memory = source if isinstance(source, _Lent) else underlying(source)
    if not isinstance(memory, _Lent) or memory.guard:
        return source
    return _with_guard(source, _Guard(source, memory, rows))


def following(source: RowSource) -> RowSource:
    """The memory of a snapshot, as it is whenever it is read."""
    return _with_guard(source, None) if is_lent(source) else source


def checker(source: RowSource) -> Callable[[], None]:
    """`check_intact`, for a source that is checked again and again."""
    guard = getattr(underlying(source), "guard", None)
    return partial(guard.check, False) if guard else lambda: None


def check_intact(source: RowSource) -> None:
    """Raise `ChangedError` now, if the source is a snapshot of what has changed."""
    memory = source if isinstance(source, _Lent) else underlying(source)
    if isinstance(memory, _Lent) and memory.guard:
        memory.guard.check(is_read=False)


def count_write(memory: object) -> None:
    """Tell Torch that Tiga writes to its tensor, whose old values its autograd may have saved."""
    if isinstance(memory, _Lent) and memory.versioned is not None:
        sys.modules["torch"]._C._increment_version([memory.versioned])


def _with_guard(source: RowSource, guard: _Guard | None) -> RowSource:
    clone: Any = object.__new__(type(source))
    clone.__dict__.update(source.__dict__)
    if isinstance(source, _Lent):
        clone.guard = guard
    else:
        clone.base = _with_guard(clone.base, guard)
    return cast(RowSource, clone)


def fingerprint(source: RowSource, rows: Array | None = None) -> Hashable:
    """A hash of the source's elements, or of some rows, and of nothing that lies between them."""
    return uncompiled(_hash)(source, rows)


def _hash(source: RowSource, rows: Array | None) -> Hashable:
    import xxhash

    if isinstance(source, Strided):
        source, rows = _in_memory_order(source), None
    whole = source.array if isinstance(source, InMemory) and source.resident else None
    if rows is None and whole is not None and whole.nbytes <= _HASHED_BY_A_THREAD:
        return xxhash.xxh3_64_intdigest(whole.reshape(-1).view(np.uint8).data)
    with source.pin() as array:
        if array is None:
            digest, step = xxhash.xxh3_64(), _SMALL // source.dtype.itemsize
            buffer = np.empty(min(step, source.size), source.dtype)
            for begin, end in spans(source.size, step):
                source.read(begin, piece := buffer[: end - begin])
                digest.update(piece.view(np.uint8).data)
            return digest.intdigest()
        if rows is not None:
            parts = spans(len(rows), max(1, _SMALL // max(source.row_bytes, 1)))
            chosen = (array.take(rows[begin:end], 0, mode="clip") for begin, end in parts)
            return hash(tuple(xxhash.xxh3_64_intdigest(part.tobytes()) for part in chosen))
        data = array.reshape(-1).view(np.uint8).data
        if len(data) <= _HASHED_BY_A_THREAD:
            return xxhash.xxh3_64_intdigest(data)
        digests = {}

        def hash_part(begin: int, end: int) -> None:
            digests[begin] = xxhash.xxh3_64_intdigest(data[begin:end])

        run_spans(hash_part, len(data), _HASHED_BY_A_THREAD, thread_count())
        return hash(frozenset(digests.items()))


def _in_memory_order(view: Strided) -> RowSource:
    """Each element once, so that a transpose or a broadcast is hashed at the speed of its base."""
    strides = view.strides
    shape = tuple(n if step else min(n, 1) for n, step in zip(view.shape, strides, strict=True))
    order = sorted(range(len(shape)), key=lambda axis: -abs(strides[axis]))
    return Strided(view.base, shape, strides, view.offset).permuted(order)
