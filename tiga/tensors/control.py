"""Staged loops: the body is traced and planned once, however many steps there are."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from numbers import Integral
from typing import Any

from tiga.compiler import control
from tiga.compiler.ir import Node
from tiga.tensors.operands import parts_of
from tiga.tensors.regions import run_if_collective, trace_regions, without_random_draws
from tiga.tensors.tensor import Tensor, wrap

Carried = Tensor | Sequence[Tensor]


def repeat(initial: Carried, body: Callable[..., Carried], *, iterations: int) -> Any:
    """`body` applied `iterations` times. It takes and returns one tensor for each of `initial`."""
    values, count = _nodes(initial), step_count(iterations, "iterations")
    (region,), outer = trace_regions(values, _checked_body(body, values))
    return _like(initial, control.repeat(control.Steps(region, None, count), (*values, *outer)))


def while_loop(
    initial: Carried,
    condition: Callable[..., Tensor],
    body: Callable[..., Carried],
    *,
    max_iterations: int,
) -> Any:
    """`body` applied while `condition` gives a true bool scalar, at most `max_iterations` times."""
    values, limit = _nodes(initial), step_count(max_iterations, "max_iterations")
    (test, region), outer = trace_regions(
        values, _checked_condition(condition), _checked_body(body, values)
    )
    return _like(initial, control.while_(control.Steps(region, test, limit), (*values, *outer)))


def reporting_loop(
    initial: Sequence[Tensor],
    condition: Callable[..., Tensor],
    body: Callable[..., Sequence[Tensor]],
    limit: int,
    progress: Callable[[], object] | None,
) -> Any:
    """`while_loop` for Tiga's own functions, which calls `progress` after each step.

    They are not checked: the check for random draws would blame them for another thread's.
    """
    values = _nodes(initial)
    (test, region), outer = trace_regions(
        values, lambda *state: [condition(*state).node], lambda *state: _nodes(body(*state))
    )
    steps = control.Steps(region, test, limit, progress)
    return _like(initial, control.while_(steps, (*values, *outer)))


class Repeat:
    """`tg.repeat` as a class: write `body`, and keep its constants as attributes."""

    def body(self, *state: Any) -> Any:
        """The carried values after one step."""
        raise NotImplementedError(f"{type(self).__name__} needs a body(self, ...) method")

    def __call__(self, initial: Carried, *, iterations: int) -> Any:
        return repeat(initial, self.body, iterations=iterations)


class While:
    """`tg.while_loop` as a class: write `condition` and `body`."""

    def condition(self, *state: Any) -> Any:
        """Whether to take another step, as a bool scalar."""
        raise NotImplementedError(f"{type(self).__name__} needs a condition(self, ...) method")

    def body(self, *state: Any) -> Any:
        """The carried values after one step."""
        raise NotImplementedError(f"{type(self).__name__} needs a body(self, ...) method")

    def __call__(self, initial: Carried, *, max_iterations: int) -> Any:
        return while_loop(initial, self.condition, self.body, max_iterations=max_iterations)


def _nodes(initial: Carried) -> list[Node]:
    values = parts_of(initial)
    if not values:
        raise ValueError("a loop carries at least one tensor")
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"a loop carries tg.Tensor values, not {type(value).__name__}; "
                "make one with tg.tensor or tg.from_torch"
            )
    return [value.node for value in values]


def step_count(value: object, name: str) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    if not 0 <= int(value) < 1 << 63:
        raise ValueError(f"{name} must be at least 0 and fit in int64, not {value}")
    return int(value)


def _like(initial: Carried, results: Sequence[Node]) -> Any:
    run_if_collective(results[:-1])
    carried = tuple(map(wrap, results[:-1]))
    return carried[0] if isinstance(initial, Tensor) else carried


def _checked_body(body: Callable[..., Carried], before: list[Node]) -> Callable[..., list[Node]]:
    def checked(*state: Tensor) -> list[Node]:
        after = parts_of(without_random_draws(body, lambda: body(*state)))
        if not all(isinstance(each, Tensor) for each in after):
            raise TypeError(f"a loop's body must return tg.Tensor values{defined_at(body)}")
        if len(after) != len(before):
            raise ValueError(
                f"the loop carries {len(before)} values, but its body returns {len(after)}"
                + defined_at(body)
            )
        nodes = [each.node for each in after]
        for position, (old, new) in enumerate(zip(before, nodes, strict=True)):
            moved = None not in (old.device, new.device) and old.device != new.device
            if (old.shape, old.dtype) != (new.shape, new.dtype) or moved:
                places = (f" on {old.device}", f" on {new.device}") if moved else ("", "")
                raise ValueError(
                    f"carried value {position} is a {old}{places[0]} before a step and a "
                    f"{new}{places[1]} after it; it must keep its shape, dtype and device"
                    + defined_at(body)
                )
        return nodes

    return checked


def _checked_condition(condition: Callable[..., Tensor]) -> Callable[..., list[Node]]:
    def checked(*state: Tensor) -> list[Node]:
        test = condition(*state)
        if not isinstance(test, Tensor) or test.shape or test.node.dtype.kind != "b":
            found = test.node if isinstance(test, Tensor) else type(test).__name__
            raise TypeError(
                f"a loop's condition must be a bool tg.Tensor without axes, not a {found}"
                + defined_at(condition)
            )
        return [test.node]

    return checked


def defined_at(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
