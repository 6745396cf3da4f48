"""A Python number that changes from step to step of a staged loop, such as its index."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.dtypes import category
from tiga.interop.torch_functions import call
from tiga.messages.programs import taken
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import Tensor, is_operand, wrap
from tiga.tensors.tracing import UntraceableError

SCALARS = (bool, int, float, complex, np.number, np.bool_)

_EXAMPLES: dict[str, Any] = {"b": True, "i": 1, "f": 1.0, "c": 1j}


def example(node: Node) -> Any:
    """A Python number of the node's kind, for the rules of promotion."""
    return _EXAMPLES[category(node.dtype)]


def as_number(value: Any) -> Number:
    if isinstance(value, Number):
        return value
    value = value.item() if isinstance(value, np.generic) else value
    return Number(ew.conform(value, (), np.dtype(type(value))))


def _arithmetic(op: Callable[..., Any], on_tensors: Callable[..., Any] | None = None) -> Any:
    """The method and its reflection."""
    apply = on_tensors or op

    def method(a: Any, b: Any) -> Any:
        if not is_operand(a) or not is_operand(b):
            return NotImplemented
        if all(isinstance(x, (Number, *SCALARS)) for x in (a, b)):
            return Number(apply(*_as_in_python(op, a, b)).node)
        return wrap(apply(*_as_with_a_scalar(a, b)).node)

    return method, lambda self, other: method(other, self)


def _as_in_python(op: Callable[..., Any], a: Any, b: Any) -> list[Tensor]:
    nodes = [as_number(x).node for x in (a, b)]
    is_fraction = op is operator.truediv or (
        op is operator.pow and not (isinstance(b, int) and b >= 0)
    )
    dtype = np.result_type(ew.FLOAT64 if is_fraction else ew.INT64, *(x.dtype for x in nodes))
    return [Tensor(ew.cast(x, dtype)) for x in nodes]


def _as_with_a_scalar(a: Any, b: Any) -> list[Tensor]:
    dtype = ew.common_dtype(
        [example(x.node) if isinstance(x, Number) else taken(x) for x in (a, b)]
    )
    return [Tensor(ew.cast(taken(x), dtype)) for x in (a, b)]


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
                "it, index a list with it, or pass it to range or math; use tensor operations"
            )
        return super().item()

    def __bool__(self) -> bool:
        return bool(self.item())

    def __index__(self) -> int:
        return operator.index(self.item())

    def __format__(self, specification: str) -> str:
        return format(self.item(), specification)
