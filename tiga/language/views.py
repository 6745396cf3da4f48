"""Pointers, and tensors that look at the memory of others through a shape and strides."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tiga.dtypes import DType, Shape, as_dtype
from tiga.language.memory import Reinterpreted, allocated
from tiga.storage.rows import RowSource, Window
from tiga.storage.strided import Strided, contiguous_strides
from tiga.tensors.creation import adopt
from tiga.tensors.following import Borrowed
from tiga.tensors.operands import as_shape, integers
from tiga.tensors.tensor import Tensor


@dataclass(frozen=True, repr=False)
class Pointer:
    """A place in `memory`, and the part of it that may be reached from there. All in bytes."""

    memory: RowSource
    dtype: DType
    begin: int
    address: int
    end: int

    def __repr__(self) -> str:
        place = f"byte {self.address - self.begin} of {self.end - self.begin}"
        return f"Pointer({self.dtype.name}, {place})"

    @property
    def nbytes(self) -> int:
        """The bytes from here to the end."""
        return self.end - self.address


class _View(Borrowed):
    """A tensor whose strides the user chose, so that its pointer holds no surprise."""


def make_ptr(value: Any, dtype: DType | None = None) -> Pointer:
    """The address of a tensor's first element, or a pointer's. `dtype` converts no data."""
    pointer = value if isinstance(value, Pointer) else _first_element(adopt(value, "the source"))
    pointer = replace(pointer, dtype=as_dtype(dtype or pointer.dtype))
    if pointer.address % pointer.dtype.itemsize:
        raise ValueError(f"byte {pointer.address} is not aligned for {pointer.dtype.name}")
    return pointer


def addptr(ptr: Pointer, elements: int) -> Pointer:
    """The pointer that is `elements` further on. It may be just past the last element."""
    if not isinstance(ptr, Pointer):
        raise TypeError(f"addptr takes a pointer from make_ptr, not {type(ptr).__name__}")
    address = ptr.address + operator.index(elements) * ptr.dtype.itemsize
    if not ptr.begin <= address <= ptr.end:
        raise ValueError(f"{elements} elements from {ptr} is out of bounds")
    return replace(ptr, address=address)


def make_tensor(
    ptr_or_tensor: Any,
    shape: Sequence[int],
    stride: Sequence[int] | None = None,
    dtype: DType | None = None,
) -> Tensor:
    """A view of the same memory. Strides count elements, and are row-major by default."""
    pointer, shape = make_ptr(ptr_or_tensor, dtype), as_shape(shape)
    strides = contiguous_strides(shape) if stride is None else integers([stride])
    if len(strides) != len(shape):
        raise ValueError(f"the shape {shape} needs {len(shape)} strides, not {strides}")
    width, memory = pointer.dtype.itemsize, pointer.memory
    begin, end = _span(pointer.address, shape, strides, width)
    if begin < pointer.begin or end > pointer.end:
        raise ValueError(
            f"a view of shape {shape} and strides {strides} at {pointer} is out of bounds: "
            f"it takes bytes {begin - pointer.begin} to {end - pointer.begin}"
        )
    if memory.dtype != pointer.dtype.dtype:
        memory = Reinterpreted(memory, pointer.dtype.dtype)
    view = Strided(memory, shape, strides, pointer.address // width)
    return _View(Window(memory, shape, view.offset) if _is_dense(view) else view)


def _first_element(tensor: Tensor) -> Pointer:
    view, width = allocated(tensor), tensor.dtype.itemsize
    if not isinstance(tensor, _View) and not _is_dense(view):
        raise ValueError(
            f"this {tensor.node} is not row-major in memory (a transpose, a slice or a "
            "Fortran-order array), so a pointer would not meet its elements in order; copy it first"
        )
    memory = view.base.base if isinstance(view.base, Reinterpreted) else view.base
    begin, end = _span(view.offset * width, view.shape, view.strides, width)
    return Pointer(memory, tensor.dtype, begin, view.offset * width, end)


def _span(address: int, shape: Shape, strides: Shape, width: int) -> tuple[int, int]:
    """The first byte of a view, and the one after its last."""
    if 0 in shape:
        return address, address
    reaches = [(length - 1) * step * width for length, step in zip(shape, strides, strict=True)]
    below, above = (sum(extreme(reach, 0) for reach in reaches) for extreme in (min, max))
    return address + below, address + above + width


def _is_dense(view: Strided) -> bool:
    steps = zip(view.shape, view.strides, contiguous_strides(view.shape), strict=True)
    return not view.size or all(length == 1 or step == dense for length, step, dense in steps)
