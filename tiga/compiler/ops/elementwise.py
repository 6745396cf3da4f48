"""Operations on single elements. Their arguments are broadcast and cast first, explicitly."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import numpy as np

from tiga.compiler.ir import Node, Op
from tiga.compiler.ops.views import Scalar, broadcast, constant
from tiga.dtypes import HALVES, Array, NumpyDType, Shape, category

Operand = Node | Scalar

BOOL, INT64, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("bool", "int64", "float32", "float64"))
_KINDS = "bifc"
_COMPLEX64 = np.dtype(np.complex64)

default_float: ContextVar[NumpyDType] = ContextVar("default_float", default=FLOAT32)
"""What integers become beside a Python float. Code that is written for Torch has Torch's."""


def _default_dtype(x: Scalar) -> NumpyDType:
    if isinstance(x, int):
        return BOOL if isinstance(x, bool) else INT64
    real = default_float.get()
    return real if isinstance(x, float) else np.promote_types(real, _COMPLEX64)


def common_dtype(operands: Sequence[Operand]) -> NumpyDType:
    """Torch's rule: scalars, then tensors without axes, count only if their kind is higher."""
    ranked: tuple[list[NumpyDType], ...] = ([], [], [])
    for x in operands:
        if isinstance(x, Node):
            ranked[not x.shape].append(x.dtype)
        else:
            ranked[2].append(_default_dtype(x))
    result: NumpyDType | None = None
    for dtypes in ranked:
        stronger = result
        for dtype in dtypes:
            if stronger is None or _kind(dtype) > _kind(stronger):
                if stronger is not None and category(stronger) == "f":  # it decides the precision
                    dtype = _COMPLEX64
                result = dtype if result is None else _wider(result, dtype)
    assert result is not None
    return result


def _kind(dtype: NumpyDType) -> int:
    return _KINDS.index(category(dtype))


def _wider(a: NumpyDType, b: NumpyDType) -> NumpyDType:
    low, high = sorted((a, b), key=_kind)
    return (
        high
        if category(low) in "bi" and category(low) != category(high)
        else np.promote_types(low, high)
    )


def common_shape(name: str, operands: Sequence[Operand]) -> Shape:
    nodes = [x for x in operands if isinstance(x, Node)]
    shapes = {x.shape for x in nodes} or {()}
    if len(shapes) == 1:
        return shapes.pop()
    ndim = max(map(len, shapes))
    padded = [(1,) * (ndim - len(shape)) + shape for shape in shapes]
    lengths = [set(axis) - {1} or {1} for axis in zip(*padded, strict=True)]
    if any(len(each) > 1 for each in lengths):
        raise ValueError(f"{name}: cannot broadcast a {' with a '.join(map(str, nodes))}")
    return tuple(each.pop() for each in lengths)


def conform(x: Operand, shape: Shape, dtype: NumpyDType) -> Node:
    return broadcast(cast(x, dtype), shape) if isinstance(x, Node) else constant(x, shape, dtype)


def real_dtype(dtype: NumpyDType) -> NumpyDType:
    return np.dtype(f"f{dtype.itemsize // 2}") if category(dtype) == "c" else dtype


def _is_finer(x: Operand, half: NumpyDType) -> bool:
    """Whether it is a number that `half` may not hold, as in `x * 1e5` for float16."""
    if isinstance(x, Node):
        return not x.shape and x.dtype not in (half, BOOL)
    return not abs(x) <= 65504 or float(half.type(x.real)) != x


class Elementwise(Op):
    """`rules` has the cotangent of each argument, from (cotangent, result, *arguments).

    For complex numbers they follow Torch: the cotangent times the conjugate of the derivative.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        *rules: Callable[..., Node] | None,
        kinds: str = "ifc",
        result: Callable[[NumpyDType], NumpyDType] = lambda dtype: dtype,
    ) -> None:
        super().__init__(name)
        self._function, self._rules, self._kinds, self._result = function, rules, kinds, result
        self.arity: int = len(rules) or function.nin  # type: ignore[attr-defined]

    def __call__(self, *operands: Operand) -> Node:
        dtype = common_dtype(operands)
        if category(dtype) in "bi" and "i" not in self._kinds:
            dtype = default_float.get()
        if category(dtype) not in self._kinds:
            described = " and ".join(f"a {x}" if isinstance(x, Node) else repr(x) for x in operands)
            raise TypeError(f"{self.name} is not defined for {described}")
        shape = common_shape(self.name, operands)
        if (
            dtype.char in HALVES
            and self in (add, sub, mul, div)
            and any(_is_finer(x, dtype) for x in operands)
        ):
            return cast(self(*(conform(x, shape, FLOAT32) for x in operands)), dtype)
        args = tuple(conform(x, shape, dtype) for x in operands)
        return Node(self, args, shape, self._result(dtype))

    def meaning(self, node: Node, *args: Array) -> Array:
        if args[-1].dtype.char in HALVES and self is not cast:  # compute in float32, round once
            args = tuple(x.astype(FLOAT32) if x.dtype.char in HALVES else x for x in args)
        return np.asarray(self._function(*args)).astype(node.dtype, copy=False)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node | None:
        rule = self._rules[index] if self._rules else None
        return rule and rule(cotangent, node, *node.args)

    def keeps_rows(self, node: Node, axes: int) -> bool:
        return True


class Cast(Elementwise):
    def __call__(self, x: Node, dtype: NumpyDType) -> Node:  # type: ignore[override]
        if x.dtype == dtype:
            return x
        return ne(x, 0) if category(dtype) == "b" else Node(self, (x,), x.shape, dtype)

    def meaning(self, node: Node, *args: Array) -> Array:
        return (args[0] if category(node.dtype) == "c" else args[0].real).astype(node.dtype)


class Where(Elementwise):
    def __call__(self, *operands: Operand) -> Node:
        condition, *choices = operands
        if not isinstance(condition, bool) and getattr(condition, "dtype", None) != BOOL:
            raise TypeError(f"where needs a bool condition, not a {condition}")
        shape, dtype = common_shape(self.name, operands), common_dtype(choices)
        args = (conform(condition, shape, BOOL), *(conform(x, shape, dtype) for x in choices))
        return Node(self, args, shape, dtype)


def conj(x: Node) -> Node:
    return _conj(x) if category(x.dtype) == "c" else x


def _chain(derivative: Callable[[Node, Node], Node]) -> Callable[..., Node]:
    """The rule for one argument, from its derivative in terms of (argument, result)."""
    return lambda g, y, x: mul(g, conj(derivative(x, y)))


def _share(g: Node, y: Node, mine: Node, other: Node) -> Node:
    return where(ne(mine, y), 0, where(eq(mine, other), mul(g, 0.5), g))


def _squared_length(a: Node, b: Node) -> Node:
    """Or 1 at the origin, where the angle then has a gradient of zero, as in Torch."""
    square = add(mul(a, a), mul(b, b))
    return where(eq(square, 0), 1, square)


def _erf(x: Array) -> Any:
    from scipy.special import erf

    return erf(x)


def _sigmoid(x: Array) -> Any:
    return 1 / (1 + np.exp(-x))


def _power(a: Array, b: Array) -> Any:
    if category(a.dtype) == "i":  # NumPy refuses negative exponents; the result rounds towards zero
        return np.where((b < 0) & (abs(a) != 1), 0, a ** np.where(b < 0, b & 1, b))
    return a**b


def _comparison(name: str, function: Callable[..., Any], kinds: str) -> Elementwise:
    return Elementwise(name, function, kinds=kinds, result=lambda dtype: BOOL)


def _extremum(name: str, function: Callable[..., Any]) -> Elementwise:
    rules = (lambda g, y, a, b: _share(g, y, a, b)), (lambda g, y, a, b: _share(g, y, b, a))
    return Elementwise(name, function, *rules, kinds="bif")


def _function(
    name: str, function: Callable[..., Any], derivative: Callable[..., Node], kinds: str = "fc"
) -> Elementwise:
    return Elementwise(name, function, _chain(derivative), kinds=kinds)


cast: Cast = Cast("cast", np.asarray, lambda g, y, x: cast(g, x.dtype))
where: Where = Where(
    "where",
    np.where,
    None,
    lambda g, y, c, a, b: where(c, g, 0),
    lambda g, y, c, a, b: where(c, 0, g),
)

add: Elementwise = Elementwise(
    "add", np.add, lambda g, y, a, b: g, lambda g, y, a, b: g, kinds="bifc"
)
sub: Elementwise = Elementwise("sub", np.subtract, lambda g, y, a, b: g, lambda g, y, a, b: neg(g))
mul: Elementwise = Elementwise(
    "mul",
    np.multiply,
    lambda g, y, a, b: mul(g, conj(b)),
    lambda g, y, a, b: mul(g, conj(a)),
    kinds="bifc",
)
div: Elementwise = Elementwise(
    "div",
    np.divide,
    lambda g, y, a, b: div(g, conj(b)),
    lambda g, y, a, b: neg(mul(g, conj(div(y, b)))),
    kinds="fc",
)
pow_: Elementwise = Elementwise(
    "pow",
    _power,
    lambda g, y, a, b: mul(g, conj(mul(b, pow_(a, where(eq(b, 0), 1, sub(b, 1)))))),
    lambda g, y, a, b: mul(g, conj(mul(y, log(where(eq(a, 0), 1, a))))),
)
atan2 = Elementwise(
    "atan2",
    np.arctan2,
    lambda g, y, a, b: mul(g, div(b, _squared_length(a, b))),
    lambda g, y, a, b: neg(mul(g, div(a, _squared_length(a, b)))),
    kinds="f",
)
maximum = _extremum("maximum", np.maximum)
minimum = _extremum("minimum", np.minimum)

neg: Elementwise = Elementwise("neg", np.negative, lambda g, y, x: neg(g))
_conj = Elementwise("conj", np.conjugate, lambda g, y, x: conj(g), kinds="c")
abs_: Elementwise = Elementwise(
    "abs",
    np.abs,
    lambda g, y, x: mul(g, div(x, where(eq(y, 0), 1, y)) if category(x.dtype) == "c" else sign(x)),
    result=real_dtype,
)
sign: Elementwise = Elementwise("sign", np.sign, kinds="if")
floor = Elementwise("floor", np.floor, kinds="f")
exp: Elementwise = _function("exp", np.exp, lambda x, y: y)
expm1 = _function("expm1", np.expm1, lambda x, y: add(y, 1), "f")
log: Elementwise = Elementwise("log", np.log, lambda g, y, x: div(g, conj(x)), kinds="fc")
log1p = Elementwise("log1p", np.log1p, lambda g, y, x: div(g, add(x, 1)), kinds="f")
sqrt = Elementwise("sqrt", np.sqrt, lambda g, y, x: div(g, conj(add(y, y))), kinds="fc")
tanh = _function("tanh", np.tanh, lambda x, y: sub(1, mul(y, y)))
sigmoid = _function("sigmoid", _sigmoid, lambda x, y: mul(y, sub(1, y)))
sin: Elementwise = _function("sin", np.sin, lambda x, y: cos(x))
cos: Elementwise = _function("cos", np.cos, lambda x, y: neg(sin(x)))
erf = _function("erf", _erf, lambda x, y: mul(exp(neg(mul(x, x))), 2 / math.sqrt(math.pi)), "f")

lt = _comparison("lt", np.less, "bif")
le = _comparison("le", np.less_equal, "bif")
eq: Elementwise = _comparison("eq", np.equal, "bifc")
ne = _comparison("ne", np.not_equal, "bifc")


def relu(x: Node) -> Node:
    return where(le(x, 0), 0, x)


def power(base: Operand, exponent: Operand) -> Node:
    """`base ** exponent`, by multiplication or a square root for the usual exponents."""
    if isinstance(base, Node) and isinstance(exponent, int | float):
        x = cast(base, common_dtype([base, exponent]))
        if category(x.dtype) in "bi" and exponent < 0:
            raise ValueError(f"a {base} has no negative integer powers; cast it to a float first")
        if exponent in (2, 3):
            return mul(x, x) if exponent == 2 else mul(mul(x, x), x)
        if exponent in (0.5, -0.5, -1):
            return sqrt(x) if exponent == 0.5 else div(1, x if exponent == -1 else sqrt(x))
    return pow_(base, exponent)
