"""Inside a kernel: the row of a table that an edge chooses, and values that must be valid."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from tiga.compiler.ir import Node, Op
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import INT64, Elementwise, add, cast, maximum, where
from tiga.compiler.ops.views import constant
from tiga.dtypes import Array

NO_FAULT = -(2**63)


class BoundsError(IndexError, ValueError):
    """An index names a row that does not exist."""


class Guard(Elementwise):
    """Its first argument. Its second is `NO_FAULT`, or else an integer that was not valid.

    A kernel cannot stop, so it goes on with a harmless value, and its pass raises at the end.
    """

    def __init__(self, name: str, error: type[Exception]) -> None:
        super().__init__(name, lambda value, _: value, None, None, kinds="i")
        self.error = error

    def __call__(self, value: Node, fault: Node, text: str) -> Node:  # type: ignore[override]
        return Node(self, (value, fault), value.shape, value.dtype, text)

    def unless(self, is_invalid: Node, x: Node, harmless: int, text: str) -> Node:
        """`x`. Where it `is_invalid`, the error has `text`, with the value in place of `{}`."""
        fault = where(is_invalid, maximum(cast(x, INT64), NO_FAULT + 1), NO_FAULT)
        return self(where(is_invalid, harmless, x), fault, text)

    def attributes(self, node: Node) -> Mapping[str, Any]:
        return {"text": node.attr}


_in_range = Guard("in_range", BoundsError)
_nonzero = Guard("nonzero", ZeroDivisionError)
_stepped = Guard("stepped", UnboundLocalError)


def in_range(index: Node, count: int, what: str) -> Node:
    """`index` as int64, and an error where it is not from 0 to below `count`."""
    index = cast(index, INT64)
    is_outside = maximum(ew.lt(index, 0), ew.le(count, index))
    return _in_range.unless(is_outside, index, 0, f"{what} {{}} is outside the range [0, {count})")


def nonzero(divisor: Node) -> Node:
    """The integers, and an error where one is zero."""
    return _nonzero.unless(ew.eq(divisor, 0), divisor, 1, "integer division or remainder by zero")


def after_a_step(value: Node, steps: Node, text: str) -> Node:
    """`value`, and an error if the loop that assigns it has taken no steps."""
    steps = _stepped.unless(ew.eq(steps, 0), steps, 1, text.replace("{", "{{").replace("}", "}}"))
    return where(ew.lt(0, steps), value, constant(0, value.shape, value.dtype))


class Take(Op):
    """One row of a table, by an int64 without axes that is known to be in range."""

    def __call__(self, table: Node, index: Node) -> Node:
        if table.op is constant:
            return constant(table.attr, table.shape[1:], table.dtype)
        if isinstance(table.op, Elementwise):  # so that only the chosen row is computed
            rows = tuple(self(arg, index) for arg in table.args)
            return Node(table.op, rows, table.shape[1:], table.dtype, table.attr)
        return Node(self, (table, index), table.shape[1:], table.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        tables, index = args
        return np.asarray(tables[np.arange(len(tables)), index])

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return put(cotangent, node.args[1], node.args[0].shape[0])


class Put(Op):
    """A table of `count` rows that is zero but for one. A total of these touches only that row."""

    def __call__(self, row: Node, index: Node, count: int) -> Node:
        return Node(self, (row, index), (count, *row.shape), row.dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        count = max(map(len, args))
        tables = np.zeros((count, *node.shape), node.dtype)
        tables[np.arange(count), args[1]] = args[0]
        return tables

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return take(cotangent, node.args[1])


take = Take("take")
put = Put("put")


def puts_in(node: Node) -> list[Node]:
    """The `put`s that `node` is the sum of, if it is nothing else."""
    if node.op is not add:
        return [node] if node.op is put else []
    left, right = map(puts_in, node.args)
    return left + right if left and right else []
