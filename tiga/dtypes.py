"""Element types and devices."""

from __future__ import annotations

import re
import sys
from collections.abc import Callable, Hashable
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
    """An element type. NumPy accepts it wherever it takes a dtype."""

    name: str

    @property
    def dtype(self) -> NumpyDType:
        if self.name == "bfloat16":
            import ml_dtypes  # noqa: F401  (it teaches NumPy the name)
        return np.dtype(self.name)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    def __repr__(self) -> str:
        return f"tiga.{self.name}"


float16 = DType("float16")
bfloat16 = DType("bfloat16")
float32 = DType("float32")
float64 = DType("float64")
complex64 = DType("complex64")
complex128 = DType("complex128")
int8 = DType("int8")
uint8 = DType("uint8")
int16 = DType("int16")
int32 = DType("int32")
uint32 = DType("uint32")
int64 = DType("int64")
bool_ = DType("bool")

DTYPES = {
    each.name: each
    for each in (
        *(float16, bfloat16, float32, float64, complex64, complex128),
        *(int8, uint8, int16, int32, uint32, int64, bool_),
    )
}

HALVES = "eE"
"""The `char` of float16 and of bfloat16. Both are computed in float32, and rounded."""


class _Categories(dict[NumpyDType, str]):
    def __missing__(self, dtype: NumpyDType) -> str:
        self[dtype] = "f" if dtype.name == "bfloat16" else dtype.kind.replace("u", "i")
        return self[dtype]


category: Callable[[NumpyDType], str] = _Categories().__getitem__
"""A dtype's `kind`, but "f" for bfloat16 too, and "i" for unsigned integers too."""


def finfo(dtype: NumpyDType) -> np.finfo[Any]:
    """`np.finfo`, which in older releases does not know bfloat16."""
    library: Any = sys.modules["ml_dtypes"] if dtype.name == "bfloat16" else np
    return library.finfo(dtype)  # type: ignore[no-any-return]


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
