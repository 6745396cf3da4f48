"""Running loops, and running them backwards from checkpoints that fit the budget."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from tiga.compiler import control
from tiga.compiler.ir import Node, Region, communicates
from tiga.paging.invariants import looping_with
from tiga.paging.replay import replay
from tiga.paging.steps import BUNDLES, Run
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import InMemory, RowSource

State = list[RowSource]

_CHECKPOINT_OVERHEAD = 4096  # bytes of Python objects, which count when states are tiny


def _forward(node: Node, inputs: State, run: Run) -> State:
    steps: control.Steps = node.attr
    state, fixed = inputs[: steps.carried], inputs[steps.carried :]
    inputs.clear()  # or the first state would live to the end
    with looping_with(fixed, is_steady=True) as loop:
        test = replay(steps.condition)(state + fixed, run) if steps.condition else []
        body = replay(steps.body_and_condition if steps.condition else steps.body)
        while loop.steps_done < steps.limit and all(each.whole() for each in test):
            state += fixed
            state = body(state, run, carried=steps.carried if loop.steps_done else 0)
            loop.steps_done += 1
            test = [state.pop()] if steps.condition else []
    return [*state, InMemory(np.array(loop.steps_done, np.int64))]


def _reverse(node: Node, inputs: State, run: Run) -> State:
    steps: control.StepsBack = node.attr
    carried, arguments = steps.forward.carried, len(steps.forward.body.arguments)
    count = int(inputs[0].whole())
    given = inputs[1 : 1 + arguments]
    cotangents = inputs[1 + arguments :]
    start, fixed, retreat = given[:carried], given[carried:], replay(steps.step)
    if retreat.reads_any(steps.step.arguments[:carried]):
        states = _last_to_first(steps.forward.body, start, fixed, count, run)
    else:  # the body is linear, so any state will do
        states = (list(start) for _ in range(count))
    with looping_with(fixed):
        for state in states:
            state += fixed + cotangents
            cotangents.clear()
            cotangents = retreat(state, run)
    return cotangents


def _last_to_first(
    body: Region, start: State, fixed: State, left: int, run: Run
) -> Iterator[State]:
    """The state before each step. Griewank's binomial rule repeats the fewest steps for them."""
    advance, checkpoints = replay(body), [(0, list(start))]
    if communicates(body.results):  # all ranks must repeat the same steps
        slots = 4 * left.bit_length()
    else:
        slots = _checkpoint_slots(sum(each.nbytes for each in start), left)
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
            state = advance(state, run)
        checkpoints.append((position + distance, state))


def _checkpoint_slots(state_bytes: int, count: int) -> int:
    """As many as fit in RAM. Too few would repeat each step many times, so some may go to disk."""
    memory, on_disk = current_scope().memory, count.bit_length()
    if memory.disk.limit is not None:
        on_disk = min(on_disk, (memory.disk.limit - memory.disk.used) // 2 // max(state_bytes, 1))
    return max(memory.available() // 2 // (state_bytes + _CHECKPOINT_OVERHEAD), on_disk, 1)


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
