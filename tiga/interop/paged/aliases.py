"""Torch's view operators: their results share the argument's storage."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch.utils._mode_utils import no_dispatch

from tiga.compiler.ir import Node
from tiga.compiler.ops import views
from tiga.compiler.ops.elementwise import INT64, add, mul
from tiga.compiler.ops.indexing import gather
from tiga.dtypes import CPU, Device
from tiga.interop.calling import names
from tiga.interop.paged.elements import Elements, View
from tiga.interop.paged.tensor import PagedTensor

_RESHAPES = names("alias detach lift_fresh squeeze unsqueeze view _reshape_alias _unsafe_view")
_SPLITS = names("split split_with_sizes unsafe_split unsafe_split_with_sizes")


def _transposed(x: Node, dim0: int = 0, dim1: int = -1) -> Node:
    order = list(range(x.ndim))
    if order:
        order[dim0], order[dim1] = order[dim1], order[dim0]
    return views.permute(x, order)


def _sliced(
    x: Node, dim: int = 0, start: int | None = None, end: int | None = None, step: int = 1
) -> Node:
    return views.slice_(x, dim % x.ndim, range(x.shape[dim])[start:end:step])


def _selected(x: Node, dim: int, index: int) -> Node:
    return _sliced(x, dim, index, index + 1 or None)


def _strided(whole: Node, layout: torch.Tensor) -> Node:
    """Any view of a storage, gathered element by element."""
    shape = tuple(layout.shape)
    places = views.constant(int(layout.storage_offset()), shape, INT64)
    for axis, (length, stride) in enumerate(zip(shape, layout.stride(), strict=True)):
        places = add(places, views.extend(mul(views.positions(length), stride), len(shape) - axis))
    flat = gather(views.reshape(whole, [whole.size]), views.reshape(places, [places.size]))
    return views.reshape(flat, shape)


_VIEWS: dict[str, Callable[..., Node]] = {
    "t": _transposed,
    "transpose": _transposed,
    "permute": views.permute,
    "slice": _sliced,
    "select": _selected,
}
_BY_STRIDES = names("as_strided diagonal unfold")
_ALL = _RESHAPES | _SPLITS | _BY_STRIDES | {*_VIEWS, "expand", "unbind"}


def is_view(operator: Any) -> bool:
    return operator.overloadpacket.__name__ in _ALL and operator is not torch.ops.aten.view.dtype


def view(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Torch itself checks the arguments and finds the strides, on a tensor without elements."""
    x, *rest = args
    name = operator.overloadpacket.__name__
    layout = torch.empty(0, dtype=x.dtype, device="meta")
    layout = operator(layout.as_strided(x.shape, x.stride(), x.storage_offset()), *rest, **kwargs)

    def wrapped(elements: Elements, layout: torch.Tensor) -> PagedTensor:
        with torch.inference_mode(x.is_inference()):
            return PagedTensor.over(elements, layout, x.device)

    def result(layout: torch.Tensor, take: View | None) -> PagedTensor:
        elements, shape = x.elements.viewed(take) if take else x.elements, tuple(layout.shape)
        if elements.node.shape != shape:
            fit = views.broadcast if name == "expand" else views.reshape
            elements = elements.viewed(partial(fit, shape=shape))
        return wrapped(elements, layout)

    if name in _BY_STRIDES:
        elements = Elements(x.elements.storage).viewed(partial(_strided, layout=layout))
        return wrapped(elements, layout)
    if name == "unbind":
        dim = rest[0] if rest else 0
        return [result(row, partial(_selected, dim=dim, index=i)) for i, row in enumerate(layout)]
    if name in _SPLITS:
        dim = rest[1] if len(rest) > 1 else 0
        ends = accumulate(part.shape[dim] for part in layout)
        return [
            result(part, partial(_sliced, dim=dim, start=end - part.shape[dim], end=end))
            for part, end in zip(layout, ends, strict=True)
        ]
    return result(layout, (lambda node: _VIEWS[name](node, *rest)) if name in _VIEWS else None)


def become_view(operator: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> PagedTensor:
    """An operator such as `squeeze_`, which changes a tensor's shape and none of its elements."""
    name, x = operator.overloadpacket.__name__, args[0]
    if name.removesuffix("_") not in _ALL:
        raise RuntimeError(f"{name} needs memory, and a paged tensor has none")
    packet = getattr(torch.ops.aten, name.removesuffix("_"))
    new = packet(*args, **kwargs)
    with no_dispatch():
        x.as_strided_(new.shape, new.stride(), new.storage_offset())
    x.elements = new.elements
    return x  # type: ignore[no-any-return]


def moved(node: Node, device: Device) -> Node:
    return node if (node.device or CPU) == device else views.transfer(node, device)
