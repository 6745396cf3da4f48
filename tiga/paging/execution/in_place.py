"""Which results of a loop's kernels can go into the memory of a value that nothing needs any more.

Writing over an input saves its memory, and the traffic of fetching cache lines to overwrite them.
"""

from __future__ import annotations

from collections.abc import Sequence

from tiga.compiler.ir import Node
from tiga.compiler.kernel import DST
from tiga.dtypes import CPU
from tiga.paging.execution.program import Program


def private_values(program: Program, carried: Sequence[int | None]) -> set[int]:
    """The nodes whose blocks only the program has.

    The `carried` arguments are its own first results, from the run before.
    """
    # A kernel makes new blocks and keeps none. Any other step may pass on what it was given.
    steps, results = program.steps, program.results
    shared = {node for step in steps if step.kernel is None for node in step.inputs}
    made = {node for step in steps if step.kernel and step.device is CPU for node in step.outputs}
    private = made - shared
    pairs = zip(carried, results, strict=False)
    again = {x for x, new in pairs if x is not None and new in private and results.count(new) == 1}
    return private | again - shared


def overwritten(program: Program, nodes: Sequence[Node], private: set[int]) -> dict[int, int]:
    """For each result that can be written over an input of its step: that input's place."""
    replaced = {}
    for step in program.steps:
        kernel = step.kernel
        if kernel is None or step.device is not CPU or not kernel.flattened[0].is_by_element:
            continue
        inputs = zip(step.inputs, kernel.inputs, strict=True)
        spent = private.intersection(step.finishes) - {
            x for x, inner in inputs if inner.attr != DST
        }
        for output in step.outputs[: len(kernel.row_outputs)]:
            form = nodes[output].shape, nodes[output].dtype
            for place, old in enumerate(step.inputs):
                if old in spent and (nodes[old].shape, nodes[old].dtype) == form:
                    replaced[output] = place
                    spent.remove(old)
                    break
    return replaced
