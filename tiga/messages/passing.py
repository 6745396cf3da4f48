"""`MessagePassing`: a user's edge function and reducer, run over a graph."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Hashable
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from tiga.borrowed import uninterrupted
from tiga.compiler.ir import ordered
from tiga.compiler.message import Traversal
from tiga.extras import require
from tiga.graphs.graph import Graph
from tiga.messages import reducers
from tiga.messages.binding import Binding, Named, bind
from tiga.messages.capture import Captured
from tiga.messages.repeats import Call, Repeat
from tiga.messages.templates import traced_call
from tiga.messages.variants import AnalysisFinding, CompiledVariant, MachineSchedule, Observer
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record
from tiga.paging.passes.survey import paging_options
from tiga.paging.planning.workload import Paging
from tiga.storage.memory.scope import current_scope
from tiga.tensors.following import Borrowed
from tiga.tensors.prepared import Prepared
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import wrap
from tiga.tensors.tracing import Trace

Collector = Callable[[Captured, Trace, bool], tuple[Any, ...]]
collector: ContextVar[Collector | None] = ContextVar("collector", default=None)
"""Takes each call of a program that is being composed, and whether its results are Torch's."""


@dataclass
class _History:
    variants: dict[Hashable, CompiledVariant] = field(default_factory=dict)
    last: CompiledVariant | None = None
    calls: int = 0

    def add(self, variant: CompiledVariant, captured: Captured, graph: Graph) -> None:
        self.last, self.calls = variant, self.calls + 1
        self.variants[captured.message.attr.kernel.key, graph.schema.realization] = variant

    def __reduce__(self) -> tuple[Any, ...]:
        return _History, ()  # a copy of a program has made no calls


class MessagePassing:
    """Subclass it, set `reducer`, and write `edge` and perhaps `node`.

    Both are written as over whole arrays whose first axis is the edges, or the destinations.
    They are traced, and run as one kernel that holds nothing edge-sized.
    If Torch has been imported, an instance is a `torch.nn.Module`.
    """

    reducer: reducers.Reducer = reducers.sum()

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        if (args or kwargs) and cls.__init__ is object.__init__:
            raise TypeError(f"{cls.__name__}() takes no arguments")
        _join_torch(cls)
        return super().__new__(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        _join_torch(type(self))  # the instance may be older than the import
        super().__setattr__(name, value)

    def edge(self, src: Any, dst: Any, edge: Any) -> Any:
        """The message of each edge. Further parameters receive the call's keywords by name."""
        raise NotImplementedError(
            f"{type(self).__name__} needs an edge(self, src, dst, edge) method"
        )

    def node(self, dst: Any, aggregate: Any) -> Any:
        """The result for each destination, from its reduced messages."""
        return aggregate

    @uninterrupted
    def __call__(
        self,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        ndata: Named | None = None,
        *,
        page_rows: int | None = None,
        prefetch: bool = True,
        prefetch_depth: int | None = None,
        **params: Any,
    ) -> Any:
        """A Torch tensor, computed now, if the call uses any; otherwise a lazy `tg.Tensor`."""
        run: Callable[..., Any] = self._pass_messages
        if "_modules" in vars(self) and getattr(self, "_has_hooks", bool)():
            run = self._call_impl  # type: ignore[attr-defined]
        paging = {"page_rows": page_rows, "prefetch": prefetch, "prefetch_depth": prefetch_depth}
        return run(graph, src, dst, edge, ndata, **paging, **params)

    def _pass_messages(
        self,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        ndata: Named | None = None,
        *,
        page_rows: int | None = None,
        prefetch: bool = True,
        prefetch_depth: int | None = None,
        **params: Any,
    ) -> Any:
        binding = bind(self, graph, src, dst, edge, ndata, params, check_fields=False)
        paging = paging_options(page_rows, prefetch, prefetch_depth)
        call = None if collector.get() or is_staging() else Call.of(binding, paging)
        if not (call and isinstance(repeat := call.forms.get(call.key), Repeat)):
            binding.check_fields()  # a repeat's are like those that were checked before
            traced = self._trace(binding, graph, paging, self._history, call)
            return results_of(binding, *traced, graph)
        template, observer = repeat.template, Observer()
        variant = CompiledVariant(_name_of(self), repeat.graph, template.outline, observer, ())
        self._history.add(variant, template.captured, graph)
        results = repeat.regions(call.tensors, observer)
        return results if template.captured.is_tuple else results[0]

    def prepare(
        self,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        ndata: Named | None = None,
        *,
        page_rows: int | None = None,
        prefetch: bool = True,
        prefetch_depth: int | None = None,
        **params: Any,
    ) -> Callable[[], Any]:
        """This call as a function without arguments, which neither traces nor schedules again.

        Each time it reads the fields and the edges as they are then, and overwrites the same
        result, which has no gradient.
        """
        paging, scope = paging_options(page_rows, prefetch, prefetch_depth), current_scope()

        @uninterrupted
        def schedule() -> tuple[Prepared, object, bool]:
            binding = bind(self, graph, src, dst, edge, ndata, params)
            captured, trace = self._trace(binding, graph, paging, self._history)
            if trace.is_random:
                raise TypeError(
                    "a prepared call would draw the same random values every time; "
                    "call the program itself, or turn its dropout off with eval()"
                )
            as_tensor = None if returns_torch(binding, trace, captured) else Borrowed
            prepared = Prepared(captured.roots, scope, as_tensor)
            return prepared, graph.relation, captured.is_tuple

        prepared, relation, is_tuple = schedule()

        @uninterrupted
        def submit() -> Any:
            nonlocal prepared, relation
            if graph.relation is not relation:  # its arrays were changed, or its points moved
                earlier = prepared
                with scope.activated():
                    prepared, relation, _ = schedule()
                prepared.take_results_of(earlier)
            return prepared() if is_tuple else prepared()[0]

        return submit

    @uninterrupted
    def plan(
        self,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        ndata: Named | None = None,
        *,
        page_rows: int | None = None,
        prefetch: bool = True,
        prefetch_depth: int | None = None,
        **params: Any,
    ) -> str:
        """What `explain()` would say of this call's forward pass, without running it.

        Counting its pages and bytes reads the graph, and builds the tiles that the call would.
        """
        binding = bind(self, graph, src, dst, edge, ndata, params)
        paging = paging_options(page_rows, prefetch, prefetch_depth)
        captured, trace = self._trace(binding, graph, paging, history := _History())
        assert history.last
        return replace(history.last, for_caller=returns_torch(binding, trace, captured)).explain()

    def reference(
        self,
        graph: Graph,
        src: Named | None = None,
        dst: Named | None = None,
        edge: Named | None = None,
        ndata: Named | None = None,
        *,
        page_rows: int | None = None,
        prefetch: bool = True,
        prefetch_depth: int | None = None,
        **params: Any,
    ) -> Any:
        """The same call in eager Torch, with every edge in memory: the meaning to check against."""
        require("torch", "program.reference")
        from tiga.messages.reference import evaluate

        if getattr(graph, "is_distributed", False):
            raise TypeError("reference runs in one process; give it the graph without .halo()")
        paging_options(page_rows, prefetch, prefetch_depth)  # checked, but of no use here
        return evaluate(bind(self, graph, src, dst, edge, ndata, params))

    @cached_property
    def _history(self) -> _History:
        return _History()

    def _trace(
        self,
        binding: Binding,
        graph: Graph,
        paging: Paging,
        history: _History,
        call: Call | None = None,
    ) -> tuple[Captured, Trace]:
        """`graph` is the user's; on several ranks, the binding has this one's share of it."""
        is_exact = bool(self.reducer.deterministic)
        traversal = Traversal(binding.graph.relation, False, is_exact, paging, graph.device)
        trace, observer = Trace(in_torch=binding.uses_torch, device=graph.device), Observer()
        captured, expression, template = traced_call(binding, trace, traversal, observer)
        record(captured.message).scope = current_scope()
        results = list(map(weakref.ref, captured.roots))
        variant = CompiledVariant(_name_of(self), graph.explain(), expression, observer, results)
        history.add(variant, captured, graph)
        if call and template:
            call.note(template, traversal, graph)
        return captured, trace

    @property
    def last_variant(self) -> CompiledVariant:
        """The variant of the latest call. Before the first it is a RuntimeError."""
        if self._history.last is None:
            raise RuntimeError(f"{type(self).__name__} has not been called yet")
        return self._history.last

    @property
    def variants(self) -> tuple[CompiledVariant, ...]:
        """One for each different kernel that the calls traced to."""
        return tuple(self._history.variants.values())

    @property
    def cache_info(self) -> dict[str, int]:
        """How many calls traced to a kernel that an earlier call had, and how many to a new one."""
        count = len(self._history.variants)
        return {"hits": self._history.calls - count, "misses": count, "variants": count}

    @property
    def diagnostics(self) -> tuple[AnalysisFinding, ...]:
        """The findings of the latest call, which `explain()` prints."""
        return self.last_variant.diagnostics

    @property
    def schedules(self) -> tuple[MachineSchedule, ...]:
        """How each pass of the latest call was divided."""
        return self.last_variant.schedules

    def explain(self) -> str:
        """The plan of each pass of the latest call, why it was chosen, and what it cost."""
        counts = ", ".join(f"{count} {what}" for what, count in self.cache_info.items())
        return f"{self.last_variant.explain()}\n  cache: {counts}"

    def ir(self, stage: str = "domain") -> str:
        """The latest call's IR at `stage`, such as `"kernel"`; KeyError if it has none."""
        return self.code(stage.removeprefix("gf."))

    def code(self, kind: str = "ptx") -> str:
        """What was produced for the latest call, such as `"c"`."""
        return self.last_variant.artifacts[kind]


def _name_of(program: MessagePassing) -> str:
    return f"{type(program).__name__} with {program.reducer.name}"


def _join_torch(cls: type) -> None:
    if sys.modules.get("torch"):
        from tiga.messages.layer import make_module

        make_module(cls)


def results_of(binding: Binding, captured: Captured, trace: Trace, graph: Graph) -> Any:
    """What a traced call returns to the user."""
    in_torch = returns_torch(binding, trace, captured)
    if binding.recorded is None:
        results = _values(captured, trace, in_torch, graph)
    else:
        with binding.recorded():
            results = _values(captured, trace, in_torch, graph)
    return results if captured.is_tuple else results[0]


def _values(captured: Captured, trace: Trace, in_torch: bool, graph: Graph) -> tuple[Any, ...]:
    if collect := collector.get():
        return collect(captured, trace, in_torch)
    if is_staging():
        trace.refuse_torch_gradients(captured.roots)
    elif in_torch:
        from tiga.interop.paged import results

        return results(captured.roots, list(trace.captured.values()), current_scope())
    elif graph.is_distributed:  # the other ranks cannot wait until this one looks at the result
        realize(captured.roots, hold=False)
    return tuple(map(wrap, captured.roots))


def returns_torch(binding: Binding, trace: Trace, captured: Captured) -> bool:
    if trace.in_torch or (binding.graph.from_torch and not any(binding.fields.values())):
        return True
    leaves = trace.captured and {leaf for _, leaf in trace.captured.values()}
    return bool(leaves and not leaves.isdisjoint(ordered(captured.roots, has_value)))
