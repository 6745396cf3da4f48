"""`GraphProgram`: several calls whose results are computed together, and so can share a pass.

Values are lazy already, and fusion joins whatever is realized at once. A program only has to hold
back Torch results, and to name its other outputs when one of them is needed.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import wraps
from typing import Any

from tiga import nests
from tiga.compiler.ir import Node, next_serial, ordered
from tiga.compiler.printing import outline, semantic_hash
from tiga.graphs.graph import Graph
from tiga.interop.traced import TracedTensor
from tiga.messages.artifacts import Artifacts
from tiga.messages.binding import Named
from tiga.messages.capture import Captured
from tiga.messages.passing import MessagePassing, collector
from tiga.messages.variants import Observer, findings_of
from tiga.paging.execution.forecast import forecast
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record
from tiga.paging.passes.reports import PassReport
from tiga.tensors.operands import (
    is_grad_on,
    is_torch,
    torch_inputs,
    torch_inputs_of,
    under_grad_mode,
)
from tiga.tensors.regions import is_staging, run_if_collective
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import Trace, active_trace
from tiga.tensors.values import scope_of
from tiga.torch_tools import uncompiled

_composing: ContextVar[GraphProgram | None] = ContextVar("composing", default=None)
_composers: weakref.WeakSet[Callable[..., Any]] = weakref.WeakSet()


class ProgramValue(Tensor):
    """A lazy result of a `GraphProgram`. Looking at it computes all of the program's outputs."""

    def __init__(self, node: Node, program: GraphProgram) -> None:
        super().__init__(node)
        self.program = program

    def materialize(self) -> Any:
        """Run the program. Gives a Torch tensor if the program uses any, or else a `tg.Tensor`."""
        return self.program._computed([self.node])[0]

    def ir(self, stage: str = "domain") -> str:
        """The IR of the whole program."""
        return self.program.ir(stage)


class _TorchValue(ProgramValue, TracedTensor):
    """A value of a program that uses Torch. Inside a program it is written as Torch's are."""

    def as_input(self) -> Any:
        """Outside a program a call takes the Torch tensor, so that gradients go on through it."""
        return self if _composing.get() else self.materialize()

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if active_trace.get():
            return super().__torch_function__(function, types, args, kwargs)
        args, kwargs = nests.mapped(
            lambda x: x.materialize() if isinstance(x, cls) else x, (args, kwargs or {})
        )
        return function(*args, **kwargs)


class _Companions:
    """What a program's nodes know of it. They do not keep it, and so its outputs, alive."""

    def __init__(self, program: GraphProgram) -> None:
        self._program = weakref.ref(program)

    def __call__(self) -> Sequence[Node]:
        program = self._program()
        return program._outputs_to_compute() if program else ()


class GraphProgram:
    """A composition of `MessagePassing` calls. Independent calls on a graph share one pass."""

    def __init__(self) -> None:
        self._calls: list[Observer] = []
        self._applied: list[Node] = []
        self._handed_out: list[weakref.ref[ProgramValue]] = []
        self._selected: list[Node] | None = None
        self._outline: list[Node] | None = None
        self._results: dict[Node, Any] = {}
        self._torch: Trace | None = None
        self._companions = _Companions(self)

    def apply(
        self,
        kernel: MessagePassing,
        *,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        **params: Any,
    ) -> Any:
        """Add a call, and return its `ProgramValue`, or a tuple if its `node` returns one."""
        if not isinstance(kernel, MessagePassing):
            raise TypeError(f"kernel must be an instance of a tg.MessagePassing, not {kernel!r}")
        with self._composed():
            result = kernel(graph=graph, src=src, dst=dst, edge=edge, **params)
        self._applied += [value.node for value in nests.leaves(result)]
        return result

    def outputs(self, *values: Tensor) -> GraphProgram:
        """Choose what `run` returns: results of `apply`, or expressions of them."""
        if not values:
            raise ValueError("a program needs at least one output")
        for position, value in enumerate(values):
            if not isinstance(value, Tensor):
                raise TypeError(f"an output is a ProgramValue or tg.Tensor, not {type(value)}")
            if not self._owns(value):
                raise ValueError(f"output {position} is not a result of this program's calls alone")
        self._select([value.node for value in values])
        return self

    def run(self) -> Any:
        """The outputs, or without a choice each call's results; a tuple if there are several."""
        self._check_has_outputs()
        results = self._computed(self._roots)
        return results[0] if len(results) == 1 else tuple(results)

    def ir(self, stage: str = "domain") -> str:
        """MLIR text at the stage `"domain"`, `"fused"`, `"iter"`, `"kernel"` or `"task"`."""
        return Artifacts(self._expression, self._passes())[stage.removeprefix("gf.")]

    def code(self, kind: str = "ptx") -> str | dict[int, str]:
        """A back end's code, such as `"c"`; if there are several passes, by the call's number."""
        passes = self._passes()
        if len(passes) < 2:
            return Artifacts(self._expression, passes)[kind]
        reports = self._reports().items()
        return {call: Artifacts(self._expression, [report])[kind] for call, report in reports}

    @property
    def semantic_hash(self) -> str:
        """A digest of the `"domain"` IR, which is the same in every process."""
        return semantic_hash(self._expression)

    def explain(self) -> str:
        """How many calls share how many passes, and the plan of each pass."""
        passes = self._passes(counted=True)
        counts = f"applies={len(self._reports())}, passes after fusion={len(passes)}"
        lines = [f"GraphProgram: {counts}, semantic_hash={self.semantic_hash}"]
        for number, report in enumerate(passes, 1):
            lines += [f"  {finding}" for finding in findings_of(f"pass {number}", report)]
        return "\n".join(lines)

    # Composing.

    @contextmanager
    def _composed(self) -> Iterator[None]:
        composing, collecting = _composing.set(self), collector.set(self._collect)
        tracing = active_trace.set(self._torch or active_trace.get())
        try:
            yield
        finally:
            active_trace.reset(tracing)
            collector.reset(collecting)
            _composing.reset(composing)
            _note_torch_inputs(self._torch)

    def _admit_torch(self) -> None:
        """From here on the program's code may mix Torch tensors and functions with its values."""
        self._torch = self._torch or Trace(in_torch=True, as_tensor=_composed_value)
        active_trace.set(self._torch)

    def _collect(self, captured: Captured, trace: Trace, in_torch: bool) -> tuple[Any, ...]:
        if in_torch:
            self._admit_torch()
            _note_torch_inputs(trace)
        self._calls.append(captured.message.attr.observer)
        if is_staging():  # the call is part of a loop's body
            return tuple(map(wrap, captured.roots))
        record(captured.message).companions = self._companions
        values = tuple(self._value(self._under_grad_mode(root)) for root in captured.roots)
        self._handed_out += map(weakref.ref, values)
        self._outline = None
        return values

    def _value(self, node: Node) -> ProgramValue:
        return (_TorchValue if self._torch else ProgramValue)(node, self)

    def _under_grad_mode(self, node: Node) -> Node:
        if node.requires_grad and not is_grad_on():
            _note_torch_inputs(self._torch)
        return under_grad_mode(node)

    def _owns(self, value: Tensor) -> bool:
        if isinstance(value, ProgramValue):
            return value.program is self
        nodes = ordered([value.node], lambda node: record(node).companions is not None)
        owners = {record(node).companions for node in nodes} - {None}
        return owners == {self._companions}

    def _select(self, roots: list[Node]) -> None:
        self._selected, self._outline = roots, None
        for root in roots:
            its = record(root)
            its.companions = its.companions or self._companions

    # Running.

    @property
    def _roots(self) -> list[Node]:
        """Until outputs are chosen: what `apply` gave, or the results that are still in use."""
        in_use = (value.node for each in self._handed_out if (value := each()) is not None)
        return self._selected or self._applied or list(in_use)

    def _check_has_outputs(self) -> None:
        if not self._roots:
            raise ValueError("the program is empty; add a call with apply()")

    @property
    def _expression(self) -> list[Node]:
        self._check_has_outputs()
        self._outline = self._outline or outline(self._roots, has_value)
        return self._outline

    def _outputs_to_compute(self) -> list[Node]:
        roots = self._roots
        self._outline = self._outline or outline(roots, has_value)  # while they have expressions
        return [root for root in roots if root not in self._results]

    def _computed(self, wanted: Sequence[Node]) -> list[Any]:
        if missing := [root for root in wanted if root not in self._results]:
            roots = list(dict.fromkeys([*self._outputs_to_compute(), *missing]))
            _note_torch_inputs(self._torch)  # the program may still be open
            if self._torch or torch_inputs_of(roots):
                import torch

                from tiga.interop.paged import program_results

                # What counts is the mode in which the calls were made.
                with torch.inference_mode(False), torch.enable_grad():
                    results: Sequence[Any] = program_results(roots, scope_of(roots[0]))
            else:
                realize(roots)
                results = [Tensor(root) for root in roots]
            self._results |= zip(roots, results, strict=True)
        return [self._results[root] for root in wanted]

    def _reports(self, counted: bool = False) -> Mapping[int, PassReport]:
        """The pass of each call by its number, as it ran or as it would be planned now."""
        reports = {call: call.reports[0][1] for call in self._calls if call.reports}
        if pending := self._outputs_to_compute():
            for observers, report in forecast(pending, counted, for_caller=bool(self._torch)):
                reports = dict.fromkeys(observers, report) | reports
        return {number: reports[x] for number, x in enumerate(self._calls) if x in reports}

    def _passes(self, counted: bool = False) -> list[PassReport]:
        return list(dict.fromkeys(self._reports(counted).values()))


def _composed_value(node: Node) -> Tensor:
    """It finds the program by itself, so that the program and its trace make no cycle."""
    composition = _composing.get()
    assert composition
    return composition._value(composition._under_grad_mode(node))


def _note_torch_inputs(trace: Trace | None) -> None:
    if trace:
        torch_inputs.update({leaf: tensor for tensor, leaf in trace.captured.values()})


def is_composing() -> bool:
    return _composing.get() is not None


def as_input(value: Any) -> Any:
    return value.as_input() if isinstance(value, _TorchValue) else value


def taken(value: object) -> Node:
    """Any operand as a node. A Torch tensor becomes an input of the program being composed."""
    if is_torch(value) and (composition := _composing.get()):
        composition._admit_torch()
    return as_node(value)


def program(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make the calls in `function` one `GraphProgram`, whose outputs are the tensors it returns.

    The function runs as ordinary Python. `tg.jit` does the same, and stages its loops too.
    """
    if not callable(function):
        raise TypeError(f"tg.program decorates a function, not {function!r}")

    def compose(*args: Any, **kwargs: Any) -> Any:
        if _composing.get() or is_staging() or active_trace.get():
            return function(*args, **kwargs)  # it is part of something larger
        composition, started = GraphProgram(), next_serial()
        with composition._composed():
            if any(isinstance(each, _TorchValue) for each in nests.leaves((args, kwargs))):
                composition._admit_torch()
            result = function(*args, **kwargs)
        if not composition._calls and not composition._torch:
            return result
        roots: list[Node] = []

        def output(value: Any) -> Any:
            if not isinstance(value, Tensor) or value.node.serial < started:
                return value
            roots.append(value.node)
            return composition._value(value.node) if type(value) is Tensor else value

        result = nests.mapped(output, result)
        composition._select(roots)
        run_if_collective(roots)
        return result

    @wraps(function)
    def composed(*args: Any, **kwargs: Any) -> Any:
        return uncompiled(compose)(*args, **kwargs)

    _composers.add(composed)
    return composed


def undecorated(function: Any) -> Any:
    """`function` without the `program` decorators around it."""
    return inspect.unwrap(function, stop=lambda each: each not in _composers)
