"""Tracing a function of whole tensors into a region."""

from __future__ import annotations

import inspect
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from itertools import islice
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from tiga.compiler.ir import Bundle, Node, Nodes, Region, argument_like, communicates, ordered
from tiga.compiler.ops.elementwise import Elementwise
from tiga.compiler.ops.views import checkpoint, constant
from tiga.paging.execution.interpreter import BUNDLES, Run
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value
from tiga.paging.execution.regions import BoundRegion
from tiga.storage.rows import RowSource
from tiga.tensors.operands import is_grad_on, staged_with_grad
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError

T = TypeVar("T")

SAME_DRAWS = (
    "a staged loop would draw the same random values in every turn; "
    "use a Python loop, or draw them before it"
)

_staging: ContextVar[bool] = ContextVar("staging", default=False)
is_staging = _staging.get


def trace_regions(
    like: Sequence[Node], *functions: Callable[..., Sequence[Node]]
) -> tuple[list[Region], Nodes]:
    """A region for each function of tensors `like` these, and the other values that they read.

    All the regions take the same arguments: one for each of `like`, then those other values.
    """
    given = tuple(argument_like(value, value.requires_grad) for value in like)
    token, mode = _staging.set(True), staged_with_grad.set(staged_with_grad.get() or is_grad_on())
    try:
        results = [tuple(function(*map(Tensor, given))) for function in functions]
    finally:
        staged_with_grad.reset(mode)
        _staging.reset(token)
    roots = [root for each in results for root in each]
    inside = _inside(roots, given)
    read, own = [*(arg for node in inside for arg in node.args), *roots], {*given, *inside}
    outer = tuple(dict.fromkeys(node for node in read if node not in own))
    both = Region.around((*given, *outer), roots)
    copies = iter(both.results)
    return [Region(both.arguments, tuple(islice(copies, len(each)))) for each in results], outer


def without_random_draws(function: object, trace: Callable[[], T]) -> T:
    """What `trace` gives, unless tracing `function` draws values that all steps would share."""
    for _ in range(2):  # a lazy layer draws its weights once, and another thread may draw too
        before, result = _random_states(function), trace()
        if _random_states(function) == before:
            return result
    raise UntraceableError(
        f"{SAME_DRAWS}. If it is another thread that draws, give that a generator of its own"
    )


def _random_states(function: Any) -> bytes:
    """Of the default generators, and of those that the function names."""
    named: list[Any] = []
    if inspect.isfunction(function):
        named += map(function.__globals__.get, function.__code__.co_names)
        for cell in function.__closure__ or ():
            with suppress(ValueError):  # it has no value yet
                named.append(cell.cell_contents)
    states: list[object] = [random.getstate(), np.random.get_state()]
    states += [x.bit_generator.state for x in named if isinstance(x, np.random.Generator)]
    if torch := sys.modules.get("torch"):
        named += torch.default_generator, *torch.cuda.default_generators
        states += [x.get_state().numpy() for x in named if isinstance(x, torch.Generator)]
    return pickle.dumps(states)


def implement(op: Bundle, function: Callable[..., Sequence[Node]]) -> None:
    """Have `op` run as `function(attribute, *arguments)`, which is traced once for an attribute."""
    traced: WeakKeyDictionary[object, Region] = WeakKeyDictionary()

    def run(node: Node, inputs: list[RowSource], report: Run) -> list[RowSource]:
        if node.attr not in traced:
            like = list(map(argument_like, node.args))
            (traced[node.attr],), _ = trace_regions(like, partial(function, node.attr))
        return BoundRegion(traced[node.attr], report)(inputs)

    BUNDLES[op] = run


def run_if_collective(roots: Sequence[Node]) -> None:
    """Other processes cannot wait until this one looks at the result."""
    if not is_staging() and communicates(roots, has_value):
        realize(roots, hold=False)


def _inside(roots: Sequence[Node], given: Nodes) -> list[Node]:
    """What a region computes itself: all that varies, and what costs less to fuse than to store."""
    started = min(argument.serial for argument in given)
    varying = set(given)
    for node in ordered(roots, lambda node: node.serial < started):
        if not varying.isdisjoint(node.args):
            varying.add(node)

    def is_outside(node: Node) -> bool:
        if node in varying:
            return not node.args
        if node.op is constant:
            return False
        if has_value(node) or node.op is checkpoint:
            return True
        if node.serial < started:  # its own gradient may be asked for, so it must be an operand
            return node.requires_grad or not node.op.is_view
        return not (node.op.is_view or isinstance(node.op, Elementwise))

    return [node for node in ordered(roots, is_outside) if not is_outside(node)]
