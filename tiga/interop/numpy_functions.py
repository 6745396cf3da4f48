"""NumPy's functions and ufuncs, by name: Torch's, with NumPy's signatures, defaults and dtypes."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import functions as fn
from tiga.dtypes import as_dtype, float16
from tiga.interop.calling import Function, UnsupportedFormError
from tiga.interop.torch_functions import FUNCTIONS as TORCH
from tiga.interop.torch_functions.elementwise import binary, kind_of, unary
from tiga.interop.torch_functions.shapes import narrow
from tiga.interop.torch_functions.table import rounded_once
from tiga.tensors.creation import full, tensor
from tiga.tensors.functions import where
from tiga.tensors.operands import integers
from tiga.tensors.tensor import Tensor

_WEAK = (int, float, complex)  # numbers that take their precision from the arrays beside them
_SAME_IN_TORCH = """absolute add arccos arccosh arcsin arcsinh arctan arctan2 arctanh bitwise_and
bitwise_or bitwise_xor ceil copysign cos cosh deg2rad divide exp exp2 expm1 floor fmax fmin greater
greater_equal hypot isfinite isinf isnan less less_equal log log10 log1p log2 logaddexp logical_and
logical_not logical_or logical_xor matmul maximum minimum multiply negative not_equal positive
rad2deg sin sinh sqrt square subtract tan tanh trunc erf erfc expit logit"""  # the last are SciPy's

UFUNCS: dict[str, Function] = {name: TORCH[name] for name in _SAME_IN_TORCH.split()} | {
    "cbrt": unary(fn.cbrt),
    "conjugate": TORCH["conj"],
    "degrees": TORCH["rad2deg"],
    "equal": TORCH["eq"],
    "fabs": TORCH["abs"],
    "floor_divide": rounded_once(binary(fn.floor_divide)),
    "fmod": binary(fn.fmod),
    "invert": TORCH["bitwise_not"],
    "power": TORCH["pow"],
    "radians": TORCH["deg2rad"],
    "reciprocal": lambda x: binary(fn.quotient)(1, x) if kind_of(x) == "i" else 1 / x,
    "remainder": binary(fn.remainder),
    "rint": unary(fn.rint),
    "sign": unary(ew.sign),
    "vecdot": lambda a, b: TORCH["linalg_vecdot"](a, b).astype(a.dtype),
}
"""Each takes operands that have the dtypes of NumPy's own loop."""


def _array(value: Any) -> Any:
    """A list as NumPy would read it."""
    return tensor(np.asarray(value)) if isinstance(value, list | tuple) else value


def _cast(value: Any, dtype: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value.astype(dtype)
    return full((), value, dtype=dtype)


def _promoted(*values: Any) -> list[Tensor]:
    """All in their common dtype, to which a Python number adds only its kind."""
    values = tuple(map(_array, values))
    dtype = np.result_type(*(x.node.dtype if isinstance(x, Tensor) else x for x in values))
    return [_cast(x, dtype) for x in values]


def call_ufunc(ufunc: np.ufunc, *operands: Any, dtype: Any = None) -> Any:
    operands = tuple(map(_array, operands))
    given = [
        x.node.dtype
        if isinstance(x, Tensor)
        else type(x)
        if type(x) in _WEAK
        else np.result_type(x)
        for x in operands
    ]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),)
    *inputs, output = ufunc.resolve_dtypes((*given, None), signature=signature)
    # An exponent stays a number, for which there are quicker ways than the general power.
    cast = [
        x if i and ufunc is np.power and type(x) in _WEAK else _cast(x, each)
        for i, (x, each) in enumerate(zip(operands, inputs, strict=True))
    ]
    return UFUNCS[ufunc.__name__](*cast).astype(as_dtype(output))


def _along(name: str, x: Tensor, axis: Any, keepdims: bool, **options: Any) -> Any:
    """Torch's reduction, for which no axes would mean all of them."""
    if axis == ():
        return TORCH[name](x[..., None], -1, **options)
    return TORCH[name](x, axis, keepdim=keepdims, **options)


def _accumulation(name: str) -> Function:
    return lambda a, axis=None, dtype=None, *, keepdims=False: _along(
        name, a, axis, keepdims, dtype=dtype
    )


def _selection(name: str) -> Function:
    return lambda a, axis=None, *, keepdims=False: _along(name, a, axis, keepdims)


def _truth(name: str) -> Function:
    return lambda a, axis=None, *, keepdims=False: _along(name, a != 0, axis, keepdims)


def _spread(
    name: str,
    a: Tensor,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    correction: float | None = None,
) -> Any:
    correction = ddof if correction is None else correction
    return _along(name, a.astype(dtype or a.dtype), axis, keepdims, correction=correction)


def _cumsum(a: Tensor, axis: int | None = None, dtype: Any = None) -> Any:
    return TORCH["cumsum"](a.reshape(-1) if axis is None else a, axis or 0, dtype=dtype)


def _clip(
    a: Tensor, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None
) -> Any:
    bounds = {"clamp_min": (a_min, min), "clamp_max": (a_max, max)}
    for name, spellings in bounds.items():
        for bound in spellings:
            a = a if bound is None else TORCH[name](*_promoted(a, bound))
    return a


def _dot(a: Any, b: Any) -> Any:
    a, b = _promoted(a, b)
    if b.ndim > 2:
        raise UnsupportedFormError("dot takes at most a matrix on its right; use einsum or @")
    return TORCH["matmul"](a, b) if a.ndim and b.ndim else a * b


def _transpose(a: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    return a.T if axes is None else a.permute(axes)


def _split(ary: Tensor, indices_or_sections: Any, axis: int = 0) -> list[Tensor]:
    length, cuts = ary.shape[axis], indices_or_sections
    if isinstance(cuts, int):
        if length % cuts:
            raise ValueError(f"axis {axis} of a {ary.node} has no {cuts} equal parts")
        cuts = [length // cuts * part for part in range(1, cuts)]
    parts = (range(length)[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True))
    return [narrow(ary, axis, part.start, len(part)) for part in parts]


def _diff(a: Tensor, n: int = 1, axis: int = -1) -> Tensor:
    for _ in range(min(n, a.shape[axis])):
        later, earlier = (narrow(a, axis, start, a.shape[axis] - 1) for start in (1, 0))
        a = later != earlier if kind_of(a) == "b" else later - earlier
    return a


def _expand_dims(a: Tensor, axis: Any) -> Tensor:
    return a.reshape(np.expand_dims(np.broadcast_to(0, a.shape), axis).shape)


def _joining(name: str) -> Function:
    return lambda arrays, axis=0: TORCH[name](_promoted(*arrays), _given(axis))


def _given(axis: int | None) -> int:
    if axis is None:
        raise UnsupportedFormError("this function needs an axis here")
    return axis


def _filled(value: Any) -> Function:
    return lambda a, dtype=None: TORCH["full_like"](a, value, dtype=dtype)


REDUCTIONS: dict[str, Function] = {
    **{name: _accumulation(name) for name in ("sum", "mean", "prod")},
    **{name: _selection(name) for name in ("amax", "amin", "argmax", "argmin")},
    **{name: _truth(name) for name in ("any", "all")},
    **{name: partial(_spread, name) for name in ("var", "std")},
    **{name: _selection(f"a{name}") for name in ("max", "min")},
}

FUNCTIONS: dict[str, Function] = REDUCTIONS | {
    "cumsum": _cumsum,
    "linalg.norm": lambda x, ord=None, axis=None, keepdims=False: TORCH["linalg_norm"](
        x, ord, axis, keepdims
    ),
    "where": lambda condition, x, y: where(_array(condition) != 0, *_promoted(x, y)),
    "clip": _clip,
    "round": lambda a, decimals=0: TORCH["round"](
        a.astype(float16) if kind_of(a) == "b" else a, decimals=decimals
    ),
    "nan_to_num": lambda x, *, nan=0.0, posinf=None, neginf=None: TORCH["nan_to_num"](
        x, nan, posinf, neginf
    ),
    "real": TORCH["real"],
    "imag": lambda x: TORCH["imag" if kind_of(x) == "c" else "zeros_like"](x),
    "copy": lambda a: a,
    "astype": lambda x, dtype, *, copy=True: x.astype(dtype),
    "zeros_like": _filled(0),
    "ones_like": _filled(1),
    "empty_like": _filled(0),
    "full_like": lambda a, fill_value, dtype=None: _filled(fill_value)(a, dtype),
    "dot": _dot,
    "einsum": lambda subscripts, *operands, optimize=False: TORCH["einsum"](
        subscripts, *_promoted(*operands)
    ),
    "cross": lambda a, b, *, axis=-1: TORCH["linalg_cross"](*_promoted(a, b), dim=axis),
    "diff": _diff,
    "concatenate": _joining("cat"),
    "stack": _joining("stack"),
    "hstack": lambda tup: TORCH["hstack"](_promoted(*tup)),
    "column_stack": lambda tup: TORCH["column_stack"](_promoted(*tup)),
    "split": _split,
    "reshape": lambda a, shape: TORCH["reshape"](a, shape),
    "transpose": _transpose,
    "swapaxes": lambda a, axis1, axis2: a.transpose(axis1, axis2),
    "moveaxis": TORCH["movedim"],
    "expand_dims": _expand_dims,
    "squeeze": lambda a, axis=None: TORCH["squeeze"](a, axis),
    "broadcast_to": lambda array, shape: TORCH["expand"](array, shape),
    "flip": lambda m, axis=None: TORCH["flip"](m, range(m.ndim) if axis is None else axis),
    "roll": lambda a, shift, axis: TORCH["roll"](a, shift, axis),
    "tile": lambda A, reps: TORCH["tile"](A, integers([reps])),
    "repeat": lambda a, repeats, axis: TORCH["repeat_interleave"](a, repeats, _given(axis)),
}
FUNCTIONS["around"] = FUNCTIONS["round"]
