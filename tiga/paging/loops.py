"""Running loops, and running them backwards from checkpoints that fit the budget."""

from __future__ import annotations

import math

import numpy as np

from tiga.compiler import control
from tiga.compiler.ir import Node, communicates
from tiga.paging.replay import replay
from tiga.paging.steps import BUNDLES, Run
from tiga.storage.rows import InMemory, RowSource
from tiga.storage.scope import current_scope

State = list[RowSource]


def _forward(node: Node, inputs: State, run: Run) -> State:
    steps: control.Steps = node.attr
    state, fixed, count = inputs[: steps.carried], inputs[steps.carried :], 0
    is_tested = steps.condition is not None
    test = replay(steps.condition)(state + fixed, run) if steps.condition else []
    body = replay(steps.body_and_condition if is_tested else steps.body)
    while count < steps.limit and all(each.whole() for each in test):
        state += fixed
        state, count = body(state, run), count + 1
        test = [state.pop()] if is_tested else []
    return [*state, InMemory(np.array(count, np.int64))]


def _reverse(node: Node, inputs: State, run: Run) -> State:
    """Griewank's binomial checkpointing, which repeats the fewest steps for the states it keeps."""
    steps: control.StepsBack = node.attr
    carried, arguments = steps.forward.carried, len(steps.forward.body.arguments)
    left, given, cotangents = int(inputs[0].whole()), inputs[1:][:arguments], inputs[1:][arguments:]
    advance, retreat, fixed = replay(steps.forward.body), replay(steps.step), given[carried:]
    if not retreat.reads_any(steps.step.arguments[:carried]):  # a linear body needs no states
        for _ in range(left):
            cotangents[:0] = given
            cotangents = retreat(cotangents, run)
        return cotangents
    slots = _checkpoint_slots(sum(each.nbytes for each in given[:carried]), left)
    if communicates(steps.forward.body.results):  # all ranks must repeat the same steps
        slots = max(4 * left.bit_length(), 1)
    checkpoints = [(0, given[:carried])]
    while left:
        position, state = checkpoints[-1][0], list(checkpoints[-1][1])
        if position == left - 1:
            checkpoints.pop()
            cotangents[:0] = state + fixed
            state.clear()
            cotangents, left = retreat(cotangents, run), position
            continue
        distance = next_checkpoint(left - position, slots + 1 - len(checkpoints))
        for _ in range(distance):
            state += fixed
            state = advance(state, run)
        checkpoints.append((position + distance, state))
    return cotangents


def _checkpoint_slots(state_bytes: int, count: int) -> int:
    """As many as fit in RAM. Too few would repeat each step many times, so some may go to disk."""
    memory, size = current_scope().memory, max(state_bytes, 1)
    on_disk = count.bit_length()
    if memory.disk.limit is not None:
        on_disk = min(on_disk, (memory.disk.limit - memory.disk.used) // 2 // size)
    # Python's own objects for a checkpoint count too, when states are tiny and steps very many.
    return max(memory.available() // 2 // (size + 4096), on_disk, 1)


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
