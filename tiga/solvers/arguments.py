"""From the arguments of a solver to a traced system, with an error for each that is wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import wraps
from inspect import unwrap
from numbers import Real
from typing import Any

import numpy as np

from tiga.dtypes import CPU
from tiga.graphs.graph import Graph
from tiga.messages.capture import Captured
from tiga.messages.passing import MessagePassing, collector
from tiga.messages.programs import as_input, is_composing, taken
from tiga.solvers.methods import METHODS
from tiga.solvers.operation import DEFAULT_RTOL, Contract, Solver
from tiga.tensors.control import defined_at, step_count
from tiga.tensors.creation import adopt
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import Trace

Map = Callable[[Tensor], Tensor]
Named = Mapping[str, Any]

_STEPS_PER_UNKNOWN, _FEWEST_STEPS = 10, 1000  # the default bound


class Call:
    """The tensors of one call, all as native ones. `trace` notes those that were Torch's."""

    def __init__(self, rhs: Any, initial: Any, graph: Graph | None) -> None:
        if graph is not None and not isinstance(graph, Graph):
            raise TypeError(f"graph must be a tg.Graph, not {type(graph).__name__}")
        rhs = as_input(rhs)
        self.graph, self.trace = graph, Trace(in_torch=is_torch(rhs) and not is_composing())
        self.rhs = adopt(self._native(rhs), "rhs")
        if self.rhs.node.dtype.kind not in "fc":
            raise TypeError(f"rhs must be float or complex, not a {self.rhs.node}; use astype")
        self.initial: Tensor | None = None
        if initial is not None:
            self.initial = self._like_rhs(adopt(self._native(initial), "initial"), "initial")

    def bound(self, operator: Any, field: str | None, **groups: Named | None) -> Map:
        """The operator as a function of the unknown. `groups` are src, dst, edge and params."""
        if not isinstance(operator, MessagePassing):
            if given := [name for name, x in {"field": field, **groups}.items() if x is not None]:
                raise TypeError(f"{', '.join(given)} can only go with a MessagePassing instance")
            return operator  # type: ignore[no-any-return]
        if (graph := self.graph) is None or not isinstance(field, str):
            raise TypeError("a MessagePassing operator needs graph, and field: the unknown's name")
        if graph.num_src != graph.num_dst:
            raise ValueError(
                f"a solve needs as many sources as destinations, but the graph has {graph.num_src} "
                f"and {graph.num_dst}"
            )
        src, dst, edge, params = (self._group(name, group) for name, group in groups.items())
        if field in src or field in dst:
            raise ValueError(f"{field!r} is the unknown, so it cannot also be in src or dst")

        @wraps(operator.edge)  # so that an error names the user's line
        def apply(v: Tensor) -> Any:
            return operator(graph, src | {field: v}, dst | {field: v}, edge, **params)

        return apply

    def contract(
        self,
        method: str,
        iterations: int | None,
        max_iterations: int | None,
        relaxation: float,
        **tolerances: float | None,
    ) -> Contract:
        """`tolerances` are tolerance, rtol and perhaps adjoint_rtol."""
        if method not in METHODS:
            raise ValueError(f"method is one of {', '.join(METHODS)}, not {method!r}")
        if _number(relaxation, "relaxation") == 0:
            raise ValueError("with a relaxation of 0, a step would change nothing")
        if relaxation != 1 and method != "richardson":
            raise ValueError(f"relaxation belongs to method='richardson', not to {method!r}")
        if iterations is not None and max_iterations is not None:
            raise ValueError("pass iterations for a fixed count, or else max_iterations, not both")
        limit = max(_STEPS_PER_UNKNOWN * self._unknowns(), _FEWEST_STEPS)
        for name, count in (("iterations", iterations), ("max_iterations", max_iterations)):
            limit = limit if count is None else step_count(count, name)
        given = {name: _number(x, name) for name, x in tolerances.items() if x is not None}
        if negative := [name for name, x in given.items() if x < 0]:
            raise ValueError(f"{negative[0]} must be at least 0, not {given[negative[0]]}")
        usual = DEFAULT_RTOL[np.finfo(self.rhs.node.dtype).bits]
        given = {"tolerance": 0.0, "rtol": 0.0 if "tolerance" in given else usual} | given
        stops_early, has_guess = iterations is None, self.initial is not None
        return Contract(method, limit, stops_early, has_guess, float(relaxation), **given)

    def solver(self, contract: Contract, **maps: Map | None) -> Solver:
        """Trace the user's functions, each once. `maps` are named and ordered as in `System`."""
        functions = [self._checked(function, name) for name, function in maps.items()]
        token = collector.set(collector.get() or self._collect)
        try:
            return Solver.traced(contract, self.rhs, self.graph, *functions)
        finally:
            collector.reset(token)

    def _checked(self, function: Map | None, name: str) -> Map:
        if function is None and name != "operator":
            return lambda v: v
        if not callable(function) or isinstance(function, type | MessagePassing):
            kinds = "a MessagePassing instance or " * (name == "operator")
            raise TypeError(f"{name} must be {kinds}a function of one tensor, not {function!r}")

        def traced(v: Tensor) -> Tensor:
            with self.trace.running(f"the {name}") if self.trace.in_torch else nullcontext():
                result = function(wrap(v.node))
            return self._like_rhs(result, f"the result of the {name}", defined_at(unwrap(function)))

        return traced

    def _like_rhs(self, value: object, what: str, where: str = "") -> Tensor:
        if not isinstance(value, Tensor):
            raise TypeError(f"{what} must be a tg.Tensor, not {type(value).__name__}{where}")
        new, rhs = value.node, self.rhs.node
        moved = None not in (new.device, rhs.device) and new.device != rhs.device
        if (new.shape, new.dtype) != (rhs.shape, rhs.dtype) or moved:
            raise ValueError(
                f"{what} is a {new} on {new.device or CPU}, but must have the shape, dtype and "
                f"device of rhs, a {rhs} on {rhs.device or CPU}{where}"
            )
        return value

    def _native(self, value: Any) -> Any:
        if not is_torch(value := as_input(value)):
            return value
        return Tensor(taken(value) if is_composing() else self.trace.capture(value))

    def _collect(self, captured: Captured, trace: Trace, in_torch: bool) -> tuple[Tensor, ...]:
        """The Torch tensors of a call in a user's function are inputs of the solve."""
        if in_torch:
            self.trace.captured |= {id(pair[1]): pair for pair in trace.captured.values()}
        return tuple(map(wrap, captured.roots))

    def _group(self, name: str, group: Named | None) -> dict[str, Any]:
        if group is not None and not isinstance(group, Mapping):
            raise TypeError(f"{name} maps names to values, but is a {type(group).__name__}")
        return {key: self._native(value) for key, value in (group or {}).items()}

    def _unknowns(self) -> int:
        """Of all ranks together, which must agree on the bound."""
        if self.graph is not None and self.graph.is_distributed:
            return self.graph.num_dst * math.prod(self.rhs.shape[1:])
        return self.rhs.node.size


def _number(value: Any, name: str) -> float:
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a real number, not {value!r}")
    if not math.isfinite(value):
        raise ValueError(f"{name} must be finite, not {value}")
    return float(value)
