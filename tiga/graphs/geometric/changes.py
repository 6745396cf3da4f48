"""Noticing a change in what a search depends on: arrays, and all that its rules close over."""

from __future__ import annotations

import gc
import sys
from collections.abc import Iterable, Iterator
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from tiga.borrowed import fingerprint, is_lent, lend_numpy, lend_torch
from tiga.dtypes import CPU
from tiga.graphs.graph import Graph
from tiga.paging.execution.records import value_of
from tiga.storage.strided import underlying
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor

_MOST_OBJECTS = 50_000
_LIBRARIES = {*sys.stdlib_module_names, "numpy", "scipy", "torch", "tiga"}
_WITHOUT_HIDDEN_STATE = {"builtins", "_abc", "_thread", "numpy", "torch"}
_CONSTANTS = int, float, complex, str, bytes, np.generic, type(None), CodeType, Graph


class Inputs:
    """The `arrays` of one search, and all that `others` lead to."""

    def __init__(self, arrays: list[Tensor], others: list[object]) -> None:
        self.arrays, self._others = arrays, others
        self._seen: tuple[list[object], Reachable] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy has seen nothing yet."""
        return Inputs, (self.arrays, self._others)

    def record(self) -> None:
        self._seen = self._versions(), Reachable(self._others)

    def have_changed(self) -> bool:
        if self._seen is None:
            return True
        versions, reachable = self._seen
        return versions != self._versions() or reachable.differs_from(Reachable(self._others))

    def are_opaque(self) -> bool:
        """Whether there may have been a change that cannot be seen."""
        return self._seen is not None and self._seen[1].is_opaque

    def check(self) -> None:
        """For a prepared value, which holds the edges and cannot search again."""
        if self.have_changed():
            raise RuntimeError(
                "the positions or rules of a radius or kNN graph were changed after this value was "
                "prepared; use MessagePassing.prepare, which searches for neighbours again"
            )

    def _versions(self) -> list[object]:
        return [_version(array) for array in self.arrays]


def _version(tensor: Tensor) -> object:
    """A borrowed array has a new node after a change, but on a GPU only if Torch counted that.

    A native one changes only by a store from the tile language.
    """
    node = tensor.node
    if (value := value_of(node)) is None:
        return node, 0
    if is_lent(value) and node.device not in (None, CPU):
        return node, fingerprint(value)
    return node, underlying(value).writes


class Reachable:
    """The objects that `roots` lead to, and a fingerprint of each array among them.

    A function leads to its closure, its defaults and the globals that it names. If an object keeps
    its state out of sight, or there are too many, the whole `is_opaque`.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.is_opaque = False
        self._objects, self._fingerprints = list(roots), list[object]()
        self._names, self._modules = set[str](), list[ModuleType]()
        seen, done = set[int](), 0
        while done < len(self._objects) and not self.is_opaque:
            value, done = self._objects[done], done + 1
            if id(value) not in seen and not isinstance(value, _CONSTANTS):
                seen.add(id(value))
                self._objects += self._parts(value)
            self.is_opaque |= len(self._objects) > _MOST_OBJECTS
        if self.is_opaque:
            self._objects, self._fingerprints = [], []

    def differs_from(self, other: Reachable) -> bool:
        mine, others = ([*map(id, x._objects), *x._fingerprints] for x in (self, other))
        return mine != others

    def _parts(self, value: Any) -> Iterable[object]:
        if isinstance(value, Tensor):
            self._fingerprints.append(_version(value))
            return ()
        if isinstance(value, np.ndarray) or is_torch(value):
            self._fingerprints.append((value.shape, value.dtype, self._contents(value)))
            return ()
        if isinstance(value, FunctionType):
            return [*self._read_by(value)]
        if isinstance(value, ModuleType):
            if _package(value.__name__) in _LIBRARIES:
                return ()
            self._modules.append(value)
            return _named(vars(value), self._names)
        if isinstance(value, type):
            is_library = _package(value.__module__) in _LIBRARIES
            return () if is_library else [*vars(value).values(), *value.__bases__]
        if isinstance(value, dict):  # the collector skips keys that are text
            return [*value, *gc.get_referents(value)]
        has_attributes = hasattr(value, "__dict__")  # first, since asking may create it
        parts = gc.get_referents(value)
        is_foreign = _package(type(value).__module__) not in _WITHOUT_HIDDEN_STATE
        is_bare = not has_attributes and all(x is type(value) for x in parts)
        self.is_opaque |= isinstance(value, bytearray | memoryview) or (is_foreign and is_bare)
        return parts

    def _contents(self, array: Any) -> object:
        try:
            return fingerprint(lend_torch(array) if is_torch(array) else lend_numpy(array))
        except TypeError:  # of a type that Tiga does not compute with
            self.is_opaque |= is_torch(array) or array.dtype.hasobject
            return None if self.is_opaque else hash(array.tobytes())

    def _read_by(self, function: FunctionType) -> Iterator[object]:
        yield from (function.__code__, function.__closure__, function.__dict__)
        yield from (function.__defaults__, function.__kwdefaults__)
        if _package(function.__globals__.get("__name__")) not in _LIBRARIES:
            names = set(_names_in(function.__code__))
            yield from _named(function.__globals__, names)
            for module in self._modules:
                yield from _named(vars(module), names - self._names)
            self._names |= names


def _names_in(code: CodeType) -> Iterator[str]:
    """Of globals and attributes. Any text may be one too, through `getattr`."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        elif isinstance(constant, str):
            yield constant


def _named(namespace: dict[str, Any], names: set[str]) -> list[object]:
    return [namespace[name] for name in sorted(names & namespace.keys())]


def _package(module: object) -> str:
    return str(module).partition(".")[0]
