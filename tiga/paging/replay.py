"""A region, scheduled once and then run on any number of values."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cache, partial
from weakref import WeakKeyDictionary

from tiga.compiler.fusion import Step, schedule
from tiga.compiler.ir import Node, Region
from tiga.kernels.backends import chosen_backend
from tiga.paging.outputs import Output
from tiga.paging.reuse import overwritten
from tiga.paging.routines.operations import in_reading_order
from tiga.paging.steps import BUNDLES, Run, compute, is_view, view, widest_row
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSink, RowSource
from tiga.storage.strided import copy_rows, underlying

_replays: WeakKeyDictionary[Region, Replay] = WeakKeyDictionary()


def replay(region: Region) -> Replay:
    """The region's schedule. It is made again only if much less memory is available than before."""
    width = widest_row(current_scope())
    if region not in _replays or _replays[region].widest_row > 2 * width:
        _replays[region] = Replay(region, width)
    return _replays[region]


class Replay:
    def __init__(self, region: Region, widest_row: int) -> None:
        self.arguments, self.results, self.widest_row = region.arguments, region.results, widest_row
        steps = schedule(region.results, widest_row, None)
        last_use = {node: step for step in steps for node in (*step.outputs, *step.inputs)}
        self._used = {*last_use, *self.results}
        self._dying: dict[Step, list[Node]] = {step: [] for step in steps}
        for node in last_use.keys() - set(self.results):
            self._dying[last_use[node]].append(node)
        # With a region of its own: the one that it is kept for must be free to go.
        own = Region(self.arguments, self.results)
        self._overwritten = cache(partial(overwritten, own, self._dying))

    def reads_any(self, arguments: Sequence[Node]) -> bool:
        return not self._used.isdisjoint(arguments)

    def __call__(
        self, arguments: list[RowSource], run: Run, sinks: Sequence[RowSink] = (), carried: int = 0
    ) -> list[RowSource]:
        """The results, which are also written to `sinks` if there are any.

        It empties `arguments`, so that each is freed after its last use. The first `carried` of
        them are the results of the call before, which the caller gives up: they may be overwritten.
        """
        values = {x: v for x, v in zip(self.arguments, arguments, strict=True) if x in self._used}
        arguments.clear()
        places = dict(zip(self.results, sinks, strict=False))
        replaced = self._overwritten(carried) if chosen_backend().works_in_place else {}
        for step, dying in self._dying.items():
            inputs = [values[node] for node in step.inputs]
            for node in dying:  # now, so that a loop can let go of the state that it starts from
                values.pop(node, None)
            made = zip(step.outputs, _run(step, inputs, places, replaced, run), strict=True)
            values.update(pair for pair in made if pair[0] not in dying)
        results = [in_reading_order(values[node]) for node in self.results]
        for result, sink in zip(results, sinks, strict=False):
            if underlying(result) is not sink:  # type: ignore[comparison-overlap]
                copy_rows(result, sink)
        return results


def _run(
    step: Step,
    inputs: list[RowSource],
    sinks: dict[Node, RowSink],
    replaced: dict[Node, Node],
    run: Run,
) -> list[RowSource]:
    if is_view(step):
        return [view(step, inputs)]
    if step.bundle:
        run.add(step, None)
        results = BUNDLES[step.bundle.op](step.bundle, inputs, run)
        return [results[node.attr] for node in step.outputs]
    device = step.device
    outputs = [Output(x.shape, x.dtype, sink=sinks.get(x), device=device) for x in step.outputs]
    for node, output in zip(step.outputs, outputs, strict=True):
        if node in replaced:
            output.replaces = inputs[step.inputs.index(replaced[node])]
    run.add(step, compute(step, inputs, outputs))
    return [output.value for output in outputs if output.value]
