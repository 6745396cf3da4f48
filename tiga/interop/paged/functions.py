"""A Torch function on paged tensors, above autograd: which of its tensors are ordinary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch.autograd.grad_mode import _force_original_view_tracking

from tiga import nests
from tiga.interop.calling import names
from tiga.interop.paged.crossing import to_ordinary, to_paged, watch_leaf
from tiga.interop.paged.elements import is_small
from tiga.interop.paged.tensor import PagedTensor, paged_like, scope_for

_BACKWARDS = names("backward grad")
_AUGMENTED = names(
    """__iadd__ __isub__ __imul__ __idiv__ __itruediv__ __ifloordiv__ __imod__ __ipow__ __iand__
    __ior__ __ixor__ __ilshift__ __irshift__ __setitem__"""
)


def run(function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = getattr(function, "__name__", "")
    if name in _BACKWARDS:  # hooks and custom functions run inside, and must find all as it is here
        return torch.overrides.redispatch_function(function, types, args, kwargs)  # type: ignore[no-untyped-call]
    # After a write in place Torch takes a view again, and there is no memory to stride over.
    with (
        torch._C.DisableTorchFunctionSubclass(),
        _force_original_view_tracking(True),
    ):
        if name == "__set__":
            return _set(function, *args)
        given = nests.leaves((args, kwargs), PagedTensor)
        if name == "__get__" or not given:
            return function(*args, **kwargs)
        with scope_for(given).activated():
            is_in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
            if is_in_place and args and _is_ordinary(args[0]):
                return _into_ordinary(function, args, kwargs, given)
            return _with_small_results_read(_call(function, args, kwargs, given), given)


def _is_ordinary(value: object) -> bool:
    is_tensor = isinstance(value, torch.Tensor) and value.layout is torch.strided
    return is_tensor and not isinstance(value, PagedTensor)


def _call(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Sequence[PagedTensor]
) -> Any:
    def entered(x: torch.Tensor) -> torch.Tensor:
        if x.requires_grad and x.is_leaf and isinstance(x, PagedTensor):
            watch_leaf(x)
        return to_paged(x, given) if x.requires_grad and _is_ordinary(x) else x

    if torch.is_grad_enabled():
        args, kwargs = nests.mapped(entered, (args, kwargs), torch.Tensor)
    # oneDNN's LSTM is one operator on whole tensors. Torch's own is made of products and gates.
    with _without_onednn() if function is torch.lstm else nullcontext():
        return function(*args, **kwargs)


@contextmanager
def _without_onednn() -> Iterator[None]:
    was_enabled = torch._C._get_mkldnn_enabled()
    torch._C._set_mkldnn_enabled(False)
    try:
        yield
    finally:
        torch._C._set_mkldnn_enabled(was_enabled)


def _into_ordinary(
    function: Any, args: Sequence[Any], kwargs: Mapping[str, Any], given: Sequence[PagedTensor]
) -> Any:
    """A write to an ordinary tensor goes through a paged copy, so that its gradient is paged."""
    target = args[0]
    copy = to_paged(target, given)
    result = _call(function, (copy, *args[1:]), kwargs, given)
    target.copy_(*to_ordinary([copy]))
    return target if result is copy else result


def _with_small_results_read(result: Any, given: Sequence[PagedTensor]) -> Any:
    """What is small, is no view, and has not the rows of its longest argument becomes ordinary."""
    storages = {x.elements.storage for x in given}
    rows = max(x.shape[:1] for x in given)
    small = [
        x
        for x in nests.leaves(result, PagedTensor)
        if x.elements.storage not in storages
        and not (rows and x.shape[:1] == rows)
        and is_small(x.nbytes)
    ]
    if not small:
        return result
    ordinary = dict(zip(map(id, small), to_ordinary(small), strict=True))
    return nests.mapped(lambda x: ordinary.get(id(x), x), result, PagedTensor)


def _set(function: Any, tensor: torch.Tensor, value: Any) -> None:
    """An assignment to an attribute. That to `data` gives the tensor other elements."""
    if function.__self__ is not torch._C.TensorBase.data:
        function(tensor, value)
    elif isinstance(tensor, PagedTensor):
        value = value if isinstance(value, PagedTensor) else paged_like(value, [tensor])
        function(tensor, value)
        tensor.elements = value.elements
    else:
        function(tensor, value.whole())
