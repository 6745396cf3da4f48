"""An expression that is scheduled once and then run again and again, into the same memory."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from tiga.borrowed import (
    check_intact,
    count_write,
    following,
    is_lent,
    lend_numpy,
    lend_torch,
    uninterrupted,
)
from tiga.compiler.ir import ARGUMENT, Bundle, Node, Region, ordered
from tiga.compiler.message import message
from tiga.compiler.printing import outline
from tiga.dtypes import CPU
from tiga.kernels.backends import chosen_backend
from tiga.paging.execution.interpreter import Run
from tiga.paging.execution.realize import bytes_in
from tiga.paging.execution.records import has_value, record, value_of
from tiga.paging.execution.regions import BoundRegion
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.topology.relations import Derived, Relation
from tiga.storage.device.memory import tier_of
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.rows import RowSource
from tiga.tensors.operands import torch_sink
from tiga.torch_tools import refuse_recording

AsTensor = Callable[[RowSource], Any]
"""Makes a native tensor that follows this memory."""

staleness_checks = Derived[Callable[[], None]]()
"""For edges that follow from other values: what raises if those have changed."""


@uninterrupted
def prepare(node: Node, as_tensor: AsTensor) -> Callable[[], Any]:
    its = record(node)
    prepared = Prepared([node], its.scope or current_scope(), as_tensor)
    its.report = its.report or prepared.first_run
    relations = set(_relations_in(ordered([node], has_value)))
    checks = list(filter(None, map(staleness_checks.get, relations)))
    edges = [x for each in relations for x in (each.offsets, each.columns) if is_lent(x)]

    @uninterrupted
    def submit() -> Any:
        for source in edges:  # a pass over kept tiles would not read them
            check_intact(source)
        for check in checks:
            check()
        return prepared()[0]

    return submit


def _relations_in(nodes: Iterable[Node]) -> Iterator[Relation]:
    for node in nodes:
        if node.op is message:
            yield node.attr.traversal.relation
        elif isinstance(node.op, Bundle):
            yield from _relations_in(ordered(x for r in node.op.regions(node) for x in r.results))


class Prepared:
    """Each call reads the inputs as they are then, and overwrites the same `results`.

    They are Torch's if there is no `as_tensor`.
    """

    def __init__(
        self, roots: Sequence[Node], scope: ExecutionScope, as_tensor: AsTensor | None
    ) -> None:
        if any(each.explicit and each.memory.lru for each in (scope, current_scope())):
            raise RuntimeError(
                'prepare() keeps its results at fixed addresses, which eviction="lru" cannot move; '
                'use eviction="error"'
            )
        nodes = ordered(roots, has_value)
        if any(node.op is ARGUMENT for node in nodes):
            raise TypeError("a traced value, or one inside a staged loop, cannot be prepared")
        leaves = list(filter(has_value, nodes))
        self._scope, region = scope, Region.around(leaves, roots)
        self._inputs = [following(value_of(leaf)) for leaf in leaves]
        self._reservations: list[object] = []
        self._in_torch = in_torch = as_tensor is None
        self._sinks, arrays = zip(*(self._allocate(root, in_torch) for root in roots), strict=True)
        self.first_run = Run(
            chosen_backend(roots[0].device or CPU).backend, outline(roots, has_value)
        )
        self.results: tuple[Any, ...] = arrays
        if as_tensor:
            self.results = tuple(map(as_tensor, self._sinks))
            for result in self.results:
                record(result.latest).report = self.first_run
        self._job = Job(scope, bytes_in(nodes) or 0, "prepared call")
        self._running = threading.Lock()  # calls share the kernels' scratch
        with scope.activated():
            self._bound = BoundRegion(region, self.first_run, LoopCache(()), self._sinks)
        self()

    def _allocate(self, root: Node, in_torch: bool) -> tuple[Any, object]:
        """The result is borrowed memory too: each call changes it, and its owner may move it."""
        memory, device = self._scope.memory, root.device or CPU
        if not in_torch:  # Torch's results are the caller's, and outside the budget
            self._reservations.append(
                tier_of(device, memory).reserve(root.nbytes, "a prepared result")
            )
        if not in_torch and device is CPU:
            return lend_numpy(memory.lend(root.shape, root.dtype)), None
        _, tensor = torch_sink(root.shape, root.dtype, device, memory)
        return lend_torch(tensor), tensor

    def __call__(self) -> tuple[Any, ...]:
        if self._in_torch:
            refuse_recording()
        for sink in self._sinks:
            count_write(sink)
        with self._running, self._job:
            self._bound(list(self._inputs))
        return self.results

    def take_results_of(self, earlier: Prepared) -> None:
        """Write, from the next call on, where an earlier form of the same expression did."""
        self._sinks, self.results = earlier._sinks, earlier.results
        self._reservations = earlier._reservations
        self._bound.write_to(self._sinks)
