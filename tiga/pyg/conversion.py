"""`convert`: has each message-passing layer of a model run on handles."""

from __future__ import annotations

import inspect
import sys
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch_geometric import EdgeIndex
from torch_geometric.nn import MessagePassing

from tiga.borrowed import fingerprint, lend_torch
from tiga.graphs.graph import Graph
from tiga.interop.paged.tensor import PagedTensor, device_of
from tiga.pyg.dispatch import dispatch, elements, on_edges
from tiga.pyg.edges import Edges
from tiga.pyg.expressions import paging_on
from tiga.pyg.rules import factories
from tiga.pyg.tensors import EdgeHandle, Symbolic, refusal, running_layer
from tiga.torch_tools import uncompiled

Model = TypeVar("Model", bound=torch.nn.Module)

_sorted: dict[int, tuple[Hashable, Edges]] = {}
"""By the id of an ordinary `edge_index`, while that lives: its contents, and its edges."""


def convert(model: Model) -> Model:
    """Have the model's message-passing layers run on Tiga, and return it.

    It keeps its classes, its parameters and the keys of its `state_dict`. It then takes what `load`
    gives, and ordinary tensors too. A layer that cannot run exactly raises a TypeError with its
    name, at the latest when it is called.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"convert takes a torch.nn.Module, not {type(model).__name__}")
    modules = list(model.modules())
    for each in modules:
        if isinstance(each, torch.jit.ScriptModule):
            raise TypeError(f"Tiga cannot run {each.original_name}: convert it without TorchScript")
    for layer in modules:
        if isinstance(layer, MessagePassing) and not isinstance(layer.forward, _Forward):
            layer.forward = _Forward(layer, vars(layer).get("forward"))
            layer.register_propagate_forward_pre_hook(_before_propagate)
            layer.register_edge_update_forward_pre_hook(_before_edge_update)
    return model


def handle_of(edge_index: Any) -> EdgeHandle:
    """An ordinary `edge_index` is sorted once, and again whenever its elements have changed."""
    if isinstance(edge_index, EdgeHandle):
        return edge_index
    if not isinstance(edge_index, torch.Tensor) or edge_index.layout != torch.strided:
        raise refusal("it was given a sparse matrix; pass an edge_index of shape (2, edges)")
    if not _is_index(edge_index):
        raise ValueError(
            "edge_index must be integers of shape (2, edges), "
            f"not {edge_index.dtype} of shape {tuple(edge_index.shape)}"
        )
    is_pygs, key = isinstance(edge_index, EdgeIndex), id(edge_index)
    plain = (edge_index.as_tensor() if is_pygs else elements(edge_index)).cpu()  # type: ignore[attr-defined]
    contents = plain.shape, plain.dtype, fingerprint(lend_torch(plain))
    if key not in _sorted or _sorted[key][0] != contents:
        edges = Edges.of(Graph.from_coo(plain[0], plain[1]))
        if key not in _sorted:
            weakref.finalize(edge_index, _sorted.pop, key, None)
        _sorted[key] = contents, edges
    handle = EdgeHandle.of(_sorted[key][1], edge_index.device)
    handle.node_counts = edge_index.sparse_size() if is_pygs else None  # type: ignore[attr-defined]
    return handle


def _is_index(x: torch.Tensor) -> bool:
    return x.dtype in (torch.int32, torch.int64) and x.ndim == 2 and len(x) == 2


class _Forward:
    """A layer's own `forward`, with a handle for each `edge_index`. Unlike a closure, it copies."""

    def __init__(self, layer: MessagePassing, replaced: Callable[..., Any] | None) -> None:
        self._layer, self._replaced = layer, replaced

    @property
    def __wrapped__(self) -> Callable[..., Any]:
        return self._replaced or type(self._layer).forward.__get__(self._layer)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return uncompiled(self._run)(args, kwargs)

    def _run(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        given = tree_leaves((args, kwargs))
        keeps_handles = any(isinstance(x, EdgeHandle) for x in given)
        paged = [x for x in given if isinstance(x, PagedTensor)]
        call = inspect.signature(forward := self.__wrapped__).bind(*args, **kwargs)

        def returned(x: Symbolic) -> torch.Tensor:
            return x if keeps_handles and isinstance(x, EdgeHandle) else elements(x)

        layer = running_layer.set(self._layer)
        device = paging_on.set(device_of(paged) if paged else None)
        try:
            for name, x in call.arguments.items():
                if name.endswith("edge_index") and isinstance(x, torch.Tensor):
                    call.arguments[name] = handle_of(x)
            with _Deferring():
                result = forward(*call.args, **call.kwargs)
            is_symbolic = any(isinstance(x, Symbolic) for x in tree_leaves(result))
            return tree_map_only(Symbolic, returned, result) if is_symbolic else result
        finally:
            paging_on.reset(device)
            running_layer.reset(layer)


class _Deferring(TorchFunctionMode):
    """Defers the ones, zeros and ranges of PyG's helpers, which would be outside any budget."""

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        if function in factories.FUNCTIONS:
            caller = sys._getframe(1)
            while caller.f_code is _Deferring.__torch_function__.__code__ and caller.f_back:
                caller = caller.f_back  # that of an enclosing layer
            is_pygs = caller.f_globals.get("__name__", "").startswith("torch_geometric.")
            if is_pygs and (result := factories.FUNCTIONS[function](*args, **kwargs)) is not None:
                return result
        if any(issubclass(kind, Symbolic) for kind in types):
            return dispatch(function, args, kwargs)
        return function(*args, **kwargs)


def _before(method: str, layer: MessagePassing, inputs: tuple[Any, Any, dict[str, Any]]) -> Any:
    """Values for each edge join the expression, so that what is made of them is never stored."""
    edge_index, size, kwargs = inputs
    handle, taken = handle_of(edge_index), layer.inspector.get_param_names(method)
    of_nodes = {
        name[:-2] for name in layer._user_args + layer._edge_user_args if name[-2:] in ("_i", "_j")
    }
    of_nodes.update(layer.inspector.get_param_names("update"))
    values = {
        name: on_edges(handle.edges, x)
        for name, x in kwargs.items()
        if name in taken and name not in of_nodes
        if isinstance(x, torch.Tensor) and x.shape[:1] == (handle.edges.count,)
    }
    return handle, handle.node_counts or size, kwargs | values


def _before_propagate(layer: MessagePassing, inputs: Any) -> Any:
    return _before("message", layer, inputs)


def _before_edge_update(layer: MessagePassing, inputs: Any) -> Any:
    return _before("edge_update", layer, inputs)
