"""Which results of a region's kernels can be written over an input that nothing needs any more.

That saves the input's memory, and the traffic of fetching cache lines only to overwrite them.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from tiga.compiler.fusion import Step
from tiga.compiler.ir import Node, Region
from tiga.compiler.kernel import DST
from tiga.dtypes import CPU


def overwritten(
    region: Region, dying: Mapping[Step, Sequence[Node]], carried: int
) -> dict[Node, Node]:
    """The input that each such result replaces. `dying` has what each step is the last to use.

    The first `carried` arguments are the region's own results of the run before.
    """
    # A kernel makes new blocks and keeps none. Any other step may pass on what it was given.
    shared = {node for step in dying if step.kernel is None for node in step.inputs}
    private = {node for step in dying if step.kernel for node in step.outputs} - shared
    pairs = zip(region.arguments[:carried], region.results, strict=False)
    private |= {x for x, new in pairs if new in private and region.results.count(new) == 1} - shared
    replaced = {}
    for step, last_used in dying.items():
        kernel = step.kernel
        if kernel is None or step.device is not CPU or not kernel.flattened[0].is_by_element:
            continue
        inputs = zip(step.inputs, kernel.inputs, strict=True)
        spent = private.intersection(last_used) - {x for x, inner in inputs if inner.attr != DST}
        for output in step.outputs[: len(kernel.row_outputs)]:
            alike = (x for x in step.inputs if (x.shape, x.dtype) == (output.shape, output.dtype))
            if old := next((x for x in alike if x in spent), None):
                replaced[output] = old
                spent.remove(old)
    return replaced
