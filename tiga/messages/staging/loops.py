"""Running a rewritten loop: its variables become the values that a staged loop carries."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from types import FunctionType
from typing import Any

import numpy as np

from tiga import nests
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.lookups import after_a_step
from tiga.compiler.ops.views import full_like
from tiga.messages.programs import taken
from tiga.messages.staging.conditions import Condition
from tiga.messages.staging.liveness import Variables
from tiga.messages.staging.numbers import SCALARS, Number, as_number, example
from tiga.paging.execution.pending import StagedValueError
from tiga.tensors.control import repeat, while_loop
from tiga.tensors.functions import minimum
from tiga.tensors.operands import is_torch
from tiga.tensors.regions import without_random_draws
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import UntraceableError, users_line

State = dict[str, Any]

_STEPS = "<steps>"  # the variable that counts them


@dataclass(frozen=True)
class Loop:
    """One loop in the user's source."""

    place: str
    index: str | None
    variables: Variables

    def run(
        self, extent: range | int, body: FunctionType, test: Callable[[], Condition] | None = None
    ) -> None:
        """`extent` is the range of a `for`, or the bound of a `while`."""
        if self.index and not isinstance(extent, range):
            raise TypeError(f"tg.jit needs Python's own range here{self.place}")
        if steps := extent if isinstance(extent, range) else range(extent):
            try:
                _Staging(self, steps, body, test).run()
            except (UntraceableError, StagedValueError) as error:
                raise TypeError(f"tg.jit cannot stage this: {error}{users_line(error)}") from error


class _RestartError(Exception):
    """A step showed that the loop must start from values of other types."""


class _Staging:
    """One execution of a loop. It reads and writes the variables through the body's closure."""

    def __init__(
        self, loop: Loop, steps: range, body: FunctionType, test: Callable[[], Condition] | None
    ) -> None:
        self.loop, self.steps, self.body, self.test = loop, steps, body, test
        self.cells = dict(zip(body.__code__.co_freevars, body.__closure__ or (), strict=True))
        variables, index = loop.variables, {loop.index} - {None}
        self.names = sorted(
            variables.assigned & (variables.read_first - index | variables.read_after)
        )
        self.initial = {
            name: value
            for name, value in self._variables().items()
            # What no step reads is only a default, unless it has the result's type.
            if name not in index
            and (name in variables.read_first or any(map(_is_tensor, nests.leaves(value))))
        }
        needs_index = index & (variables.read_first | (variables.read_after if test else set()))
        self.unbound = set(self.names) - self.initial.keys() - index if test else set()
        if needs_index or self.unbound or not _tensors(self.initial):
            self.initial[_STEPS] = as_number(0)

    def run(self) -> None:
        held, defaults = self._held_tensors(), dict(self._contents(self.names))
        while True:
            with suppress(_RestartError):
                final = self._staged()
                break
        if not self._held_tensors() <= held:
            raise TypeError(
                "the loop puts a tensor into a list or dict, which would happen only once; "
                f"carry it in a variable{self.loop.place}"
            )
        if not _tensors([final.get(name) for name in self.names]):
            raise TypeError(
                "the loop assigns no tensor or number that is used afterwards; "
                f"to run it as Python, move it to a helper function{self.loop.place}"
            )
        for name in self.unbound & final.keys():
            final[name] = nests.mapped(partial(self._if_assigned, name, final[_STEPS]), final[name])
        self._assign(defaults | final)
        if self.loop.index and self.loop.index not in self.loop.variables.assigned:
            last: Any = len(self.steps) - 1
            if self.test and _STEPS in final:  # a break leaves the index of the step it prevents
                last = Number(minimum(final[_STEPS], last).node)
            self.cells[self.loop.index].cell_contents = self._index(last)

    def _if_assigned(self, name: str, steps: Tensor, value: Any) -> Any:
        if not _is_tensor(value):
            return value
        text = f"{name} has no value, since the loop took no step{self.loop.place}"
        node = after_a_step(value.node, steps.node, text)
        return Number(node) if isinstance(value, Number) else wrap(node)

    def _staged(self) -> State:
        values, count = _tensors(self.initial), len(self.steps)
        if self.test is None:
            return self._state(repeat(values, self._step, iterations=count))
        return self._state(while_loop(values, self._goes_on, self._step, max_iterations=count))

    def _goes_on(self, *values: Tensor) -> Tensor:
        assert self.test
        self._enter(values)
        return Tensor(as_node(self.test()))

    def _step(self, *values: Tensor) -> list[Tensor]:
        before = self._enter(values)
        without_random_draws(self.body, lambda: (self._enter(values), self.body()))
        after = self._variables() | ({_STEPS: before[_STEPS] + 1} if _STEPS in before else {})
        starts = {name: self._start(name, after) for name in (*self.initial, *after)}
        if list(map(id, nests.leaves(starts))) != list(map(id, nests.leaves(self.initial))):
            self.initial = starts
            raise _RestartError
        pairs = (pair for name in starts for pair in _paired(starts[name], after[name]))
        return [
            Tensor(ew.conform(new.node, old.node.shape, old.node.dtype))
            for old, new in pairs
            if _is_tensor(old)
        ]

    def _start(self, name: str, after: State) -> Any:
        """What variable `name` must be before the loop, to have the type that a step gives it."""
        if name not in self.initial:
            return nests.mapped(_zeros_like, after[name])
        if name not in after or _shape_of(self.initial[name]) != _shape_of(after[name]):
            raise ValueError(
                f"a step deletes {name} or changes its length or keys, "
                f"but a loop carries the same tensors throughout{self.loop.place}"
            )
        pairs = _paired(self.initial[name], after[name])
        return nests.mapped(lambda _: self._widened(name, *next(pairs)), self.initial[name])

    def _widened(self, name: str, old: Any, new: Any) -> Any:
        if not (_is_tensor(old) and _is_tensor(new)):
            if old is new or (isinstance(old, str) and old == new):
                return old
            raise TypeError(
                f"{name} is a {_described(old)} before a step and another {_described(new)} after "
                f"it, but a loop can change only tensors and numbers{self.loop.place}"
            )
        a, b = old.node, new.node
        if isinstance(old, Number) and isinstance(new, Number):
            dtype = np.promote_types(a.dtype, b.dtype)
            return old if dtype == a.dtype else Number(ew.cast(a, dtype))
        if isinstance(old, Number):
            return wrap(ew.conform(a, b.shape, ew.common_dtype([example(a), b])))
        if isinstance(new, Number):
            is_kept = not a.shape and ew.common_dtype([a, example(b)]) == a.dtype
        else:
            is_kept = (a.shape, a.dtype) == (b.shape, b.dtype)
        if not is_kept:
            raise ValueError(
                f"{name} is a {a} before a step and a {b} after it, "
                f"but a carried value must keep its shape and dtype{self.loop.place}"
            )
        return old

    def _state(self, values: Sequence[Tensor]) -> State:
        """The variables, with `values` in place of the tensors that they start with."""
        nodes = (value.node for value in values)

        def replaced(old: Any) -> Any:
            if not _is_tensor(old):
                return old
            return Number(next(nodes)) if isinstance(old, Number) else wrap(next(nodes))

        return {name: nests.mapped(replaced, value) for name, value in self.initial.items()}

    def _enter(self, values: Sequence[Tensor]) -> State:
        self._assign(state := self._state(values))
        if self.loop.index and _STEPS in state:
            self.cells[self.loop.index].cell_contents = self._index(state[_STEPS])
        return state

    def _index(self, step: Any) -> Any:
        start, stride = self.steps.start, self.steps.step
        return step if (start, stride) == (0, 1) else start + stride * step

    def _assign(self, state: State) -> None:
        for name in self.loop.variables.assigned:
            if name in state:
                self.cells[name].cell_contents = state[name]
            else:
                del self.cells[name].cell_contents

    def _contents(self, names: Sequence[str]) -> Iterator[tuple[str, Any]]:
        for name in names:
            with suppress(ValueError):  # it has no value
                yield name, self.cells[name].cell_contents

    def _variables(self) -> State:
        return {name: nests.mapped(_carried, x) for name, x in self._contents(self.names)}

    def _held_tensors(self) -> set[Tensor]:
        others = self.cells.keys() - self.loop.variables.assigned - {self.loop.index}
        return set(_tensors([value for _, value in self._contents(list(others))]))


def _is_tensor(value: object) -> bool:
    return isinstance(value, Tensor)


def _tensors(nest: Any) -> list[Tensor]:
    return list(filter(_is_tensor, nests.leaves(nest)))


def _carried(value: Any) -> Any:
    if isinstance(value, SCALARS):
        return as_number(value)
    return wrap(taken(value)) if is_torch(value) or isinstance(value, np.ndarray) else value


def _zeros_like(value: Any) -> Any:
    if not _is_tensor(value):
        return value
    return (Number if isinstance(value, Number) else wrap)(full_like(value.node, 0))


def _shape_of(nest: Any) -> Any:
    return nests.mapped(lambda _: None, nest)


def _paired(old: Any, new: Any) -> Iterator[tuple[Any, Any]]:
    """The leaves of two nests of the same structure, in the order of the first."""
    if isinstance(old, dict | tuple | list):
        for key in old if isinstance(old, dict) else range(len(old)):
            yield from _paired(old[key], new[key])
    else:
        yield old, new


def _described(value: Any) -> str:
    return str(value.node) if _is_tensor(value) else type(value).__name__
