"""`@tg.jit`: Python's `for` and `while` as staged loops."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from functools import partial
from types import MethodType
from typing import Any

from tiga.compiler.specs import claimed
from tiga.messages.programs import program, undecorated
from tiga.messages.staging.rewriting import staged
from tiga.tensors.control import step_count

__all__ = ["jit"]


def jit(function: Callable[..., Any] | None = None, *, max_iterations: int | None = None) -> Any:
    """Stage the function's loops, and compose its calls as `tg.program` does.

    `for i in range(...)` and `while` become loops whose body is traced, not repeated. A body may
    begin with `if ...: break`. `max_iterations` bounds each `while`.
    """
    if max_iterations is not None:
        max_iterations = step_count(max_iterations, "max_iterations")
    if function is None:
        return partial(jit, max_iterations=max_iterations)
    function = undecorated(function)
    if inspect.ismethod(function):
        return MethodType(jit(function.__func__, max_iterations=max_iterations), function.__self__)
    if not inspect.isfunction(function):
        raise TypeError(
            f"tg.jit stages a function written with def, not {function!r}; "
            "pass a bound as max_iterations=, and use @tg.program for other callables"
        )
    if (tiled := claimed(function)) is not None:
        return tiled
    return program(staged(function, max_iterations))
