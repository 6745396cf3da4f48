"""A Python number that changes from step to step of a staged loop, such as its index."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import Tensor, as_node, is_operand, wrap
from tiga.tensors.torch_functions import call
from tiga.tensors.tracing import UntraceableError

SCALARS = (bool, int, float, complex, np.number, np.bool_)

_EXAMPLES: dict[str, Any] = {"b": True, "i": 1, "f": 1.0, "c": 1j}


def example(node: Node) -> Any:
    """A Python number of the node's kind, for the rules of promotion."""
    return _EXAMPLES[node.dtype.kind]


def as_number(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    value = value.item() if isinstance(value, np.generic) else value
    return Number(ew.conform(value, (), np.dtype(type(value))))


def _arithmetic(op: Callable[..., Any], on_tensors: Callable[..., Any] | None = None) -> Any:
    """The method and its reflection."""

    def method(a: Any, b: Any) -> Any:
        if not is_operand(a) or not is_operand(b):
            return NotImplemented
        is_python = all(isinstance(x, (Number, *SCALARS)) for x in (a, b))
        if is_python:
            known = [example(x.node) if isinstance(x, Number) else x for x in (a, b)]
            dtype = np.result_type(*(example(as_number(x).node) for x in known))
            if op is operator.truediv or (op is operator.pow and not _is_natural(b)):
                dtype = np.promote_types(dtype, np.float64)
            elif op in (operator.add, operator.sub, operator.mul):
                dtype = np.promote_types(dtype, np.int64)
            nodes = [ew.cast(as_number(x).node, dtype) for x in (a, b)]
        else:
            weak = [example(x.node) if isinstance(x, Number) else as_node(x) for x in (a, b)]
            tensor = next(x for x in weak if isinstance(x, Node))
            dtype = ew.common_dtype(weak)
            nodes = [
                tensor if x is tensor else ew.cast(y.node, dtype)
                for x, y in zip(weak, (a, b), strict=True)
            ]
        result = (on_tensors or op)(*map(Tensor, nodes))
        return Number(result.node) if is_python else wrap(result.node)

    return method, lambda self, other: method(other, self)


def _is_natural(value: Any) -> bool:
    return isinstance(value, int) and value >= 0


class Number(Tensor):
    """A tensor without axes that behaves as a Python number does.

    With other numbers it computes in 64 bits. With a tensor it takes that tensor's precision.
    """

    __add__, __radd__ = _arithmetic(operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv)
    __pow__, __rpow__ = _arithmetic(operator.pow)
    __mod__, __rmod__ = _arithmetic(operator.mod, lambda *both: call("remainder", both, {}))
    __floordiv__, __rfloordiv__ = _arithmetic(
        operator.floordiv, lambda *both: call("floordiv", both, {})
    )
    __lt__, __gt__ = _arithmetic(operator.lt)
    __le__, __ge__ = _arithmetic(operator.le)
    __eq__, __ne__ = _arithmetic(operator.eq)[0], _arithmetic(operator.ne)[0]
    __hash__ = Tensor.__hash__

    def __neg__(self) -> Any:
        return self * -1

    def __abs__(self) -> Number:
        return Number(ew.abs_(self.node))

    def item(self) -> Any:
        if is_staging():
            raise UntraceableError(
                "a number that changes with the step has no value yet, so Python cannot branch on "
                "it, index a list with it or pass it to math; use tg.where and tensor operations"
            )
        return super().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)
