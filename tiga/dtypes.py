"""Element types and devices."""

from __future__ import annotations

import re
from collections.abc import Hashable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
DeviceArray = Any
"""A Torch tensor on a GPU."""
Shape = tuple[int, ...]
NumpyDType = np.dtype[Any]


@dataclass(frozen=True)
class DType:
    """One of the eight element types. NumPy accepts it wherever it takes a dtype."""

    name: str

    @property
    def dtype(self) -> NumpyDType:
        return np.dtype(self.name)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __repr__(self) -> str:
        return f"tiga.{self.name}"


float16 = DType("float16")
float32 = DType("float32")
float64 = DType("float64")
complex64 = DType("complex64")
complex128 = DType("complex128")
int32 = DType("int32")
int64 = DType("int64")
bool_ = DType("bool")

DTYPES = {
    each.name: each
    for each in (float16, float32, float64, complex64, complex128, int32, int64, bool_)
}


def as_dtype(value: Any) -> DType:
    """The element type that a Tiga, NumPy or Torch dtype, or its name, stands for."""
    if isinstance(value, DType):
        return value
    name = _name_of(value) if type(value).__hash__ else str(value)  # type: ignore[truthy-function]
    if found := DTYPES.get(name.removeprefix("torch.")):
        return found
    raise TypeError(f"dtype {name} is not supported; use one of {', '.join(DTYPES)}")


@lru_cache(maxsize=64, typed=True)
def _name_of(dtype: Hashable) -> str:
    """NumPy and Torch work it out anew each time."""
    return np.dtype(dtype).name if isinstance(dtype, (np.dtype, type)) else str(dtype)


@dataclass(frozen=True)
class Device:
    """Where a value is computed: `"cpu"`, or `"cuda"` with an index."""

    type: str = "cpu"
    index: int = 0

    def __str__(self) -> str:
        return "cpu" if self.type == "cpu" else f"{self.type}:{self.index}"

    def __reduce__(self) -> tuple[Any, ...]:
        return as_device, (str(self),)


CPU = Device()


def as_device(value: object) -> Device:
    """The CPU is always the one object, so `is CPU` tells it."""
    if value is CPU:
        return CPU
    match = re.fullmatch(r"(cpu|cuda)(?::(\d+))?", str(value))
    if not match:
        raise ValueError(f"unknown device {value!r}; use 'cpu', 'cuda' or 'cuda:N'")
    return CPU if match[1] == "cpu" else Device("cuda", int(match[2] or 0))
