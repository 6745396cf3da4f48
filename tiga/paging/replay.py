"""A region, scheduled once and then run on any number of values."""

from __future__ import annotations

from collections.abc import Sequence
from weakref import WeakKeyDictionary

from tiga.compiler.fusion import schedule
from tiga.compiler.ir import Node, Region
from tiga.paging.outputs import Output
from tiga.paging.routines import in_reading_order
from tiga.paging.steps import BUNDLES, Run, compute, is_view, view, widest_row
from tiga.storage.rows import RowSource
from tiga.storage.scope import current_scope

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
        self.steps = schedule(region.results, widest_row, None)
        last_use = {node: step for step in self.steps for node in (*step.outputs, *step.inputs)}
        self._read = {*last_use, *self.results}
        self._dying = {
            step: [
                node for node, last in last_use.items() if last is step and node not in self.results
            ]
            for step in self.steps
        }

    def reads_any(self, arguments: Sequence[Node]) -> bool:
        return not self._read.isdisjoint(arguments)

    def __call__(self, arguments: list[RowSource], run: Run) -> list[RowSource]:
        """The results. It empties `arguments`, so that each is freed after its last use."""
        values = {x: v for x, v in zip(self.arguments, arguments, strict=True) if x in self._read}
        arguments.clear()
        for step, dying in self._dying.items():
            inputs = [values[node] for node in step.inputs]
            if is_view(step):
                values[step.outputs[0]] = view(step, inputs)
            elif step.bundle:
                run.add(step, None)
                results = BUNDLES[step.bundle.op](step.bundle, inputs, run)
                values |= {node: results[node.attr] for node in step.outputs}
                del results
            else:
                outputs = [Output(x.shape, x.dtype, device=step.device) for x in step.outputs]
                run.add(step, compute(step, inputs, outputs))
                values |= {
                    x: out.value for x, out in zip(step.outputs, outputs, strict=True) if out.value
                }
                del outputs
            for node in dying:
                del values[node]
        return [in_reading_order(values[node]) for node in self.results]
