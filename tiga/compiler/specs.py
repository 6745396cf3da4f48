"""Symbolic shapes: what a function accepts, checked before anything is compiled for it."""

from __future__ import annotations

import inspect
import re
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import Any

from tiga.dtypes import Device, DType, Shape, as_device, as_dtype, float32


def _count(value: Any, what: str, least: int = 0) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{what} must be an integer, not {value!r}")
    if int(value) < least:
        raise ValueError(f"{what} must be at least {least}, not {value}")
    return int(value)


@dataclass(frozen=True)
class Dim:
    """A length between inclusive bounds. Wherever its name occurs, it is the same length."""

    name: str
    minimum: int = 1
    maximum: int | None = None
    multiple_of: int = 1

    def __post_init__(self) -> None:
        if not isinstance(self.name, str) or not self.name:
            raise ValueError(f"a Dim needs a name, not {self.name!r}")
        least = _count(self.minimum, f"the minimum of {self.name}")
        step = _count(self.multiple_of, f"multiple_of of {self.name}", 1)
        if self.maximum is not None:
            _count(self.maximum, f"the maximum of {self.name}", least + -least % step)

    def violation(self, length: int) -> str | None:
        """The guard that `length` fails, in words."""
        if length < self.minimum:
            return f"at least {self.minimum}"
        if self.maximum is not None and length > self.maximum:
            return f"at most {self.maximum}"
        return f"a multiple of {self.multiple_of}" if length % self.multiple_of else None


@dataclass(frozen=True)
class TensorSpec:
    """The tensors that one argument may be. A dtype or device of None accepts any."""

    shape: Sequence[int | Dim]
    _: KW_ONLY
    dtype: DType | None = float32
    device: str | Device | None = None

    def __post_init__(self) -> None:
        shape = tuple(n if isinstance(n, Dim) else _count(n, "a length") for n in self.shape)
        object.__setattr__(self, "shape", shape)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", as_dtype(self.dtype))
        if self.device is not None:
            object.__setattr__(self, "device", as_device(self.device))

    def check(self, value: Any, what: str, lengths: dict[str, int]) -> None:
        """Refuse a `value` that does not match, and add the symbols that it binds to `lengths`."""
        if not all(hasattr(value, name) for name in ("shape", "dtype", "device")):
            raise TypeError(f"{what} must be a tensor, not {type(value).__name__}")
        if self.dtype not in (None, as_dtype(value.dtype)):
            raise TypeError(f"{what} must have dtype {self.dtype}, not {value.dtype}")
        if self.device not in (None, as_device(value.device)):
            raise ValueError(f"{what} must be on {self.device}, not {value.device}")
        shape = tuple(value.shape)
        if len(shape) != len(self.shape):
            raise ValueError(f"{what} must have rank {len(self.shape)}, but its shape is {shape}")
        for axis, (wanted, length) in enumerate(zip(self.shape, shape, strict=True)):
            if not isinstance(wanted, Dim):
                fault = None if length == wanted else str(wanted)
            elif lengths.setdefault(wanted.name, length) != length:
                fault = f"{wanted.name}, which is already {lengths[wanted.name]}"
            else:
                fault = wanted.violation(length)
            if fault:
                raise ValueError(f"axis {axis} of {what} must be {fault}, but its shape is {shape}")


@dataclass(frozen=True)
class ShapeBinding(Mapping[str, int]):
    """The length of each symbol, by name, and the concrete arguments that follow from them."""

    lengths: tuple[tuple[str, int], ...]
    shapes: tuple[Shape, ...]
    dtypes: tuple[DType, ...]
    devices: tuple[Device, ...]

    def __getitem__(self, symbol: str | Dim) -> int:
        return dict(self.lengths)[symbol.name if isinstance(symbol, Dim) else symbol]

    def __iter__(self) -> Iterator[str]:
        return (name for name, _ in self.lengths)

    def __len__(self) -> int:
        return len(self.lengths)


class ShapeSpecializer:
    """Checks its arguments against `specs`, and calls what `compiler` made for their shapes."""

    def __init__(
        self, specs: Sequence[TensorSpec], compiler: Callable[[ShapeBinding], Callable[..., Any]]
    ) -> None:
        self.specs, self._compiler = tuple(specs), compiler
        if not all(isinstance(spec, TensorSpec) for spec in self.specs):
            raise TypeError(f"specs has one TensorSpec for each argument, not {specs!r}")
        if not callable(compiler):
            raise TypeError(f"compiler is a function of a ShapeBinding, not {compiler!r}")
        self._variants: dict[ShapeBinding, Callable[..., Any]] = {}
        self._hits = 0

    def bind(self, *values: Any) -> ShapeBinding:
        if len(values) != len(self.specs):
            raise TypeError(f"expected {len(self.specs)} tensors, not {len(values)}")
        lengths: dict[str, int] = {}
        for position, (spec, value) in enumerate(zip(self.specs, values, strict=True)):
            spec.check(value, f"argument {position}", lengths)
        return ShapeBinding(
            tuple(lengths.items()),
            tuple(tuple(value.shape) for value in values),
            tuple(as_dtype(value.dtype) for value in values),
            tuple(as_device(value.device) for value in values),
        )

    def __call__(self, *values: Any) -> Any:
        binding = self.bind(*values)
        if binding in self._variants:
            self._hits += 1
        elif callable(variant := self._compiler(binding)):
            self._variants[binding] = variant
        else:
            raise TypeError(f"compiler must return a function, not {type(variant).__name__}")
        return self._variants[binding](*values)

    @property
    def cache_info(self) -> dict[str, int]:
        return {"hits": self._hits, "misses": len(self._variants), "variants": len(self._variants)}


class Annotation:
    """The annotation of a parameter, by which a higher layer takes a function from `tg.jit`."""

    @staticmethod
    def wrap(function: Callable[..., Any], annotations: Mapping[str, Any]) -> Callable[..., Any]:
        raise NotImplementedError


def claimed(function: Callable[..., Any]) -> Callable[..., Any] | None:
    """`function` as its `Annotation`s would have it run, or None if it has none."""
    written = {
        name: _evaluated(x, function) for name, x in inspect.get_annotations(function).items()
    }
    found = {name: each for name, each in written.items() if isinstance(each, Annotation)}
    return next(iter(found.values())).wrap(function, found) if found else None


def _evaluated(annotation: object, function: Callable[..., Any]) -> object:
    """A postponed annotation's value if it is one of ours. Others may name what is not imported."""
    if not isinstance(annotation, str) or not (head := re.match(r"[\w.]+(?=[\[(])", annotation)):
        return annotation
    function = inspect.unwrap(function)
    frame: Any = sys._getframe()
    while frame and function.__code__ not in frame.f_code.co_consts:
        frame = frame.f_back
    names = function.__globals__ | dict(frame.f_locals if frame else {})
    try:
        kind = eval(head[0], names)
    except (NameError, AttributeError):
        return annotation
    is_ours = isinstance(kind, type) and issubclass(kind, Annotation)
    return eval(annotation, names) if is_ours else annotation
