"""Triton's tensors for a tile of rows by edges, and the statements that make them.

A value's first two axes are the tile's rows and edges, with length 1 where it does not vary. Its
node's own axes follow, without those of length 1 and padded to powers of two. The padding, like a
lane that has no row or edge, holds anything at all; sums and stores mask it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from tiga.compiler.ir import Op
from tiga.compiler.ops.elementwise import BOOL, add, cast, where
from tiga.compiler.ops.reductions import Reduce, min_
from tiga.dtypes import NumpyDType, Shape, category
from tiga.kernels.triton import scalars

ONE = (1, 1)
LARGEST_TENSOR = 1 << 20  # elements; Triton's own limit


@dataclass(frozen=True)
class Value:
    parts: tuple[str, ...]
    shape: Shape
    dtype: NumpyDType

    @property
    def lead(self) -> Shape:
        return self.shape[:2]


@dataclass(frozen=True)
class Place:
    """A row of an array for each lane of `index`, where `mask` holds."""

    array: str
    dtype: NumpyDType
    index: Value | None = None  # None: the array's only row
    mask: Value | None = None


def padded(length: int) -> int:
    return 1 << max(length - 1, 0).bit_length()


def frame_of(shape: Shape) -> Shape:
    return tuple(padded(length) for length in shape if length != 1)


def along(frame: Shape, axis: int) -> str:
    """The positions on one axis of a frame."""
    spread = [":" if each == axis else "None" for each in range(-2, len(frame))]
    return f"tl.arange(0, {frame[axis]})[{', '.join(spread)}]"


def inside(shape: Shape, axes: Sequence[int] | None = None) -> list[str]:
    """The conditions that a position is not padding on these axes of the frame, by default all."""
    frame, lengths = frame_of(shape), [length for length in shape if length != 1]
    axes = range(len(frame)) if axes is None else axes
    return [f"({along(frame, a)} < {lengths[a]})" for a in axes if lengths[a] != frame[a]]


def _offsets(shape: Shape) -> str:
    frame, lengths = frame_of(shape), [length for length in shape if length != 1]
    strides = (math.prod(lengths[axis + 1 :]) for axis in range(len(frame)))
    return " + ".join(scaled(along(frame, axis), stride) for axis, stride in enumerate(strides))


def scaled(code: str, factor: int) -> str:
    return code if factor == 1 else f"{code} * {factor}"


def extended(value: Value, rank: int) -> Value:
    """With more axes of length 1 at the end."""
    if not (extra := rank - len(value.shape)):
        return value
    spread = ", ".join([":"] * len(value.shape) + ["None"] * extra)
    parts = tuple(f"{part}[{spread}]" for part in value.parts)
    return Value(parts, value.shape + (1,) * extra, value.dtype)


class Writer:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.widest = 1  # the most elements that a value has for one row or edge
        self._depth = 1
        self._names = itertools.count()

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head}:")
        self._depth += 1
        yield
        self._depth -= 1

    def name(self) -> str:
        return f"v{next(self._names)}"

    def let(self, code: str, shape: Shape, dtype: NumpyDType) -> Value:
        if math.prod(shape) > LARGEST_TENSOR:
            raise ValueError(
                f"a value of one row or edge has {math.prod(shape[2:])} elements once its axes are "
                f"padded to powers of two, and a GPU kernel holds at most {LARGEST_TENSOR} for all "
                "that it takes at a time; split the features among several calls"
            )
        name = self.name()
        parts = (f"{name}_re", f"{name}_im") if category(dtype) == "c" else (name,)
        self.line(f"{', '.join(parts)} = {code}")
        if shape[:2] != ONE:
            self.widest = max(self.widest, math.prod(shape[2:]) * len(parts))
        return Value(parts, shape, dtype)

    def each(self, template: str, value: Value, shape: Shape | None = None) -> Value:
        """The same expression of each part."""
        code = ", ".join(template.format(part) for part in value.parts)
        return self.let(code, shape or value.shape, value.dtype)

    def assign(self, target: Value, value: Value) -> None:
        """A variable that a loop or a branch changes must keep its shape."""
        self.line(
            f"{', '.join(target.parts)} = {', '.join(self.spread(value, target.shape).parts)}"
        )

    def full(self, number: float, shape: Shape, dtype: NumpyDType) -> Value:
        kind, numbers = scalars.computed_type(dtype), [number, 0][: scalars.part_count(dtype)]
        code = ", ".join(f"tl.full({shape}, {scalars.literal(x)}, {kind})" for x in numbers)
        return self.let(code, shape, dtype)

    def apply(self, op: Op, dtype: NumpyDType, *args: Value) -> Value:
        rank = max(len(arg.shape) for arg in args)
        args = tuple(extended(arg, rank) for arg in args)
        code = scalars.apply(op, args[-1].dtype, dtype, [p for arg in args for p in arg.parts])
        return self.let(code, np.broadcast_shapes(*(arg.shape for arg in args)), dtype)

    def convert(self, value: Value, dtype: NumpyDType) -> Value:
        return value if value.dtype == dtype else self.apply(cast, dtype, value)

    def choose(self, condition: Value, chosen: Value, other: Value) -> Value:
        return self.apply(where, chosen.dtype, condition, chosen, other)

    def masked(self, value: Value, condition: Value, fill: float) -> Value:
        return self.choose(condition, value, self.full(fill, ONE, value.dtype))

    def unpadded(self, value: Value, shape: Shape, axes: Sequence[int], fill: float) -> Value:
        """`value` at its whole frame, with `fill` in the padding of these axes of it."""
        value = self.spread(value, value.lead + frame_of(shape))
        if conditions := inside(shape, axes):
            everywhere = f"tl.broadcast_to({' & '.join(conditions)}, {ONE + value.shape[2:]})"
            return self.masked(value, self.let(everywhere, ONE + value.shape[2:], BOOL), fill)
        return value

    def spread(self, value: Value, shape: Shape) -> Value:
        if value.shape == shape:
            return value
        return self.each(f"tl.broadcast_to({{}}, {shape})", extended(value, len(shape)), shape)

    def reshape(self, value: Value, shape: Shape) -> Value:
        return (
            value if value.shape == shape else self.each(f"tl.reshape({{}}, {shape})", value, shape)
        )

    def reduce(self, reduce: Reduce, value: Value, axis: int) -> Value:
        """Over one axis of the tensor, which stays with length 1."""
        length, before, after = value.shape[axis], value.shape[:axis], value.shape[axis + 1 :]
        if length == 1:
            return value
        if reduce.combine is not add or category(value.dtype) not in "fc":
            code = f"{reduce.name}_over({{}}, {axis})"
            if value.dtype == BOOL:
                function = "min_over" if reduce is min_ else "max_over"
                code = f"{function}({{}}.to(tl.int32), {axis}) != 0"
        else:
            # The order of Triton's own sum depends on how it lays the tensor out. Pairs give the
            # same bits in every kernel, so a backward pass finds the value that a `max` chose.
            # A thread holds neighbouring features, but distant edges, so those are added first.
            steps = length.bit_length() - 1
            code = f"tl.reshape({{}}, {before + (2,) * steps + after})"
            for step in reversed(range(steps)):
                code = f"sum_over({code}, {axis if axis < 2 else axis + step})"
        shape = (*before, 1, *after)
        return self.each(f"tl.expand_dims({code}, {axis})", value, shape)

    def load(self, place: Place, shape: Shape) -> Value:
        """The rows of `place`, which have this shape."""
        return self.load_at(
            place, math.prod(shape), frame_of(shape), _offsets(shape), inside(shape)
        )

    def load_at(self, place: Place, size: int, frame: Shape, at: str, valid: list[str]) -> Value:
        shape, pointers, mask = self._pointers(place, size, frame, at, valid)
        code = ", ".join(scalars.loaded(f"tl.load({x}{mask})", place.dtype) for x in pointers)
        return self.let(code, shape, place.dtype)

    def store(self, place: Place, shape: Shape, value: Value) -> None:
        self.store_at(
            place, math.prod(shape), frame_of(shape), _offsets(shape), inside(shape), value
        )

    def store_at(
        self, place: Place, size: int, frame: Shape, at: str, valid: list[str], value: Value
    ) -> None:
        shape, pointers, mask = self._pointers(place, size, frame, at, valid)
        value = self.spread(self.convert(value, place.dtype), shape)
        for pointer, part in zip(pointers, value.parts, strict=True):
            self.line(f"tl.store({pointer}, {scalars.stored(part, place.dtype)}{mask})")

    def _pointers(
        self, place: Place, size: int, frame: Shape, at: str, valid: list[str]
    ) -> tuple[Shape, list[str], str]:
        rank, count = 2 + len(frame), scalars.part_count(place.dtype)
        index = extended(place.index or self.full(0, ONE, np.dtype(np.int64)), rank)
        pointer = f"{place.array} + {scaled(index.parts[0], size * count)}"
        if at:
            pointer += f" + {scaled(f'({at})', count)}"
        conditions = [*valid, *(extended(place.mask, rank).parts if place.mask else ())]
        mask = f", {' & '.join(conditions)}" if conditions else ""
        return index.lead + frame, [pointer, f"{pointer} + 1"][:count], mask
