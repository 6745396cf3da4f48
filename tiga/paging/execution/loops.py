"""Running loops, and running them backwards from checkpoints that fit the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tiga.compiler import control
from tiga.compiler.ir import Node, communicates
from tiga.paging.execution.interpreter import BUNDLES, Run
from tiga.paging.execution.regions import BoundRegion
from tiga.paging.passes.loop_cache import LoopCache
from tiga.storage import shares
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource

State = list[RowSource]

_CHECKPOINT_OVERHEAD = 4096  # bytes of Python objects, which count when states are tiny


def _forward(node: Node, inputs: State, run: Run) -> State:
    steps: control.Steps = node.attr
    state, fixed, scope = inputs[: steps.carried], inputs[steps.carried :], current_scope()
    inputs.clear()  # or the first state would live to the end
    loop, done = LoopCache(fixed), 0
    goes_on = not steps.condition or BoundRegion(steps.condition, run)(state + fixed)[0].whole()
    body = BoundRegion(steps.body_and_condition if steps.condition else steps.body, run, loop)
    while done < steps.limit and goes_on:
        if done == 1:
            body.reuse_memory(steps.carried)
        elif done == 2 and scope.explicit:  # the default budget is not Tiga's to fill
            loop.use_spare_budget(scope.memory)
        state += fixed
        state, done = body(state), done + 1
        goes_on = not steps.condition or state.pop().whole()
        if steps.progress:
            steps.progress()
    return [*state, InMemory(np.array(done, np.int64))]


def _reverse(node: Node, inputs: State, run: Run) -> State:
    steps: control.StepsBack = node.attr
    carried, arguments = steps.forward.carried, len(steps.forward.body.arguments)
    count = int(inputs[0].whole())
    given = inputs[1 : 1 + arguments]
    cotangents = inputs[1 + arguments :]
    start, fixed = given[:carried], given[carried:]
    retreat = BoundRegion(steps.step, run, loop := LoopCache(fixed))
    if any(number is not None for number in retreat.arguments[:carried]):
        # All ranks must repeat the same steps, whatever their budgets.
        is_shared = communicates(steps.forward.body.results)
        slots = 4 * count.bit_length() if is_shared else _checkpoint_slots(start, count)
        advance = BoundRegion(steps.forward.body, run, loop)
        states = _last_to_first(advance, start, fixed, count, slots)
    else:  # the body is linear, so any state will do
        states = (list(start) for _ in range(count))
    for state in states:
        state += fixed + cotangents
        cotangents.clear()
        cotangents = retreat(state)
    return cotangents


def _last_to_first(
    advance: BoundRegion, start: State, fixed: State, left: int, slots: int
) -> Iterator[State]:
    """The state before each step. Griewank's binomial rule repeats the fewest steps for them."""
    checkpoints = [(0, list(start))]
    while left:
        position = checkpoints[-1][0]
        if position == left - 1:
            left, state = checkpoints.pop()
            yield state
            continue
        distance = next_checkpoint(left - position, slots + 1 - len(checkpoints))
        state = list(checkpoints[-1][1])
        for _ in range(distance):
            state += fixed
            state = advance(state)
        checkpoints.append((position + distance, state))


def _checkpoint_slots(state: State, count: int) -> int:
    """As many as fit in RAM. Too few would repeat each step many times, so some may go to disk."""
    memory, nbytes = current_scope().memory, max(sum(each.nbytes for each in state), 1)
    on_disk = min(count.bit_length(), shares.CHECKPOINTS(memory.disk.free) // nbytes)
    in_ram = shares.CHECKPOINTS(memory.available()) // (nbytes + _CHECKPOINT_OVERHEAD)
    return max(in_ram, on_disk, 1)


def next_checkpoint(steps: int, slots: int) -> int:
    """How far to advance from a kept state, with `steps` to reverse and `slots` that include it."""
    if slots <= 1:
        return steps - 1
    if steps <= slots + 1:
        return 1
    repeats = 1
    while math.comb(slots + repeats, repeats) < steps:
        repeats += 1
    # The first part must be reversible with one repeat less, and the rest with one slot less.
    most, rest = math.comb(slots + repeats - 1, slots), math.comb(slots + repeats - 2, slots - 1)
    return max(1, min(most, steps - rest))


BUNDLES.update({control.repeat: _forward, control.while_: _forward, control.reverse: _reverse})
