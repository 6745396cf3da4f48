"""More functions of single elements. Formulas in terms of others would be wrong at the extremes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops.elementwise import (
    Elementwise,
    Operand,
    add,
    common_dtype,
    common_shape,
    conform,
    div,
    eq,
    exp,
    floor,
    lt,
    minimum,
    mul,
    ne,
    neg,
    real_dtype,
    sign,
    sqrt,
    sub,
    where,
)
from tiga.compiler.ops.views import detach
from tiga.dtypes import Array, category


def _real(name: str, function: Callable[..., Any], rule: Callable[..., Node]) -> Elementwise:
    return Elementwise(name, function, rule, kinds="f")


def _erfc(x: Array) -> Any:
    from scipy.special import erfc

    return erfc(x)


def _quotient(a: Array, b: Array) -> Any:
    return (a - np.fmod(a, b)) // b


def _one_less_square(x: Node) -> Node:
    return mul(sub(1, x), add(1, x))


exp2 = _real("exp2", np.exp2, lambda g, y, x: mul(g, mul(y, math.log(2))))
log2 = _real("log2", np.log2, lambda g, y, x: div(mul(g, 1 / math.log(2)), x))
log10 = _real("log10", np.log10, lambda g, y, x: div(mul(g, 1 / math.log(10)), x))
cbrt = _real("cbrt", np.cbrt, lambda g, y, x: div(g, mul(mul(y, y), 3)))
erfc = _real(
    "erfc", _erfc, lambda g, y, x: mul(g, mul(exp(neg(mul(x, x))), -2 / math.sqrt(math.pi)))
)
tan = _real("tan", np.tan, lambda g, y, x: mul(g, add(mul(y, y), 1)))
asin = _real("asin", np.asin, lambda g, y, x: div(g, sqrt(_one_less_square(x))))
acos = _real("acos", np.acos, lambda g, y, x: neg(div(g, sqrt(_one_less_square(x)))))
atan = _real("atan", np.atan, lambda g, y, x: div(g, add(mul(x, x), 1)))
sinh: Elementwise = _real("sinh", np.sinh, lambda g, y, x: mul(g, cosh(x)))
cosh: Elementwise = _real("cosh", np.cosh, lambda g, y, x: mul(g, sinh(x)))
asinh = _real("asinh", np.asinh, lambda g, y, x: div(g, hypot(x, 1)))
acosh = _real("acosh", np.acosh, lambda g, y, x: div(g, mul(sqrt(sub(x, 1)), sqrt(add(x, 1)))))
atanh = _real("atanh", np.atanh, lambda g, y, x: div(g, _one_less_square(x)))
ceil = Elementwise("ceil", np.ceil, kinds="f")
trunc = Elementwise("trunc", np.trunc, kinds="f")
rint = Elementwise("rint", np.rint, kinds="f")
imag = Elementwise("imag", np.imag, lambda g, y, x: mul(g, 1j), kinds="c", result=real_dtype)

hypot: Elementwise = Elementwise(
    "hypot",
    np.hypot,
    lambda g, y, a, b: mul(g, div(a, where(eq(y, 0), 1, y))),
    lambda g, y, a, b: mul(g, div(b, where(eq(y, 0), 1, y))),
    kinds="f",
)
copysign = Elementwise(
    "copysign", np.copysign, lambda g, y, a, b: mul(g, mul(sign(a), sign(y))), None, kinds="f"
)
# These two round towards zero. Integers that are divided by zero give zero, as in NumPy.
quotient = Elementwise("quotient", _quotient, None, None, kinds="i")
fmod = Elementwise(
    "fmod",
    np.fmod,
    lambda g, y, a, b: g,
    lambda g, y, a, b: neg(mul(g, trunc(div(a, b)))),
    kinds="if",
)
bitwise_and = Elementwise("bitwise_and", np.bitwise_and, kinds="bi")
bitwise_or = Elementwise("bitwise_or", np.bitwise_or, kinds="bi")
bitwise_xor = Elementwise("bitwise_xor", np.bitwise_xor, kinds="bi")

# The value of the first argument, with the gradient of the second.
straight_through = Elementwise(
    "straight_through", lambda a, b: a, None, lambda g, y, a, b: g, kinds="bifc"
)


def _alike(a: Operand, b: Operand) -> tuple[Node, Node]:
    shape, dtype = common_shape("division", [a, b]), common_dtype([a, b])
    return conform(a, shape, dtype), conform(b, shape, dtype)


def _was_rounded_up(rest: Node, divisor: Node) -> Node:
    """Where a quotient that was rounded towards zero, and left `rest`, is above the exact one."""
    return minimum(ne(rest, 0), ne(lt(rest, 0), lt(divisor, 0)))


def remainder(dividend: Operand, divisor: Operand) -> Node:
    """Python's `%`, which has the sign of the divisor."""
    a, b = _alike(dividend, divisor)
    rest = fmod(a, b)
    return where(_was_rounded_up(rest, b), add(rest, b), rest)


def floor_divide(dividend: Operand, divisor: Operand) -> Node:
    """Python's `//`. It starts from the exact remainder, so `1 // 0.1` is 9."""
    a, b = map(detach, _alike(dividend, divisor))
    rest = fmod(a, b)
    if category(a.dtype) == "i":
        return sub(quotient(a, b), conform(_was_rounded_up(rest, b), a.shape, a.dtype))
    near = sub(div(sub(a, rest), b), _was_rounded_up(rest, b))
    whole = floor(near)
    whole = add(whole, lt(0.5, sub(near, whole)))
    return where(eq(b, 0), div(a, b), copysign(whole, div(a, b)))
