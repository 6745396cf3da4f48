"""What happens when Torch or NumPy meets a `tg.Tensor` among a function's arguments."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from tiga import nests
from tiga.compiler.ir import Node
from tiga.interop import dispatch, numpy_functions
from tiga.interop.calling import UnsupportedFormError
from tiga.interop.traced import ARITHMETIC, TracedArray, TracedTensor, is_numpys
from tiga.tensors.operands import is_torch
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError, active_trace

Options = Mapping[str, Any]

_REFLECTIONS = {ufunc: f"__r{name}__" for name, ufunc in ARITHMETIC.items()} | {
    **{np.less: "__gt__", np.less_equal: "__ge__", np.equal: "__eq__"},
    **{np.greater: "__lt__", np.greater_equal: "__le__", np.not_equal: "__ne__"},
}
_REDUCTIONS = {np.add: "sum", np.multiply: "prod", np.maximum: "max", np.minimum: "min"}
_REDUCTIONS |= {np.logical_and: "all", np.logical_or: "any"}


def _size(a: Tensor, axis: int | None = None) -> int:
    return math.prod(a.shape) if axis is None else a.shape[axis]


_QUERIES: dict[str, Callable[..., Any]] = {
    "shape": lambda a: a.shape,
    "ndim": lambda a: a.ndim,
    "size": _size,
}


def torch_function(function: Any, args: Sequence[Any], kwargs: Options) -> Any:
    name = function.__name__
    if name == "numel":
        return _size(args[0])
    if function.__qualname__ == "TensorBase.where":  # unlike the function, it starts with a choice
        return TracedTensor.where(*args, **kwargs)
    is_method_in_place = name.startswith(("__i", "__set")) if name[-2:] == "__" else name[-1] == "_"
    if is_torch(target := args[0] if is_method_in_place else kwargs.get("out")):
        return _into_torch(function, target, args, kwargs)
    return dispatch.call_torch(name, args, kwargs)


def as_torch(node: Node) -> Any:
    from tiga.interop import paged

    return paged.as_torch(node)


def _into_torch(function: Any, target: Any, args: Sequence[Any], kwargs: Options) -> Any:
    """A write to one of Torch's own tensors, for which Torch needs the values now."""
    ours = nests.leaves((args, kwargs), Tensor)
    if not is_staging() and all(hasattr(type(x), "materialize") for x in ours):
        args, kwargs = nests.mapped(lambda x: x.materialize(), (args, kwargs), Tensor)
        return function(*args, **kwargs)
    # Python answers a TypeError from `+=` with `+`. That is right only if the shape must grow.
    error = UntraceableError if any(x.node.traced for x in ours) else RuntimeError
    raise error(
        f"{function.__name__} cannot write Tiga's values to a Torch tensor in place; use its "
        "result, or start from zeros_like of a field"
    )


def array_function(function: Any, args: Sequence[Any], kwargs: Options) -> Any:
    name = f"{function.__module__}.{function.__name__}".removeprefix("numpy.")
    if name in _QUERIES:
        return _QUERIES[name](*args, **kwargs)
    if name in numpy_functions.REDUCTIONS:
        return _reduction(name, args, kwargs)
    if _is_lazy(args, kwargs) and (name in numpy_functions.FUNCTIONS or _is_traced(args, kwargs)):
        return dispatch.call_numpy(name, args, kwargs, _maker(args))
    return np.empty(0).__array_function__(function, (np.ndarray,), tuple(args), kwargs)


def array_ufunc(ufunc: np.ufunc, method: str, args: Sequence[Any], kwargs: Options) -> Any:
    is_call = method == "__call__"
    if is_call and not kwargs and (reflection := _reflection(ufunc, args)):
        return reflection(args[0])
    if method == "reduce" and ufunc in _REDUCTIONS:
        options = {key: x for key, x in kwargs.items() if x is not None or key == "axis"}
        return _reduction(_REDUCTIONS[ufunc], args, {"axis": 0} | options)
    is_known = is_call and ufunc.__name__ in numpy_functions.UFUNCS
    if _is_traced(args, kwargs) and not is_call:
        raise UntraceableError(f"the operation {ufunc.__name__}.{method} is not supported")
    if _is_traced(args, kwargs) or (is_known and _is_lazy(args, kwargs)):
        return dispatch.call_ufunc(ufunc, args, kwargs, _maker(args))
    if nests.leaves(args[0] if method == "at" else kwargs.get("out"), Tensor):
        raise TypeError(f"{ufunc.__name__} cannot write to a tg.Tensor, which never changes")
    return _in_numpy(getattr(ufunc, method), args, kwargs)


def _reflection(ufunc: np.ufunc, args: Sequence[Any]) -> Any:
    """For `array * tensor`, the tensor's own operator: it stays lazy, and keeps Tiga's dtypes."""
    if ufunc not in _REFLECTIONS or not isinstance(args[0], np.ndarray | np.generic):
        return None
    is_beyond_tensors = ufunc is np.matmul and not args[0].ndim == args[1].ndim == 2
    return None if is_beyond_tensors else getattr(args[1], _REFLECTIONS[ufunc], None)


def _reduction(name: str, args: Sequence[Any], kwargs: Options) -> Any:
    if _is_lazy(args, kwargs):
        return dispatch.call_numpy(name, args, kwargs, _maker(args))
    if kwargs.get("out") is None:
        with suppress(UnsupportedFormError):  # streamed, since the tensor may not fit in memory
            return dispatch.call_numpy(name, args, kwargs, wrap).to_numpy()[()]
    elif nests.leaves(kwargs["out"], Tensor):
        raise TypeError(f"{name} cannot write to a tg.Tensor, which never changes")
    return _in_numpy(getattr(np, name), args, kwargs)


def _in_numpy(function: Any, args: Sequence[Any], kwargs: Options) -> Any:
    args, kwargs = nests.mapped(np.asarray, (args, kwargs), Tensor)
    return function(*args, **kwargs)


def _is_traced(args: Sequence[Any], kwargs: Options) -> bool:
    return any(x.node.traced for x in nests.leaves((args, kwargs), Tensor))


def _is_lazy(args: Sequence[Any], kwargs: Options) -> bool:
    """Whether the call is part of an expression. Anywhere else NumPy gives arrays of its own."""
    return bool(active_trace.get()) or is_staging() or _is_traced(args, kwargs)


def _maker(args: Sequence[Any]) -> Any:
    tensors = nests.leaves(args, Tensor)
    return TracedArray if tensors and all(map(is_numpys, tensors)) else wrap
