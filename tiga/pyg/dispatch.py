"""What Torch's functions do with a handle, with edge values and with deferred tensors.

A rule gives a result, or None if the call is not of its form. Then a call on edge values is traced,
or else runs on their elements. Anything else that involves `edge_index` itself is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch

from tiga import nests
from tiga.compiler.ir import TRACED_ROWS
from tiga.interop.calling import names
from tiga.interop.traced import TracedTensor
from tiga.pyg import attention
from tiga.pyg import expressions as ex
from tiga.pyg.edges import SOURCE, TARGET, Edges
from tiga.pyg.tensors import (
    Deferred,
    EdgeHandle,
    EdgeValue,
    RefusalError,
    Symbolic,
    refusal,
    running_layer,
    tag_of,
)
from tiga.tensors.tensor import Tensor

Rule = Callable[..., Any]
Options = Mapping[str, Any]

_METADATA = names(
    """shape dtype device layout ndim dim ndimension size numel nelement __len__ element_size
    is_cpu is_cuda is_meta is_sparse is_sparse_csr is_nested is_quantized is_floating_point
    is_complex is_contiguous __hash__"""
)
_READING = names("tolist numpy __array__ __reduce_ex__ equal")
_COPIES = names("clone contiguous cpu detach long to")
_REPEATS = _COPIES | names("expand expand_as repeat reshape squeeze unsqueeze view")
_NEEDING_IDENTITY = names("grad register_hook requires_grad_ retain_grad __set__")
_SHAPED = names("broadcast_to expand reshape view")
_SPELLINGS = {"__rdiv__": "__rtruediv__", "__idiv__": "__itruediv__"}

_RULES: dict[str, list[Rule]] = {}


def dispatch(function: Any, args: Sequence[Any], kwargs: Options) -> Any:
    name = function.__name__
    if is_property := name == "__get__":
        name = function.__self__.__name__
    if name in _METADATA:
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)
    args, kwargs = nests.mapped(Deferred.present, (args, kwargs), Deferred)
    if name == "requires_grad" and isinstance(args[0], EdgeValue):
        return args[0].traced.requires_grad
    for each in _RULES.get(name, ()):
        if (result := each(*args, **kwargs)) is not None:
            return result
    tensors = nests.leaves((args, kwargs), Symbolic)
    values = [x for x in tensors if isinstance(x, EdgeValue)]
    has_handle = any(isinstance(x, EdgeHandle) for x in tensors)
    has_index = has_handle or any(x.end is not None for x in values)
    is_in_place = _is_in_place(name, kwargs)
    target = kwargs.get("out", args[0] if args else None) if is_in_place else None
    if values and name in _NEEDING_IDENTITY:
        raise refusal(f"{name} is not supported on values for each edge")
    is_writable = target is None or (isinstance(target, Symbolic) and not is_end(target))
    if values and not has_handle and is_writable:
        try:
            return _traced(function, name, is_property, args, kwargs, values[0], target)
        except RefusalError:
            raise
        except (TypeError, ValueError, AttributeError):
            pass  # it is not a function of one edge, or Torch is about to say what is wrong
    if has_index and name not in _READING:
        cause = f"{name} is not supported on edge_index, whose edges stay in Tiga's pages"
        advice = "; torch.tensor(edge_index.numpy()) reads them into memory"
        raise refusal(cause + advice * (running_layer.get() is None))
    changed = elements(target).clone() if isinstance(target, EdgeValue) else None

    def real(x: Symbolic) -> torch.Tensor:
        return changed if x is target and changed is not None else elements(x)

    args, kwargs = nests.mapped(real, (args, kwargs), Symbolic)
    result = function(*args, **kwargs)
    if not isinstance(target, EdgeValue) or changed is None:
        return result
    if name == "copy_" or changed.shape != target.shape:
        raise refusal(f"{name} cannot change these values for each edge in place; use its result")
    return target.copy_(changed)


Symbolic.dispatch = dispatch


def _is_in_place(name: str, kwargs: Options) -> bool:
    if name.endswith("__"):
        return name.startswith(("__i", "__set")) and name not in (
            "__invert__",
            "__iter__",
            "__int__",
            "__index__",
        )
    return name.endswith("_") or bool(kwargs.get("inplace")) or kwargs.get("out") is not None


def elements(x: torch.Tensor) -> torch.Tensor:
    """The ordinary or paged tensor that `x` stands for."""
    if isinstance(x, EdgeHandle):
        return torch.stack([elements(x[SOURCE]), elements(x[TARGET])])
    if isinstance(x, Deferred):
        return elements(x.made())
    return ex.materialized(x) if isinstance(x, EdgeValue) else x


def on_edges(edges: Edges, x: torch.Tensor) -> EdgeValue:
    """`x`, which has a row for each of the edges, as their value."""
    if isinstance(x, EdgeValue) and x.edges is edges:
        return x
    if isinstance(x, Deferred) and x.tag[0] == "filled":
        value = ex.constant(edges, x.tag[1], x)
        value.tag = x.tag
        return value
    return ex.given(edges, elements(x))


def _traced(
    function: Any,
    name: str,
    is_property: bool,
    args: Sequence[Any],
    kwargs: Options,
    first: EdgeValue,
    target: Any,
) -> Any:
    """A tensor that only happens to have a row for each edge mixes rows, which tracing refuses."""
    edges, known = first.edges, dict[int, EdgeValue]()

    def operand(x: torch.Tensor) -> Any:
        if x.shape[:1] != (edges.count,) or (edges.count == 1 and not isinstance(x, Symbolic)):
            if x is target:
                raise TypeError("it has no row for each edge")
            return elements(x)
        value = on_edges(edges, x)
        value.check_history()
        known[id(value.traced)] = value
        if x is target:
            written.append(value)
        return value.traced

    written: list[EdgeValue] = []
    given, options = nests.mapped(operand, (list(args), dict(kwargs)), torch.Tensor)
    if name in _SHAPED and len(given) > 1:
        lengths = list(given[1] if isinstance(given[1], Sequence) else given[1:])
        if lengths[:1] == [edges.count]:
            given[1:] = [(TRACED_ROWS, *lengths[1:])]
    if is_property:
        call = partial(getattr, given[0], name)
    elif function.__qualname__.startswith(("Tensor.", "TensorBase.")):
        call = partial(getattr(given[0], _SPELLINGS.get(name, name)), *given[1:], **options)
    else:
        call = partial(function, *given, **options)
    result = ex.traced_call(edges, first.device, call, name)
    results = nests.leaves(result, Tensor)
    if target is None and not (
        results and all(x.node.shape[:1] == (TRACED_ROWS,) for x in results)
    ):
        raise TypeError("its result has no row for each edge")
    if written and isinstance(target, Deferred):
        target.become(written[0])

    def wrapped(traced: TracedTensor) -> EdgeValue:
        value = known.get(id(traced))
        return EdgeValue.of(edges, traced, first.device) if value is None else value

    result = nests.mapped(wrapped, result, TracedTensor)
    if isinstance(result, EdgeValue) and target is None and id(result.traced) not in known:
        result.tag = _tag(name, args, result) if not kwargs or name == "to" else Symbolic.tag
    return result


def _tag(name: str, args: Sequence[Any], result: EdgeValue) -> tuple[Any, ...]:
    tags = [tag_of(x) for x in args]
    if tags and tags[0][0] == "end" and name in _REPEATS and result.dtype == torch.int64:
        return tags[0]
    if name.strip("_") in ("eq", "ne") and {*tags} == {("end", SOURCE), ("end", TARGET)}:
        return ("loops", "eq" in name) if args[0].edges is args[1].edges else Symbolic.tag
    if name in ("__invert__", "logical_not") and tags and tags[0][0] == "loops":
        return "loops", not tags[0][1]
    return attention.follow(name, args, result)


def rule(text: str) -> Callable[[Rule], Rule]:
    """Registers a rule for the functions with those names."""

    def register(each: Rule) -> Rule:
        for name in text.split():
            _RULES.setdefault(name, []).append(each)
        return each

    return register


def is_end(index: object) -> bool:
    """Whether it is a row of `edge_index`, perhaps repeated along further axes."""
    return isinstance(index, EdgeValue) and index.end is not None


def is_row(index: Any) -> bool:
    return is_end(index) and index.ndim == 1


def is_all(key: object) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def first_axis(key: Any) -> Any:
    """`key`, without the whole slices that follow it."""
    return key[0] if isinstance(key, tuple) and key and all(map(is_all, key[1:])) else key
