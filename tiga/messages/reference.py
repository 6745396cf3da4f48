"""A call's meaning in eager Torch. It shares no code with the kernels, and holds every edge."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from tiga import nests
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.reductions import identity_of
from tiga.dtypes import as_dtype
from tiga.interop.traced import ARITHMETIC, NUMPY_METHODS, OTHER_OPERATORS, TORCH_KEYWORDS
from tiga.messages import reducers
from tiga.messages.binding import Binding, Named
from tiga.messages.folding import packer
from tiga.tensors.tensor import Tensor


class _NumpyField(torch.Tensor):
    """Torch's functions take it, but its operators and NumPy's methods are run by NumPy."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    __hash__ = torch.Tensor.__hash__

    def __getitem__(self, key: Any) -> Any:
        return super().__getitem__(key).as_subclass(_NumpyField)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return _in_numpy(getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return _in_numpy(function, args, kwargs)


def _in_numpy(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def as_field(x: Any) -> Any:
        if not isinstance(x, np.ndarray):
            return x
        is_shareable = x.flags.writeable and min(x.strides, default=0) >= 0
        return torch.from_numpy(x if is_shareable else x.copy()).as_subclass(_NumpyField)

    args, kwargs = nests.mapped(lambda x: x.numpy() if torch.is_tensor(x) else x, (args, kwargs))
    return nests.mapped(as_field, function(*args, **kwargs))


def _numpy_method(name: str) -> Any:
    def method(*args: Any, **kwargs: Any) -> Any:
        if kwargs.keys() & TORCH_KEYWORDS or any(type(x) in _TORCH_TYPES for x in args):
            return getattr(torch.Tensor, name)(*args, **kwargs)
        if name == "transpose" and len(args) == 3 <= args[0].ndim:
            return _in_numpy(np.swapaxes, args, kwargs)
        return _in_numpy(getattr(np.ndarray, name), args, kwargs)

    return method


_HALVES = torch.float16, torch.bfloat16
_TORCH_TYPES = torch.Tensor, torch.nn.Parameter
_OPERATORS = [*ARITHMETIC, *OTHER_OPERATORS, *(f"r{name}" for name in ARITHMETIC)]
for _name in (*NUMPY_METHODS, "reshape", "transpose", *(f"__{name}__" for name in _OPERATORS)):
    setattr(_NumpyField, _name, _numpy_method(_name))


def _field(value: Any, rows: Any = None) -> Any:
    """A copy, which the user's function may change."""
    tensor = _in_torch(value)
    tensor = tensor.clone() if rows is None else tensor[rows]
    return tensor.as_subclass(_NumpyField) if isinstance(value, np.ndarray) else tensor


def _plain(value: Any) -> Any:
    return value.as_subclass(torch.Tensor) if isinstance(value, _NumpyField) else value


def _in_torch(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.to_torch(copy=True)
    return torch.as_tensor(value) if isinstance(value, np.ndarray) else value


def _all_in_torch(named: Named) -> dict[str, Any]:
    return {
        name: _field(x) if isinstance(x, np.ndarray) else _in_torch(x) for name, x in named.items()
    }


def evaluate(binding: Binding) -> Any:
    graph = binding.graph
    binding = binding._replace(
        edge_params=_all_in_torch(binding.edge_params),
        node_params=_all_in_torch(binding.node_params),
    )
    offsets, sources = (_in_torch(each).long() for each in graph.resolve_csr())
    rows = torch.repeat_interleave(
        torch.arange(graph.num_dst, device=offsets.device), offsets.diff()
    )
    places = {"src": sources, "dst": rows, "edge": None}

    def on_edges(fields: Mapping[str, Named]) -> dict[str, dict[str, Any]]:
        return {
            role: {name: _field(value, places[role]) for name, value in named.items()}
            for role, named in fields.items()
        }

    fields = on_edges(binding.fields)
    fields["edge"] |= graph.derived_edge_fields(on_edges(graph.geometry))
    sent = binding.messages(fields)
    messages = [torch.as_tensor(_plain(each), device=rows.device) for each in sent]
    messages = [each if each.ndim else each.expand(len(rows)) for each in messages]
    wide = [each.float() if each.dtype in _HALVES else each for each in messages]
    aggregate = _reduce(binding.reducer, wide, rows, offsets)
    dtype, *others = {each.dtype for each in messages}
    if isinstance(aggregate, torch.Tensor) and dtype in _HALVES and not others:
        aggregate = aggregate.to(dtype)
    if isinstance(aggregate, torch.Tensor) and all(isinstance(x, _NumpyField) for x in sent):
        aggregate = aggregate.as_subclass(_NumpyField)
    dst = {name: _field(value) for name, value in binding.fields["dst"].items()}
    return nests.mapped(_plain, binding.finish(dst, aggregate))


def _along(x: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
    return x.reshape(*x.shape, *[1] * (like.ndim - x.ndim))


def _reduce(
    reducer: reducers.Reducer,
    messages: Sequence[torch.Tensor],
    rows: torch.Tensor,
    offsets: torch.Tensor,
) -> Any:
    x, degrees = messages[0], offsets.diff()

    def summed(values: torch.Tensor) -> torch.Tensor:
        return values.new_zeros(len(degrees), *values.shape[1:]).index_add(0, rows, values)

    def extreme(name: str) -> torch.Tensor:
        start = x.new_full(
            (len(degrees), *x.shape[1:]),
            identity_of(getattr(ew, f"{name}imum"), as_dtype(x.dtype).dtype),
        )
        return start.scatter_reduce(0, _along(rows, x).expand_as(x), x, f"a{name}")

    if isinstance(reducer, reducers.SumReducer):
        return summed(x.long() if x.element_size() < 4 else x) + reducer.start
    if isinstance(reducer, reducers.MeanReducer):
        x = x if x.is_floating_point() or x.is_complex() else x.double()
        wide = x.to(torch.promote_types(x.dtype, torch.float64))
        mean = summed(wide / _along(degrees[rows], x)).to(x.dtype)
        return mean.where(_along(degrees, x) > 0, reducer.empty)
    if isinstance(reducer, reducers.MinReducer | reducers.MaxReducer):
        result = extreme(reducer.name)
        return (
            result if reducer.empty is None else result.where(_along(degrees, x) > 0, reducer.empty)
        )
    if isinstance(reducer, reducers.OnlineSoftmaxReducer):
        top = extreme("max").detach().nan_to_num(neginf=0)
        weights = (x - top[rows]).exp()
        total = summed(weights)
        return summed(_along(weights / total.where(total != 0, 1)[rows], messages[1]) * messages[1])
    return _fold(reducer, messages, offsets)


def _fold(
    reducer: reducers.Reducer, messages: Sequence[torch.Tensor], offsets: torch.Tensor
) -> Any:
    """All rows at once, one position after another."""
    lifted, identity, degrees = reducer.lift(*messages), reducer.identity(), offsets.diff()
    is_tuple = isinstance(lifted, tuple | list)
    parts, starts = (lifted, identity) if is_tuple else ([lifted], [identity])
    like = next((x for x in parts if isinstance(x, torch.Tensor) and x.ndim), messages[0])
    parts = [
        x if isinstance(x, torch.Tensor) and x.ndim else torch.zeros_like(like) + x for x in parts
    ]
    state = [
        x.new_zeros(len(degrees), *x.shape[1:]) + _in_torch(s)
        for x, s in zip(parts, starts, strict=True)
    ]
    packed = packer(lifted)
    for position in range(int(degrees.max()) if len(degrees) else 0):
        (active,) = torch.nonzero(degrees > position, as_tuple=True)
        edges = offsets[active] + position
        new = reducer.combine(packed([x[active] for x in state]), packed([x[edges] for x in parts]))
        updates = zip(state, new if is_tuple else [new], strict=True)
        state = [old.to(x.dtype).index_copy(0, active, x) for old, x in updates]
    return reducer.finalize(packed(state))
