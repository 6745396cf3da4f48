"""The base of every sink that writes a user's file."""

from __future__ import annotations

import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

import numpy as np

from tiga.dtypes import Array, NumpyDType
from tiga.storage.budgets import KiB
from tiga.storage.rows import InMemory, spans

CONVERSION_BYTES = 256 * KiB

Put = Callable[[Array], None]


class OrderedSink:
    """Takes pieces in order, and hands them to `put` as flat, contiguous arrays of `dtype`.

    A piece of another type or layout is converted `conversion_bytes` at a time.
    """

    def __init__(
        self,
        dtype: NumpyDType,
        put: Put,
        conversion_bytes: int = CONVERSION_BYTES,
        capacity: float = math.inf,
    ) -> None:
        self.dtype, self._put, self._capacity = dtype, put, capacity
        self._step = max(conversion_bytes // dtype.itemsize, 1)
        self.count = 0

    def pin(self) -> AbstractContextManager[Array | None]:
        return nullcontext()

    def write(self, start: int, values: Array) -> None:
        if start != self.count:
            raise ValueError(f"a file is written in order: element {self.count} next, not {start}")
        if start + values.size > self._capacity:
            raise ValueError(f"the file holds {self._capacity} values, not {start + values.size}")
        if not values.size:
            return
        if not np.can_cast(values.dtype, self.dtype, "same_kind"):
            raise TypeError(f"{values.dtype} values cannot be stored as {self.dtype}; convert them")
        if values.dtype == self.dtype and values.flags.c_contiguous:
            self._put(values.reshape(-1))
        else:
            source, buffer = InMemory(values), np.empty(min(values.size, self._step), self.dtype)
            for begin, end in spans(values.size, self._step):
                source.read(begin, buffer[: end - begin])
                self._put(buffer[: end - begin])
        self.count += values.size

    def require_count(self, expected: int, what: str) -> None:
        if self.count != expected:
            raise ValueError(f"{what} needs {expected} values, but was given {self.count}")
