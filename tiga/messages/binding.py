"""Checking a call's fields and parameters against its graph and its program."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import numpy as np

from tiga.compiler.ir import Node
from tiga.dtypes import CPU, DTYPES, Device, as_dtype
from tiga.graphs.graph import ROLES, Graph
from tiga.graphs.persistence import check_rows
from tiga.messages.reducers import PlainReducer, Reducer, ReducerCall
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor

if TYPE_CHECKING:
    from tiga.graphs.placed import PlacedGraph

Named = Mapping[str, Any]


class Fields:
    """The `src`, `dst` or `edge` that a user's function gets: each field is an attribute."""

    def __init__(self, role: str, values: Named) -> None:
        self.__role, self.__values = role, values

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_Fields__") or name not in self.__values:
            known = ", ".join(map(repr, self.__values)) or "none"
            raise MissingFieldError(
                f"there is no {self.__role} field {name!r}; the call has: {known}"
            )
        return self.__values[name]

    __getitem__ = __getattr__


class MissingFieldError(AttributeError, TypeError):
    """A function read a field that the call did not pass."""


class Binding(NamedTuple):
    """One call of a program, checked."""

    graph: Graph
    reducer: Reducer
    fields: dict[str, Named]  # by role
    edge_function: Callable[..., Any]
    node_function: Callable[..., Any]
    edge_params: Named
    node_params: Named
    # On a placed graph: what brings the other ranks' source rows, and what times the execution.
    with_ghosts: Callable[[Node, str], Node] | None = None
    recorded: Callable[[], AbstractContextManager[None]] | None = None

    @property
    def uses_torch(self) -> bool:
        for group in (*self.fields.values(), self.edge_params, self.node_params):
            for value in group.values():  # by the dtype, which a program's values have too
                if type(getattr(value, "dtype", None)).__module__ == "torch":
                    return True
        return False

    def check_fields(self) -> None:
        for role, named in self.fields.items():
            _check_fields(self.graph, role, named)

    def messages(self, fields: Mapping[str, Named]) -> tuple[Any, ...]:
        """Call the edge function on these stand-ins for the fields."""
        sent = self.edge_function(
            *(Fields(role, fields[role]) for role in ROLES), **self.edge_params
        )
        if isinstance(sent, ReducerCall):
            if type(sent.reducer) is not type(self.reducer):
                raise TypeError(
                    f"edge() called {sent.reducer.name}, but the reducer is {self.reducer.name}"
                )
            sent = sent.messages
        messages = sent if isinstance(sent, tuple) else (sent,)
        if isinstance(self.reducer, PlainReducer) and len(messages) != 1:
            raise TypeError(
                f"{self.reducer.name} takes one message, but edge() gave {len(messages)}; "
                "concatenate them, or write a tg.Reducer whose lift() takes them all"
            )
        return messages

    def finish(self, dst: Named, aggregate: Any) -> Any:
        return self.node_function(Fields("dst", dst), aggregate, **self.node_params)


def bind(
    program: Any,
    graph: Graph,
    src: Named | None,
    dst: Named | None,
    edge: Named | None,
    ndata: Named | None,
    params: Named,
    *,
    check_fields: bool = True,
) -> Binding:
    if not isinstance(graph, Graph):
        raise TypeError(f"graph must be a tg.Graph, not {type(graph).__name__}")
    if graph.is_distributed:
        return _bind_on_all_ranks(
            program, cast("PlacedGraph", graph), src, dst, edge, ndata, params
        )
    if not isinstance(program.reducer, Reducer):
        raise TypeError(f"reducer must be an instance such as tg.sum(), not {program.reducer!r}")
    if ndata is not None:
        if src is not None or dst is not None:
            raise TypeError("pass ndata, or else src and dst, but not both")
        if graph.num_src != graph.num_dst:
            raise ValueError(
                f"ndata needs as many sources as destinations, but the graph has {graph.num_src} "
                f"and {graph.num_dst}; pass src and dst"
            )
        src = dst = ndata
    if src is None or dst is None:
        raise TypeError("pass both src and dst, with {} for one that is not used, or else ndata")
    fields = {"src": src, "dst": dst, "edge": {} if edge is None else edge}
    for role, named in fields.items():
        if not isinstance(named, (dict, Mapping)):
            raise TypeError(f"{role} maps names to fields, but is a {type(named).__name__}")
        if check_fields:
            _check_fields(graph, role, named)
        fields[role] = _as_inputs(named)
    if not params:
        return Binding(graph, program.reducer, fields, program.edge, program.node, {}, {})
    params = _as_inputs(params)
    for_edge, for_node = _accepted(program.edge, 3, params), _accepted(program.node, 2, params)
    if unknown := params.keys() - for_edge.keys() - for_node.keys():
        raise TypeError(
            f"neither edge() nor node() has a parameter {', '.join(map(repr, sorted(unknown)))}"
        )
    return Binding(graph, program.reducer, fields, program.edge, program.node, for_edge, for_node)


def _bind_on_all_ranks(program: Any, placed: PlacedGraph, *arguments: Any) -> Binding:
    """The call on this rank's rows. What is wrong with one rank's call is an error on all."""
    local = placed.local()
    call = f"calling {type(program).__name__} with {local.shard.route.name}"
    with local.runtime.team.together(call) as intent:
        if (kind := placed.placement.mesh.device_type) != placed.device.type:
            raise ValueError(
                f"the mesh is of {kind!r} devices, but the graph is on {placed.device}"
            )
        binding = bind(program, local, *arguments)
        # Fields travel in this order, which the ranks' dicts need not share.
        binding = binding._replace(
            fields={role: dict(sorted(x.items())) for role, x in binding.fields.items()}
        )
        intent.doing += "".join(
            f", {role}.{name} of {as_dtype(x.dtype).name} rows of shape {tuple(x.shape[1:])}"
            for role, named in binding.fields.items()
            for name, x in named.items()
        )
    return binding._replace(with_ghosts=local.with_ghosts, recorded=local.runtime.recorded)


def _check_fields(graph: Graph, role: str, named: Named) -> None:
    for name, value in named.items():
        what = f"the {role} field {name!r}"
        if role == "edge" and name in graph.provided_edge_fields:
            raise ValueError(f"this graph provides {what} itself; give yours another name")
        if not is_torch(value) and not isinstance(value, Tensor | np.ndarray):
            raise TypeError(
                f"{what} must be a Torch, NumPy or Tiga array, not {type(value).__name__}"
            )
        if not _is_on(value, graph.device):
            raise ValueError(f"{what} is on {value.device}, but the graph is on {graph.device}")
        if not _is_supported(value.dtype):
            raise TypeError(f"{what} is {value.dtype}; use one of {', '.join(DTYPES)}")
        try:
            check_rows(graph, role, name, tuple(value.shape))
        except ValueError as error:
            if graph.placement:
                raise ValueError(
                    f"{error} that the rank owns; graph.owned_range(rank, {role!r}) says which"
                ) from None
            raise


def _is_on(value: Any, device: Device) -> bool:
    if device is CPU and (type(value) is np.ndarray or getattr(value, "is_cpu", False) is True):
        return True
    value = value.as_tiga() if hasattr(value, "as_tiga") else value  # a paged Torch tensor
    return (own := value.device) is device or str(own) == str(device)


@lru_cache(maxsize=64)
def _is_supported(dtype: Any) -> bool:
    return str(dtype).rpartition(".")[2] in DTYPES or getattr(dtype, "name", "") in DTYPES


def _as_inputs(named: Named) -> Named:
    """A value of a `GraphProgram` decides in which form a call takes it."""
    inputs = dict(named)
    for key, x in named.items():
        if hasattr(type(x), "as_input"):
            inputs[key] = x.as_input()
    return inputs


def _accepted(method: Callable[..., Any], positional: int, params: Named) -> Named:
    is_bound = inspect.ismethod(method)
    names = _parameter_names(getattr(method, "__func__", method), positional + is_bound)
    return (
        params if names is None else {key: value for key, value in params.items() if key in names}
    )


@lru_cache(maxsize=256)
def _parameter_names(function: Callable[..., Any], skip: int) -> frozenset[str] | None:
    """None if it takes any keyword."""
    parameters = list(inspect.signature(function).parameters.values())
    if any(each.kind is each.VAR_KEYWORD for each in parameters):
        return None
    return frozenset(each.name for each in parameters[skip:])
