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
    body = _checked_body(body, _nodes(initial))
    return staged_loop(initial, None, body, step_count(iterations, "iterations"))


def while_loop(
    initial: Carried,
    condition: Callable[..., Tensor],
    body: Callable[..., Carried],
    *,
    max_iterations: int,
) -> Any:
    """`body` applied while `condition` gives a true bool scalar, at most `max_iterations` times."""
    body, limit = _checked_body(body, _nodes(initial)), step_count(max_iterations, "max_iterations")
    return staged_loop(initial, _checked_condition(condition), body, limit)


def staged_loop(
    initial: Carried,
    condition: Callable[..., Tensor] | None,
    body: Callable[..., Carried],
    limit: int,
    progress: Callable[[], object] | None = None,
) -> Any:
    """Either loop without the checks, for Tiga's own functions. It calls `progress` after a step.

    The check for random draws would blame those functions for another thread's.
    """
    values, functions = _nodes(initial), (condition, body) if condition else (body,)
    (*test, region), outer = trace_regions(
        values, *(lambda *state, f=f: _nodes(f(*state)) for f in functions)
    )
    steps = control.Steps(region, test[0] if test else None, limit, progress)
    results = (control.while_ if test else control.repeat)(steps, (*values, *outer))[:-1]
    run_if_collective(results)
    return wrap(results[0]) if isinstance(initial, Tensor) else tuple(map(wrap, results))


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


def _checked_body(body: Callable[..., Carried], before: list[Node]) -> Callable[..., Carried]:
    def checked(*state: Tensor) -> Carried:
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
        return after

    return checked


def _checked_condition(condition: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def checked(*state: Tensor) -> Tensor:
        test = condition(*state)
        if not isinstance(test, Tensor) or test.shape or test.node.dtype.kind != "b":
            found = test.node if isinstance(test, Tensor) else type(test).__name__
            raise TypeError(
                f"a loop's condition must be a bool tg.Tensor without axes, not a {found}"
                + defined_at(condition)
            )
        return test

    return checked


def defined_at(function: Callable[..., Any]) -> str:
    code = getattr(function, "__code__", None)
    return f'\n  File "{code.co_filename}", line {code.co_firstlineno}' if code else ""
