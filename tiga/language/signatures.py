"""The annotations of a tiled function, and what `tg.jit` makes of a function that has them."""

from __future__ import annotations

import enum
import inspect
import time
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from types import MethodType
from typing import Any

from tiga.compiler.specs import Annotation, Dim, TensorSpec
from tiga.dtypes import DType, Shape, as_dtype
from tiga.language.views import make_ptr
from tiga.storage.memory.scope import current_scope
from tiga.tensors.creation import adopt


class Direction(enum.Flag):
    """How a profile labels an argument. It does not limit what the function may do."""

    Input = enum.auto()
    Output = enum.auto()


class Size(enum.Enum):
    """A length that is known only at the call. Each new `STATIC` one makes a variant."""

    DYNAMIC = enum.auto()
    STATIC = enum.auto()


Input, Output = Direction.Input, Direction.Output
DYNAMIC, STATIC = Size.DYNAMIC, Size.STATIC


class _Parameter(Annotation):
    def __init__(self, dtype: DType, direction: Direction = Input) -> None:
        if not isinstance(direction, Direction):
            raise TypeError(f"a direction is tl.Input or tl.Output, not {direction!r}")
        self.dtype, self.direction = as_dtype(dtype), direction

    def __class_getitem__(cls, parts: Any) -> _Parameter:
        return cls(*parts) if isinstance(parts, tuple) else cls(parts)

    @staticmethod
    def wrap(function: Callable[..., Any], annotations: Mapping[str, Any]) -> TiledFunction:
        """What `tg.jit` returns for a function with such annotations."""
        return TiledFunction(function, annotations)

    def accept(self, value: Any, name: str, lengths: dict[str, int]) -> tuple[Any, Shape]:
        """The checked argument as the function gets it, and its static lengths."""
        raise NotImplementedError


class Tensor(_Parameter):
    """`Tensor[shape, dtype]` or `Tensor[shape, dtype, direction]`: a tensor parameter.

    A length is a number, `DYNAMIC`, `STATIC`, or a `Dim`, which is dynamic and is the same wherever
    it occurs. A final `...` stands for any further axes, all static.
    """

    def __init__(self, shape: Sequence[Any], dtype: DType, direction: Direction = Input) -> None:
        super().__init__(dtype, direction)
        self.shape = tuple(shape)
        if ... in self.shape[:-1]:
            raise ValueError(f"... may only be the last entry of a shape, and this is {shape}")
        if 0 in TensorSpec([n for n in self.shape if not isinstance(n, Size) and n != ...]).shape:
            raise ValueError(f"a fixed length must be positive, and this shape is {shape}")

    def accept(self, value: Any, name: str, lengths: dict[str, int]) -> tuple[Any, Shape]:
        """The checked argument as a `tg.Tensor`, and its static lengths."""
        tensor, sizes = adopt(value, name), list(self.shape)
        if ... in sizes:
            sizes[-1:] = [STATIC] * (tensor.ndim - len(sizes) + 1)
        shape = [Dim(f"{name}[{i}]", 0) if isinstance(n, Size) else n for i, n in enumerate(sizes)]
        TensorSpec(shape, dtype=self.dtype).check(tensor, name, lengths)
        return tensor, tuple(
            n for n, size in zip(tensor.shape, sizes, strict=True) if size is STATIC
        )


class Ptr(_Parameter):
    """`Ptr[dtype]` or `Ptr[dtype, direction]`: a parameter that takes a pointer or a tensor's."""

    def accept(self, value: Any, name: str, lengths: dict[str, int]) -> tuple[Any, Shape]:
        """The checked argument as a pointer, which has no static lengths."""
        pointer = make_ptr(value)
        if pointer.dtype != self.dtype:
            raise TypeError(f"{name} must point to {self.dtype}, not to {pointer.dtype}")
        return pointer, ()


class TiledFunction:
    """Checks its arguments, then runs the function as ordinary Python."""

    def __init__(self, function: Callable[..., Any], annotations: Mapping[str, _Parameter]) -> None:
        update_wrapper(self, function)
        self._function, self._signature = function, inspect.signature(function)
        self._parameters = {name: each for name, each in annotations.items() if name != "return"}
        self._variants: list[dict[str, Shape]] = []
        self._calls = 0
        self.profile: dict[str, Any] | None = None

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call, lengths, variant = self._signature.bind(*args, **kwargs), dict[str, int](), {}
        call.apply_defaults()
        given = call.arguments
        for name, parameter in self._parameters.items():
            given[name], variant[name] = parameter.accept(given[name], name, lengths)
        if variant not in self._variants:
            self._variants.append(variant)
        self._calls += 1

        traffic, started = current_scope().traffic, time.perf_counter()
        read, written = traffic.bytes_read, traffic.bytes_written
        result = self._function(*call.args, **call.kwargs)
        self.profile = {
            "inputs": self._sizes(given, Input),
            "outputs": self._sizes(given, Output),
            "bytes_read": traffic.bytes_read - read,
            "bytes_written": traffic.bytes_written - written,
            "seconds": time.perf_counter() - started,
        }
        return result

    def _sizes(self, given: Mapping[str, Any], direction: Direction) -> dict[str, int]:
        parameters = self._parameters.items()
        return {name: given[name].nbytes for name, x in parameters if direction in x.direction}

    @property
    def variants(self) -> tuple[dict[str, Shape], ...]:
        """The static lengths of the arguments, for each combination that a call has had."""
        return tuple(self._variants)

    @property
    def cache_info(self) -> dict[str, int]:
        """How many calls had the static lengths of an earlier one, and how many had new ones."""
        count = len(self._variants)
        return {"hits": self._calls - count, "misses": count, "variants": count}
