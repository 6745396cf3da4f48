"""Torch's functions and methods, by name, in terms of Tiga's operations.

Each has Torch's signature, so that calls with keywords work. Nothing here imports Torch.
"""

from __future__ import annotations

import inspect
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import views
from tiga.dtypes import DTYPES, as_dtype
from tiga.tensors.creation import full
from tiga.tensors.functions import concat, maximum, minimum, where
from tiga.tensors.operands import integers, is_torch
from tiga.tensors.tensor import Tensor, as_node, as_operand, wrap
from tiga.tensors.tracing import UntraceableError

Function = Callable[..., Any]

FUNCTIONS: dict[str, Function] = {}
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "gumbel", "rrelu", "multinomial", "uniform")


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = name.strip("_") if name.startswith("__") else name.removeprefix("special_")
    if name not in FUNCTIONS:
        if any(word in name for word in _RANDOM) and "normalize" not in name:
            raise _random(name)
        kind = "changes a tensor in place" if name.endswith("_") else "is not supported"
        raise UntraceableError(f"the operation {name} {kind}")
    args = [_native(each) for each in args]
    kwargs = {key: _native(value) for key, value in kwargs.items() if value is not None}
    if "input" in kwargs:
        args.insert(0, kwargs.pop("input"))
    try:
        return FUNCTIONS[name](*args, **kwargs)
    except TypeError as error:
        try:
            inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UntraceableError(f"this form of {name} is not supported: {mismatch}") from error
        raise


def _native(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_native, value))
    return wrap(as_node(value)) if is_torch(value) else value


def _random(name: str) -> UntraceableError:
    return UntraceableError(
        f"{name} is random; draw the numbers first and pass them as an edge field"
    )


def _named(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__.strip("_")], function))
        return function

    return register


def _apply(op: Function) -> Function:
    return lambda *operands: wrap(op(*map(as_operand, operands)))


for _op in (
    *(ew.neg, ew.abs_, ew.sign, ew.floor, ew.exp, ew.expm1, ew.log, ew.log1p, ew.sqrt, ew.tanh),
    *(ew.sigmoid, ew.sin, ew.cos, ew.erf, ew.mul, ew.div, ew.lt, ew.le, ew.eq, ew.ne),
):
    FUNCTIONS[_op.name] = _apply(_op)
for _name in ("reshape", "permute", "transpose", "unsqueeze", "expand", "broadcast_to", "detach"):
    FUNCTIONS[_name] = getattr(Tensor, _name)
for _name, _dtype in {"float": "float32", "double": "float64", "half": "float16"}.items():
    FUNCTIONS[_name] = partial(Tensor.astype, dtype=DTYPES[_dtype])
for _name, _dtype in {"long": "int64", "int": "int32", "bool": "bool"}.items():
    FUNCTIONS[_name] = partial(Tensor.astype, dtype=DTYPES[_dtype])

FUNCTIONS |= {
    "add": lambda x, other, *, alpha=1: x + (other if alpha == 1 else alpha * other),
    "sub": lambda x, other, *, alpha=1: x - (other if alpha == 1 else alpha * other),
    "rsub": lambda x, other: other - x,
    "rdiv": lambda x, other: other / x,
    "pow": lambda x, exponent: x**exponent,
    "rpow": lambda x, other: other**x,
    "gt": operator.gt,
    "ge": operator.ge,
    "and": operator.and_,
    "or": operator.or_,
    "logical_and": lambda x, other: (x != 0) & (other != 0),
    "logical_or": lambda x, other: (x != 0) | (other != 0),
    "logical_not": lambda x: x == 0,
    "isnan": lambda x: x != x,
    "isfinite": lambda x: abs(x) < math.inf,
    "maximum": maximum,
    "minimum": minimum,
    "where": where,
    "masked_fill": lambda x, mask, value: where(mask, value, x),
    "lerp": lambda x, end, weight: x + weight * (end - x),
    "square": lambda x: x * x,
    "reciprocal": lambda x: 1 / x,
    "rsqrt": lambda x: x**-0.5,
    "log2": lambda x: x.log() / math.log(2),
    "log10": lambda x: x.log() / math.log(10),
    "tan": lambda x: x.sin() / x.cos(),
    "ceil": lambda x: -FUNCTIONS["floor"](-x),
    "conj": Tensor.conj,
    "matmul": Tensor.matmul,
    "linear": lambda x, weight, bias=None: x @ weight.T if bias is None else x @ weight.T + bias,
    "cumsum": Tensor.cumsum,
    "cat": lambda tensors, dim=0: concat(tensors, dim),
    "stack": lambda tensors, dim=0: concat([each.unsqueeze(dim) for each in tensors], dim),
    "view_as": lambda x, other: x.reshape(other.shape),
    "expand_as": lambda x, other: x.broadcast_to(other.shape),
    "type_as": lambda x, other: x.astype(other.dtype),
    "clone": lambda x: x,
    "dim": lambda x: x.ndim,
    "size": lambda x, dim=None: x.shape if dim is None else x.shape[dim],
    "full_like": lambda x, fill_value, *, dtype=None: full(
        x.shape, fill_value, dtype=dtype or x.dtype
    ),
    "zeros_like": lambda x, *, dtype=None: full(x.shape, 0, dtype=dtype or x.dtype),
    "ones_like": lambda x, *, dtype=None: full(x.shape, 1, dtype=dtype or x.dtype),
    "new_zeros": lambda x, *size: full(integers(size), 0, dtype=x.dtype),
    "new_ones": lambda x, *size: full(integers(size), 1, dtype=x.dtype),
    # Tensors are immutable, so `inplace` changes nothing but the result.
    "relu": lambda x, inplace=False: x.relu(),
    "relu6": lambda x, inplace=False: _hardtanh(x, 0, 6),
    "leaky_relu": lambda x, negative_slope=0.01, inplace=False: where(x > 0, x, x * negative_slope),
    "prelu": lambda x, weight: where(x > 0, x, x * weight.reshape(-1, *[1] * (x.ndim - 2))),
    "selu": lambda x, inplace=False: 1.0507009873554805 * _elu(x, 1.6732632423543772),
    "celu": lambda x, alpha=1.0, inplace=False: alpha * _elu(x / alpha),
    "silu": lambda x, inplace=False: x * x.sigmoid(),
    "mish": lambda x, inplace=False: x * _softplus(x).tanh(),
    "softsign": lambda x: x / (1 + abs(x)),
    "log_sigmoid": lambda x: -_softplus(-x),
    "hardsigmoid": lambda x, inplace=False: _hardtanh(x + 3, 0, 6) / 6,
    "hardswish": lambda x, inplace=False: x * _hardtanh(x + 3, 0, 6) / 6,
    "clamp_min": lambda x, min: _clamp(x, min=min),
    "clamp_max": lambda x, max: _clamp(x, max=max),
}
for _alias, _name in {
    **{"radd": "add", "rmul": "mul", "multiply": "mul", "subtract": "sub", "negative": "neg"},
    **{"truediv": "div", "divide": "div", "true_divide": "div", "absolute": "abs"},
    **{"mm": "matmul", "bmm": "matmul", "mv": "matmul", "concat": "cat", "concatenate": "cat"},
    **{"view": "reshape", "reshape_as": "view_as", "contiguous": "clone", "expit": "sigmoid"},
}.items():
    FUNCTIONS[_alias] = FUNCTIONS[_name]


@_named("clamp", "clip")
def _clamp(x: Tensor, min: Any = None, max: Any = None) -> Any:
    x = x if min is None else where(x < min, min, x)
    return x if max is None else where(x > max, max, x)


@_named()
def _hardtanh(x: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return where(x <= min_val, min_val, where(x >= max_val, max_val, x))


@_named()
def _elu(x: Tensor, alpha: float = 1.0, inplace: bool = False) -> Any:
    return where(x > 0, x, alpha * FUNCTIONS["expm1"](_clamp(x, max=0)))


@_named()
def _softplus(x: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Any:
    smooth = FUNCTIONS["log1p"](_clamp(x * beta, max=threshold).exp()) / beta
    return where(x * beta > threshold, x, smooth)


@_named()
def _gelu(x: Tensor, approximate: str = "none") -> Any:
    if approximate == "tanh":
        return 0.5 * x * (1 + (math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)).tanh())
    return 0.5 * x * (1 + FUNCTIONS["erf"](x / math.sqrt(2)))


@_named()
def _dropout(x: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    if training and p:
        raise _random("dropout")
    return x


@_named()
def _to(x: Tensor, *targets: Any, dtype: Any = None, device: Any = None) -> Tensor:
    for target in (*targets, dtype):
        if isinstance(target, Tensor) or str(target).rpartition(".")[2] in DTYPES:
            x = x.astype(as_dtype(getattr(target, "dtype", target)))
    return x


# Reductions.


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _reduction(method: Function) -> Function:
    def function(
        x: Tensor,
        dim: Any = None,
        keepdim: bool = False,
        *,
        dtype: Any = None,
        keepdims: bool = False,
    ) -> Any:
        return method(x.astype(dtype) if dtype else x, dim, keepdims=keepdim or keepdims)

    return function


_sum, _mean = (_reduction(method) for method in (Tensor.sum, Tensor.mean))
_amax, _amin, _argmax = (_reduction(method) for method in (Tensor.max, Tensor.min, Tensor.argmax))
FUNCTIONS |= {"sum": _sum, "mean": _mean, "amax": _amax, "amin": _amin, "argmax": _argmax}
FUNCTIONS["argmin"] = lambda x, dim=None, keepdim=False: _argmax(-x, dim, keepdim)


def _extremes(name: str, x: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    if isinstance(dim, Tensor):
        return FUNCTIONS[f"{name}imum"](x, dim)
    if dim is None:
        return FUNCTIONS[f"a{name}"](x)
    # Unlike amax, this gives the whole gradient to the first of several ties.
    first, axis = FUNCTIONS[f"arg{name}"](x, dim, True), dim % x.ndim
    chosen = wrap(views.extend(views.positions(x.shape[axis]), x.ndim - axis)) == first
    values = _sum(where(chosen, x, 0), dim, keepdim).astype(x.dtype)
    return Extremes(values, first.reshape(values.shape))


FUNCTIONS |= {"max": partial(_extremes, "max"), "min": partial(_extremes, "min")}


@_named()
def _norm(x: Tensor, p: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    p = 2 if p in (None, "fro") else p
    if p in (1, math.inf):
        return (_sum if p == 1 else _amax)(abs(x), dim, keepdim)
    total = _sum(abs(x) ** p, dim, keepdim)
    return where(total == 0, 0, where(total == 0, 1, total) ** (1 / p))  # the gradient at 0 is 0


@_named("linalg_norm", "linalg_vector_norm")
def _vector_norm(x: Tensor, ord: Any = 2, dim: Any = None, keepdim: bool = False) -> Any:
    return _norm(x, ord, dim, keepdim)


@_named()
def _normalize(x: Tensor, p: float = 2.0, dim: int = 1, eps: float = 1e-12) -> Any:
    return x / _clamp(_norm(x, p, dim, True), min=eps)


@_named()
def _cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Any:
    return _sum(_normalize(x1, 2, dim, eps) * _normalize(x2, 2, dim, eps), dim)


@_named()
def _linalg_vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Any:
    return _sum(x.conj() * y, dim)


@_named("cross", "linalg_cross")
def _cross(x: Tensor, other: Tensor, dim: int = -1) -> Any:
    a, b = _chunk(x, 3, dim), _chunk(other, 3, dim)
    return concat([a[i - 2] * b[i - 1] - a[i - 1] * b[i - 2] for i in range(3)], dim)


@_named()
def _var(
    x: Tensor,
    dim: Any = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: Any = None,
) -> Any:
    squares = _sum(abs(x - _mean(x, dim, True)) ** 2, dim, keepdim)
    return squares / (
        x.node.size // squares.node.size - (unbiased if correction is None else correction)
    )


FUNCTIONS["std"] = lambda *args, **kwargs: _var(*args, **kwargs).sqrt()


@_named()
def _logsumexp(x: Tensor, dim: Any, keepdim: bool = False) -> Any:
    top = _amax(x, dim, True).detach()
    top = where(abs(top) < math.inf, top, 0)
    total = _sum((x - top).exp(), dim, keepdim).log()
    return total + top.reshape(total.shape)


@_named()
def _softmax(x: Tensor, dim: int, _stacklevel: int = 3) -> Any:
    weights = (x - _amax(x, dim, True).detach()).exp()
    return weights / _sum(weights, dim, True)


@_named()
def _log_softmax(x: Tensor, dim: int, _stacklevel: int = 3) -> Any:
    return x - _logsumexp(x, dim, True)


@_named()
def _rms_norm(
    x: Tensor, normalized_shape: Sequence[int], weight: Any = None, eps: Any = None
) -> Any:
    eps = np.finfo(x.node.dtype).eps if eps is None else eps
    x = x * (_mean(x * x, range(-len(normalized_shape), 0), True) + eps) ** -0.5
    return x if weight is None else x * weight


@_named()
def _layer_norm(
    x: Tensor,
    normalized_shape: Sequence[int],
    weight: Any = None,
    bias: Any = None,
    eps: float = 1e-5,
) -> Any:
    centred = x - _mean(x, range(-len(normalized_shape), 0), True)
    x = _rms_norm(centred, normalized_shape, weight, eps)
    return x if bias is None else x + bias


@_named()
def _einsum(equation: str, *operands: Any) -> Any:
    tensors = operands[0] if isinstance(operands[0], list | tuple) else operands
    left, arrow, result = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    if "." in equation or not arrow or any(len(set(term)) < len(term) for term in terms):
        raise UntraceableError(f"einsum needs '->', and no '...' or repeated letter: {equation!r}")
    letters = list(dict.fromkeys(result + "".join(terms)))
    aligned = [
        x.permute([term.index(c) for c in letters if c in term])[
            tuple(slice(None) if c in term else None for c in letters)
        ]
        for term, x in zip(terms, tensors, strict=True)
    ]
    return Tensor.sum(reduce(operator.mul, aligned), range(len(result), len(letters)))


# Shapes.


@_named()
def _squeeze(x: Tensor, dim: int | None = None) -> Tensor:
    return x if dim is not None and x.shape[dim] != 1 else Tensor.squeeze(x, dim)


@_named()
def _flatten(x: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    begin, end, shape = start_dim % x.ndim, end_dim % x.ndim + 1, x.node.shape
    return x.reshape(*shape[:begin], math.prod(shape[begin:end]), *shape[end:])


@_named()
def _unflatten(x: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    return x.reshape(*x.shape[: dim % x.ndim], *sizes, *x.shape[dim % x.ndim + 1 :])


@_named()
def _narrow(x: Tensor, dim: int, start: int, length: int) -> Tensor:
    return x[(*[slice(None)] * (dim % x.ndim), slice(start, start + length))]


@_named()
def _split(x: Tensor, split_size_or_sections: Any, dim: int = 0) -> tuple[Tensor, ...]:
    sizes = split_size_or_sections
    if isinstance(sizes, int):
        sizes = [sizes] * -(-x.node.shape[dim] // sizes)
    return tuple(_narrow(x, dim, sum(sizes[:i]), size) for i, size in enumerate(sizes))


@_named()
def _chunk(x: Tensor, chunks: int, dim: int = 0) -> Any:
    return _split(x, -(-x.node.shape[dim] // chunks), dim)


@_named()
def _unbind(x: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    return tuple(Tensor.squeeze(part, dim) for part in _split(x, 1, dim))


@_named()
def _flip(x: Tensor, *dims: Any) -> Tensor:
    return wrap(reduce(views.flip, (dim % x.ndim for dim in integers(dims)), x.node))
