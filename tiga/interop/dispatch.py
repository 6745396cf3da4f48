"""A call as Torch or NumPy makes it: which function it names, what it aliases, what it changes."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from tiga import nests
from tiga.compiler.ir import Node
from tiga.compiler.ops.elementwise import cast
from tiga.dtypes import DType, category
from tiga.interop import aliasing, numpy_functions
from tiga.interop.aliasing import Mutable
from tiga.interop.calling import UnsupportedFormError, apply, names
from tiga.interop.torch_functions import FUNCTIONS, call, refusal
from tiga.interop.torch_modes import autocast_dtype
from tiga.tensors.operands import is_torch
from tiga.tensors.selection import select
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import UntraceableError

Make = Callable[[Node], Tensor]

# What a result has to do with the first argument, in either library.
_VIEWS = names(
    """broadcast_to chunk detach expand expand_as expand_dims getitem moveaxis movedim narrow
    permute real select split squeeze swapaxes transpose unbind unflatten unsqueeze"""
)
_VIEWS_IF_STRIDES_ALLOW = frozenset(["flatten", "reshape", "reshape_as", "view", "view_as"])
_TORCH_VIEWS, _NUMPY_VIEWS = _VIEWS | {"conj", "imag"}, _VIEWS | {"flip"}
_ITSELF_IF_UNCHANGED = names(
    """bfloat16 bool byte char contiguous double float half int long positive short to
    type type_as"""
)

_BASIC = (int, np.integer, slice)
_OPERATORS = {"and": "bitwise_and", "or": "bitwise_or", "xor": "bitwise_xor", "mod": "remainder"}
_OPERATORS |= {"truediv": "div"}


class MisfitError(UntraceableError):
    """A result cannot replace the value that it is to be written to."""


def call_torch(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    options = dict(kwargs)
    if "input" in options:
        args = (options.pop("input"), *args)
    asked = name = _spelled_as_function(name)
    target = options.pop("out", None)
    if options.pop("inplace", False) or name.endswith("_"):
        name, target = name.removesuffix("_"), args[0]
    changes_form = target is not None and name in _TORCH_VIEWS | _VIEWS_IF_STRIDES_ALLOW
    if name not in FUNCTIONS or changes_form:
        raise UntraceableError(refusal(asked))
    if half := autocast_dtype(name):
        args = [_halved(x, half) for x in args]
        options = {key: _halved(x, half) for key, x in options.items()}
    if target is not None:
        return store(name, target, call(name, args, options))
    result = _with_aliases(name, _TORCH_VIEWS, args, partial(call, name, args, options))
    if name == "dropout" and isinstance(args[0], Tensor) and result.node is args[0].node:
        return args[0]
    if name in _ITSELF_IF_UNCHANGED and isinstance(x := args[0], Mutable):
        is_same = result.node.dtype == x.node.dtype and result.node.device == x.node.device
        is_copy = options.get("copy") or (name == "contiguous" and not aliasing.is_contiguous(x))
        return x if is_same and not is_copy else result
    return result


def call_numpy(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], make: Make) -> Any:
    if name not in numpy_functions.FUNCTIONS:
        raise UnsupportedFormError(refusal(name))
    options = dict(kwargs)
    target = options.pop("out", None)
    run = partial(apply, name, numpy_functions.FUNCTIONS[name], args, options, make)
    if target is not None:
        return store(name, target, run())
    return _with_aliases(name, _NUMPY_VIEWS, args, run)


def call_ufunc(ufunc: np.ufunc, args: Sequence[Any], kwargs: Mapping[str, Any], make: Make) -> Any:
    if (name := ufunc.__name__) not in numpy_functions.UFUNCS:
        raise UnsupportedFormError(refusal(name))
    options = dict(kwargs)
    (target,) = options.pop("out", [None])
    result = apply(name, numpy_functions.call_ufunc, (ufunc, *args), options, make)
    return result if target is None else store(name, target, result)


def subscript(x: Tensor, key: Any, make: Make = wrap) -> Any:
    """`x[key]`: a view for integers and slices, and a copy for a list or a tensor."""
    parts = tuple(map(_as_position, key if isinstance(key, tuple) else [key]))
    key = parts if isinstance(key, tuple) else parts[0]
    if all(part is None or part is ... or isinstance(part, _BASIC) for part in parts):
        return _with_aliases("getitem", _VIEWS, [x], lambda: make(select(x.node, key)))
    return apply("indexing", FUNCTIONS["getitem"], (x, key), {}, make)


def _as_position(part: Any) -> Any:
    """An array that is a single integer indexes as that integer does."""
    is_single = (is_torch(part) or isinstance(part, np.ndarray)) and not part.ndim
    return part.item() if is_single else part


def store(name: str, target: Any, result: Any) -> Any:
    """Write the result of `name` to `target`, which keeps its shape and dtype."""
    if not isinstance(result, Tensor):
        raise UnsupportedFormError(f"{name} with several results takes no out")
    if not isinstance(target, Mutable):
        kind = "a tg.Tensor never changes" if isinstance(target, Tensor) else "it is not traced"
        raise UntraceableError(
            f"{name} cannot write to this tensor in place, since {kind}; use its result, "
            "or start from zeros_like of a field"
        )
    old, new = target.node, result.node
    is_wider = "bifc".index(category(new.dtype)) > "bifc".index(category(old.dtype))
    if new.shape != old.shape or is_wider:
        raise MisfitError(f"{name} gives a {new}, which cannot replace a {old} in place")
    aliasing.write(target, cast(new, old.dtype))
    return target


def _spelled_as_function(name: str) -> str:
    """`__iadd__` is `add_`, and `special_erf` is `erf`."""
    if not name.startswith("__"):
        return name.removeprefix("special_")
    name = name.strip("_")
    is_augmented = name[0] == "i" and _OPERATORS.get(name[1:], name[1:]) in FUNCTIONS
    name = name[is_augmented:]
    return _OPERATORS.get(name, name) + "_" * is_augmented


def _halved(value: Any, half: DType) -> Any:
    if (isinstance(value, Tensor) or is_torch(value)) and as_node(value).dtype == np.float32:
        return wrap(cast(as_node(value), half.dtype))
    return value


def _with_aliases(
    name: str, views: frozenset[str], args: Sequence[Any], run: Callable[[], Any]
) -> Any:
    may_copy = name in _VIEWS_IF_STRIDES_ALLOW
    if not (may_copy or name in views) or not args or not isinstance(parent := args[0], Mutable):
        return run()
    aliasing.before_viewing(parent)
    result = run()
    for view in nests.leaves(result, Tensor):
        if isinstance(view, Mutable):
            aliasing.link(view, parent, unless_copied=may_copy)
    return result
