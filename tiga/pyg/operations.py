"""What Torch's functions do with a handle, with edge values and with deferred tensors.

A rule gives a result, or None if the call is not of its form. Then a call on edge values is traced,
or else runs on their elements. Anything else that involves `edge_index` itself is refused.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from tiga.compiler.ir import TRACED_ROWS
from tiga.interop.calling import names, tensors_in
from tiga.interop.traced import TracedTensor
from tiga.pyg import attention, scattering
from tiga.pyg import expressions as ex
from tiga.pyg.edges import SOURCE, TARGET, Edges, stored
from tiga.pyg.tensors import (
    Deferred,
    EdgeHandle,
    EdgeValue,
    RefusalError,
    Symbolic,
    refusal,
    tag_of,
)
from tiga.tensors.creation import arange, from_source, from_torch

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
    args, kwargs = tree_map_only(Deferred, Deferred.present, (args, kwargs))
    if name == "requires_grad" and isinstance(args[0], EdgeValue):
        return args[0].traced.requires_grad
    for rule in _RULES.get(name, ()):
        if (result := rule(*args, **kwargs)) is not None:
            return result
    tensors = [x for x in tree_leaves((args, kwargs)) if isinstance(x, Symbolic)]
    values = [x for x in tensors if isinstance(x, EdgeValue)]
    has_handle = any(isinstance(x, EdgeHandle) for x in tensors)
    has_index = has_handle or any(x.end is not None for x in values)
    is_in_place = _is_in_place(name, kwargs)
    target = kwargs.get("out", args[0] if args else None) if is_in_place else None
    if values and name in _NEEDING_IDENTITY:
        raise refusal(f"{name} is not supported on values for each edge")
    is_writable = target is None or (isinstance(target, Symbolic) and not _is_end(target))
    if values and not has_handle and is_writable:
        try:
            return _traced(function, name, is_property, args, kwargs, values[0], target)
        except RefusalError:
            raise
        except (TypeError, ValueError, AttributeError):
            pass  # it is not a function of one edge, or Torch is about to say what is wrong
    if has_index and name not in _READING:
        raise refusal(f"{name} is not supported on edge_index, whose edges stay in Tiga's pages")
    changed = elements(target).clone() if isinstance(target, EdgeValue) else None

    def real(x: Symbolic) -> torch.Tensor:
        return changed if x is target and changed is not None else elements(x)

    args, kwargs = tree_map_only(Symbolic, real, (args, kwargs))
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
    given, options = tree_map_only(torch.Tensor, operand, (list(args), dict(kwargs)))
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
    results = list(tensors_in(result))
    if target is None and not (
        results and all(x.node.shape[:1] == (TRACED_ROWS,) for x in results)
    ):
        raise TypeError("its result has no row for each edge")
    if written and isinstance(target, Deferred):
        target.become(written[0])

    def wrapped(traced: TracedTensor) -> EdgeValue:
        value = known.get(id(traced))
        return EdgeValue.of(edges, traced, first.device) if value is None else value

    result = tree_map_only(TracedTensor, wrapped, result)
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


def _rule(text: str) -> Callable[[Rule], Rule]:
    def register(rule: Rule) -> Rule:
        for name in text.split():
            _RULES.setdefault(name, []).append(rule)
        return rule

    return register


def _is_end(index: object) -> bool:
    return isinstance(index, EdgeValue) and index.end is not None


def _is_row(index: Any) -> bool:
    return _is_end(index) and index.ndim == 1


def _is_all(key: object) -> bool:
    return key is ... or (isinstance(key, slice) and key == slice(None))


def _first_axis(key: Any) -> Any:
    """`key`, without the whole slices that follow it."""
    return key[0] if isinstance(key, tuple) and key and all(map(_is_all, key[1:])) else key


# The handle.


@_rule("__getitem__")
def _part_of_handle(x: Any, key: Any) -> Any:
    if not isinstance(x, EdgeHandle):
        return None
    key = _first_axis(key)
    if isinstance(key, int):
        return ex.end_of(x.edges, (SOURCE, TARGET)[key], x.device)
    if isinstance(key, list) and key == [TARGET, SOURCE]:
        return x.flip(0)
    if isinstance(key, tuple) and len(key) == 2 and _is_all(key[0]) and _is_mask(key[1], x.edges):
        return EdgeHandle.of(_selection(x.edges, key[1]), x.device)
    return None


@_rule("unbind")
def _rows_of_handle(x: Any, dim: int = 0) -> Any:
    return (x[SOURCE], x[TARGET]) if isinstance(x, EdgeHandle) and dim in (0, -2) else None


@_rule("__iter__")
def _iterate(x: Any) -> Any:
    return iter(x.unbind()) if isinstance(x, EdgeHandle) else None


@_rule("flip")
def _flip(x: Any, dims: Any = None, *more: Any) -> Any:
    is_of_rows = isinstance(x, EdgeHandle) and not more and dims in (0, [0], (0,))
    return EdgeHandle.of(x.edges.reversed(), x.device) if is_of_rows else None


@_rule("stack")
def _stack(rows: Sequence[Any], dim: int = 0, **options: Any) -> Any:
    if len(rows) != 2 or dim or options or not all(map(_is_row, rows)):
        return None
    first, second = rows
    if first.edges is not second.edges or first.end == second.end:
        return None
    return EdgeHandle.of(
        first.edges if first.end == SOURCE else first.edges.reversed(), first.device
    )


@_rule("clone contiguous detach long __deepcopy__")
def _same_handle(x: Any, *args: Any, **kwargs: Any) -> Any:
    return x if isinstance(x, EdgeHandle) else None  # it never changes


def _handle_on_device(method: str, x: Any, *args: Any, **kwargs: Any) -> Any:
    if not isinstance(x, EdgeHandle):
        return None
    like = getattr(torch.empty(0, dtype=x.dtype, device=x.device), method)(*args, **kwargs)
    return EdgeHandle.of(x.edges, like.device) if like.dtype == x.dtype else None


for _method in ("to", "cpu", "cuda"):
    _rule(_method)(partial(_handle_on_device, _method))


@_rule("max")
def _largest_node(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not (isinstance(x, EdgeHandle) or _is_end(x)) or not x.edges.count:
        return None
    extent = max(x.edges.extent) if isinstance(x, EdgeHandle) else x.edges.extent[x.end]
    return torch.tensor(extent - 1, device=x.device)


@_rule("min")
def _smallest_node(x: Any, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or not isinstance(x, EdgeHandle) or not x.edges.count:
        return None
    relation = x.edges.relation
    first_target = (from_source(relation.offsets) == 0).sum().item() - 1
    return torch.tensor(
        min(from_source(relation.columns).min().item(), first_target), device=x.device
    )


# Choosing and adding edges.


def _is_mask(key: object, edges: Edges) -> bool:
    return isinstance(key, torch.Tensor) and key.dtype == torch.bool and key.shape == (edges.count,)


def _selection(edges: Edges, mask: torch.Tensor) -> Edges:
    value = on_edges(edges, mask)
    if value.tag[0] == "loops":
        return edges.loops(value.tag[1])
    return edges.selected(stored(from_torch(ex.in_own_order(value)).to("cpu") | False))


@_rule("__getitem__")
def _masked(x: Any, key: Any) -> Any:
    key = _first_axis(key)
    owner = key if isinstance(key, EdgeValue) else x
    if not isinstance(owner, EdgeValue) or not _is_mask(key, owner.edges) or len(x) != len(key):
        return None
    result = ex.moved(value := on_edges(owner.edges, x), _selection(owner.edges, key))
    return result.clone() if result is value else result


@_rule("cat concat")
def _with_loops(parts: Sequence[Any], dim: int = 0, **options: Any) -> Any:
    if len(parts) != 2 or options:
        return None
    first, new = parts
    if isinstance(first, EdgeHandle) and dim in (1, -1) and _are_loops(new):
        return EdgeHandle.of(first.edges.with_loops(new.shape[1]), first.device)
    if not isinstance(first, EdgeValue) or isinstance(new, EdgeValue) or first.end is not None:
        return None
    if dim not in (0, -first.ndim) or new.shape[1:] != first.shape[1:] or not first.edges.count:
        return None
    # PyG adds the values of the loops before the loops. On other edges this is still their `cat`.
    edges, column = first.edges.with_loops(len(new)), (-1, *[1] * (first.ndim - 1))
    is_new = ex.own(edges, edges.origin, first.device).view(column) < 0
    if tag_of(new)[0] == "filled":
        added = ex.constant(edges, new.tag[1], new)
    elif len(new) == edges.relation.num_dst:
        added = ex.gathered(edges, TARGET, elements(new))
    else:
        return None
    return torch.where(is_new, added, ex.moved(first, edges))


def _are_loops(x: torch.Tensor) -> bool:
    if tag_of(x)[0] == "range":
        return x.shape == (2, tag_of(x)[1])
    if isinstance(x, Symbolic) or x.ndim != 2 or len(x) != 2:
        return False
    return bool((x == torch.arange(x.shape[1], device=x.device)).all())


# Gathering and scattering.


@_rule("__getitem__")
def _subscript(x: Any, key: Any) -> Any:
    return _index_select(x, 0, _first_axis(key))


@_rule("index_select")
def _index_select(x: Any, dim: int, index: Any) -> Any:
    if not _is_row(index):
        return None
    if dim not in (0, -x.ndim):  # an expression has the edges as its first axis
        return elements(x.movedim(dim, 0).index_select(0, index)).movedim(0, dim)
    later = attention.deferred_gather(x, index)
    return ex.gathered(index.edges, index.end, elements(x)) if later is None else later


_rule("add __add__")(attention.with_epsilon)


@_rule("view")
def _row_on_other_axis(x: Any, *shape: Any, **options: Any) -> Any:
    lengths = list(shape[0] if len(shape) == 1 and isinstance(shape[0], Sequence) else shape)
    if not _is_row(x) or lengths[:1] != [1] or sorted(lengths) != [-1, *[1] * (len(lengths) - 1)]:
        return None
    return _spread(x, lengths.index(-1), [len(x) if n < 0 else n for n in lengths])


@_rule("expand_as")
def _spread_as(x: Any, other: Any) -> Any:
    is_spread = tag_of(x)[0] == "spread" and x.ndim == other.ndim
    return _spread(x.tag[1], x.tag[2], other.shape) if is_spread else None


def _spread(row: EdgeValue, axis: int, shape: Sequence[int]) -> Deferred:
    """A row of `edge_index` along a later axis, which only a scatter can take."""

    def make() -> torch.Tensor:
        raise refusal("a row of edge_index on a later axis can only be the index of a scatter")

    return Deferred.of(("spread", row, axis), make, shape, row.dtype, row.device)


@_rule("embedding")
def _embedding(index: Any, weight: Any, **options: Any) -> Any:
    is_plain = all(options.get(key) is None for key in ("padding_idx", "max_norm"))
    is_dense = not options.get("scale_grad_by_freq") and not options.get("sparse")
    return _index_select(weight, 0, index) if is_plain and is_dense else None


@_rule("scatter_reduce")
def _scatter_reduce(
    x: Any, dim: int, index: Any, src: Any, reduce: str, *, include_self: bool = True
) -> Any:
    if tag_of(index)[0] == "spread" and index.tag[2] == dim % x.ndim and index.shape == src.shape:
        x, src = x.movedim(dim, 0), src.movedim(dim, 0)
        index = _like(index.tag[1], src)
        return x.scatter_reduce(0, index, src, reduce, include_self=include_self).movedim(0, dim)
    if not _is_end(index) or dim not in (0, -x.ndim):
        return None
    if not (index.shape == src.shape and src.shape[1:] == x.shape[1:] and src.dtype == x.dtype):
        return None
    return scattering.scattered(x, index, on_edges(index.edges, src), reduce, include_self)


@_rule("scatter_add")
def _scatter_add(x: Any, dim: int, index: Any, src: Any) -> Any:
    return _scatter_reduce(x, dim, index, src, "sum")


@_rule("index_add")
def _index_add(x: Any, dim: int, index: Any, source: Any, *, alpha: float = 1) -> Any:
    if not _is_row(index) or len(source) != len(index):
        return None
    return _scatter_add(x, dim, _like(index, source), source if alpha == 1 else source * alpha)


def _like(row: torch.Tensor, values: torch.Tensor) -> torch.Tensor:
    return row.view(-1, *[1] * (values.ndim - 1)).expand(values.shape)


def _in_place(rule: Rule, x: Any, *args: Any, **kwargs: Any) -> Any:
    if (result := rule(x, *args, **kwargs)) is None:
        return None
    return x.become(result) if isinstance(x, Deferred) else x.copy_(result)


for _name in ("scatter_reduce", "scatter_add", "index_add"):
    _rule(f"{_name}_")(partial(_in_place, *_RULES[_name]))


@_rule("__setitem__")
def _assign(x: Any, key: Any, values: Any) -> Any:
    index = _first_axis(key)
    if not _is_row(index) or getattr(values, "shape", None) != (len(index), *x.shape[1:]):
        return None
    if not len(index):
        return x
    return _in_place(scattering.assigned, x, index, on_edges(index.edges, values))


# Tensors that PyG makes only to scatter them, or to scatter into them.


def filled(fill: Any, lengths: Sequence[Any], dtype: torch.dtype, device: Any) -> Deferred:
    shape = tuple(lengths[0] if len(lengths) == 1 and isinstance(lengths[0], Sequence) else lengths)
    make = partial(ex.filled, shape, fill, dtype, device := torch.device(device))
    return Deferred.of(("filled", fill), make, shape, dtype, device)


def node_range(count: int, device: Any, shape: Sequence[int] | None = None) -> Deferred:
    """`arange(count)`, perhaps as each row of a matrix."""
    shape, device = shape or (count,), torch.device(device)

    def make() -> torch.Tensor:
        numbers = ex.computed(lambda: arange(count, device=ex.native_device(device)))
        return numbers if len(shape) == 1 else numbers.repeat(shape[0], 1)

    return Deferred.of(("range", count), make, shape, torch.int64, device)


def _new(
    fill: Any, x: Any, *lengths: Any, dtype: Any = None, device: Any = None, **more: Any
) -> Any:
    return None if more else filled(fill, lengths, dtype or x.dtype, device or x.device)


_rule("new_zeros")(partial(_new, 0))
_rule("new_ones")(partial(_new, 1))


@_rule("new_full")
def _new_full(x: Any, size: Any, fill_value: Any, **options: Any) -> Any:
    return _new(fill_value, x, size, **options) if isinstance(fill_value, int | float) else None


@_rule("view")
def _range_as_row(x: Any, *shape: Any, **options: Any) -> Any:
    is_row = tag_of(x)[0] == "range" and x.ndim == 1 and shape == (1, -1)
    return node_range(len(x), x.device, (1, len(x))) if is_row else None


@_rule("repeat")
def _range_as_loops(x: Any, *times: Any, **options: Any) -> Any:
    is_loops = tag_of(x)[0] == "range" and x.shape[:-1] in ((), (1,)) and times == (2, 1)
    return node_range(x.shape[-1], x.device, (2, x.shape[-1])) if is_loops else None
