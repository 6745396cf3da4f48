"""The functions that generated kernels call. A complex number is a pair of real tensors.

They use only Triton's built-ins. Its library functions are made for either the compiler or the
interpreter when it is imported, and one process of ours may need both.
"""

# Triton reads annotations as types of its own, and this is its language rather than Python.
# mypy: disable-error-code="no-untyped-def, no-untyped-call, untyped-decorator"

import triton.language as tl
from triton.language.extra import libdevice
from triton.runtime.jit import JITFunction as jit


@jit
def plus(a, b):
    return a + b


@jit
def maximum(a, b):
    """A NaN on either side is the result, as in NumPy."""
    return tl.where((a > b) | (a != a), a, b)


@jit
def minimum(a, b):
    return tl.where((a < b) | (a != a), a, b)


@jit
def sum_over(x, axis: tl.constexpr):
    return tl.reduce(x, axis, plus)


@jit
def max_over(x, axis: tl.constexpr):
    return tl.reduce(x, axis, maximum)


@jit
def min_over(x, axis: tl.constexpr):
    return tl.reduce(x, axis, minimum)


@jit
def running_sum(x, axis: tl.constexpr, reverse: tl.constexpr):
    return tl.associative_scan(x, axis, plus, reverse)


@jit
def is_set(flag):
    """As a tile, because the interpreter cannot broadcast the comparison of two scalars."""
    return tl.full((1, 1), flag, tl.int64) != 0


@jit
def search(entries, length, key):
    """How many of the sorted `entries` are below each `key`."""
    below = tl.full(key.shape, 0, tl.int64)
    left = length
    while left > 1:
        half = left // 2
        below = tl.where(tl.load(entries + below + half - 1) < key, below + half, below)
        left = left - half
    exists = below < length
    return tl.where(exists & (tl.load(entries + below, exists) < key), below + 1, below)


@jit
def divide(a, b):
    """Triton's own division and square root of float32 are approximate."""
    return tl.div_rn(a, b) if a.dtype == tl.float32 else a / b


@jit
def sqrt(x):
    return tl.sqrt_rn(x) if x.dtype == tl.float32 else tl.sqrt(x)


@jit
def constant_like(x, value: tl.constexpr):
    return tl.full(x.shape, value, x.dtype)


@jit
def sign(x):
    return tl.where(x != x, x, (x > 0).to(x.dtype) - (x < 0).to(x.dtype))


@jit
def sigmoid(x):
    return divide(constant_like(x, 1), 1 + libdevice.exp(-x))


@jit
def integer_pow(base, exponent):
    square, bits = tl.broadcast(base, exponent)
    vanishes = (bits < 0) & (tl.abs(square) != 1)
    bits = tl.where(bits < 0, bits & 1, bits)
    result = constant_like(square, 1)
    while max_over(bits, None) > 0:
        result = tl.where((bits & 1) == 1, result * square, result)
        square = square * square
        bits = bits >> 1
    return tl.where(vanishes, 0, result)


@jit
def quotient(a, b):
    """Dividing by 0, or the least integer by -1, is undefined, so those two multiply."""
    is_special = (b == 0) | (b == -1)
    return tl.where(is_special, a * b, a // tl.where(is_special, 1, b))


@jit
def integer_fmod(a, b):
    return a % tl.where((b == 0) | (b == -1), 1, b)


@jit
def round_bfloat(x):
    """By its bits, since Triton's interpreter truncates. Ties go to even."""
    bits = x.to(tl.uint32, bitcast=True)
    nearest = (bits + 0x7FFF + ((bits >> 16) & 1)) >> 16 << 16
    return tl.where(x != x, float("nan"), nearest.to(tl.float32, bitcast=True))


@jit
def pack_bfloat(x):
    return (round_bfloat(x).to(tl.uint32, bitcast=True) >> 16).to(tl.uint16)


@jit
def unpack_bfloat(bits):
    return (bits.to(tl.uint32) << 16).to(tl.float32, bitcast=True)


@jit
def splitmix(state):
    z = state.to(tl.uint64)
    z = (z ^ (z >> 30)) * 0xBF58476D1CE4E5B9
    z = (z ^ (z >> 27)) * 0x94D049BB133111EB
    return (z ^ (z >> 31)).to(tl.int64)


@jit
def complex_mul(a, b, c, d):
    return a * c - b * d, a * d + b * c


@jit
def complex_div(a, b, c, d):
    """Scaled by the divisor's larger part, whose square may be out of range."""
    scale = maximum(tl.abs(c), tl.abs(d))
    is_zero = scale == 0
    c, d = tl.where(is_zero, 1, divide(c, scale)), tl.where(is_zero, 0, divide(d, scale))
    norm = (c * c + d * d) * scale
    return divide(a * c + b * d, norm), divide(b * c - a * d, norm)


@jit
def complex_exp(a, b):
    size = libdevice.exp(a)
    return size * libdevice.cos(b), tl.where(b == 0, b, size * libdevice.sin(b))


@jit
def complex_log(a, b):
    return libdevice.log(libdevice.hypot(a, b)), libdevice.atan2(b, a)


@jit
def complex_pow(a, b, c, d):
    size, angle = complex_log(a, b)
    size, angle = complex_mul(size, angle, c, d)
    real, imaginary = complex_exp(size, angle)
    is_one = (c == 0) & (d == 0)
    is_exact = is_one | ((a == 0) & (b == 0) & (c > 0))
    return tl.where(is_exact, is_one.to(a.dtype), real), tl.where(is_exact, 0, imaginary)


@jit
def complex_sqrt(a, b):
    larger = sqrt((tl.abs(a) + libdevice.hypot(a, b)) * 0.5)
    smaller = tl.where(larger == 0, 0, divide(tl.abs(b), larger + larger))
    return tl.where(a < 0, smaller, larger), libdevice.copysign(tl.where(a < 0, larger, smaller), b)


@jit
def complex_sin(a, b):
    return libdevice.sin(a) * libdevice.cosh(b), libdevice.cos(a) * libdevice.sinh(b)


@jit
def complex_cos(a, b):
    return libdevice.cos(a) * libdevice.cosh(b), -libdevice.sin(a) * libdevice.sinh(b)


@jit
def complex_tanh(a, b):
    a, b = libdevice.tanh(a), libdevice.tan(b)
    return complex_div(a, b, constant_like(a, 1), a * b)


@jit
def complex_sigmoid(a, b):
    c, d = complex_exp(-a, -b)
    return complex_div(constant_like(a, 1), constant_like(a, 0), 1 + c, d)
