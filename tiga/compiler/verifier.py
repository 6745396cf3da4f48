"""Checking MLIR operations: each value is defined before its use, and has the right type."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import singledispatch
from typing import Any

import numpy as np

from tiga.compiler.control import Loop, ReverseLoop
from tiga.compiler.implicit import Require, Solve
from tiga.compiler.ir import OPS, Node, Op, argument_like
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.compiler.mlir import (
    FUNCTION,
    FUSED,
    KERNEL,
    LAUNCH,
    PAGES,
    REDUCER,
    RELATION,
    Block,
    Module,
    Operation,
    types,
)
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import indexing, lookups, reductions, views
from tiga.dtypes import as_device

MESSAGE = "gf.message"
_FLAG, _COUNT, _NORM = (views.constant(0, (), each) for each in (ew.BOOL, ew.INT64, ew.FLOAT64))


class InvalidIRError(ValueError):
    """MLIR text that does not parse, or does not describe a computation."""


def verify(module: Module) -> None:
    symbols = {each.attributes.get("sym_name"): each for each in module}
    _verify_block(Block((), module, ()), symbols)


def expect(what: str, found: Iterable[Node], wanted: Iterable[Node]) -> None:
    if (mine := types(found)) != (theirs := types(wanted)):
        raise ValueError(f"{what} should be ({theirs}), not ({mine})")


def _verify_block(block: Block, symbols: Mapping[Any, Operation]) -> None:
    defined = set(block.arguments)
    for operation in block.operations:
        if not defined.issuperset(operation.operands):
            raise InvalidIRError(f"{operation.name} uses a value before its definition")
        for region in operation.regions:
            _verify_block(region, symbols)
        try:
            _verify_operation(operation, symbols)
        except KeyError as error:
            raise InvalidIRError(f"{operation.name} lacks {error}") from error
        except (ValueError, TypeError, IndexError) as error:
            raise InvalidIRError(f"{operation.name} is not valid: {error}") from error
        defined.update(operation.results)
    if not defined.issuperset(block.results):
        raise InvalidIRError("a region yields a value that it does not define")


def _verify_operation(operation: Operation, symbols: Mapping[Any, Operation]) -> None:
    if operation.name in (MESSAGE, FUSED):
        _verify_launch(operation, operation, symbols)
    elif operation.name == LAUNCH:
        _verify_launch(operation, symbols[operation.attributes["kernel"]], symbols)
    elif operation.name == KERNEL:
        _kernel_results(operation)
    elif operation.name == REDUCER:
        _verify_reducer(operation)
    elif operation.name not in (FUNCTION, RELATION, PAGES):
        rule(OPS[operation.name], operation)


# Like `_apply`, for the operations that take something from the type of their result.
_APPLICATIONS: dict[type, Callable[..., Node]] = {
    ew.Cast: lambda op, y, x: op(x, y.dtype),
    views.Constant: lambda op, y, value: op(
        complex(*value) if isinstance(value, list) else value, y.shape, y.dtype
    ),
    views.Positions: lambda op, y: op(*y.shape),
    views.Reshape: lambda op, y, x: op(x, y.shape),
    views.Broadcast: lambda op, y, x: op(x, y.shape),
    views.Slice: lambda op, y, x, axis, start, step: op(
        x, axis, _within(range(start, start + step * y.shape[axis], step), x.shape[axis])
    ),
    views.Concat: lambda op, y, *parts, axis: op(parts, axis),
    views.Transfer: lambda op, y, x, device: op(x, as_device(device)),
    indexing.Segment: lambda op, y, x, index: op(x, index, y.shape[0]),
    lookups.Put: lambda op, y, row, index: op(row, index, y.shape[0]),
    indexing.Rank: lambda op, y, x, largest: op(x, y.shape[-1], largest),
}


def _apply(op: Any, result: Node, *operands: Node, **attributes: Any) -> Any:
    return op(*operands, **attributes)


def _within(chosen: range, length: int) -> range:
    if chosen and not (0 <= chosen[0] < length and 0 <= chosen[-1] < length):
        raise ValueError(f"{chosen} leaves an axis of length {length}")
    return chosen


@singledispatch
def rule(op: Op, operation: Operation) -> None:
    """Raises unless `operation` is a valid use of `op`.

    By default it applies `op` again, so the shape rule is the one that built the IR.
    """
    (result,), operands = operation.results, [argument_like(x) for x in operation.operands]
    if operation.regions or (isinstance(op, ew.Elementwise) and len(operands) != op.arity):
        raise ValueError("it has the wrong number of operands or regions")
    apply: Callable[..., Node] = _APPLICATIONS.get(type(op), _apply)
    rebuilt = apply(op, result, *operands, **operation.attributes)
    expect("its result", [result], [rebuilt])
    if not set(rebuilt.args) <= set(operands):
        raise ValueError(f"its operands ({types(operands)}) need a cast or a broadcast first")


@rule.register
def _loop(op: Loop, operation: Operation) -> None:
    *conditions, body = operation.regions
    is_while = op.name == "while"
    limit = operation.attributes["max_iterations" if is_while else "iterations"]
    if len(conditions) != is_while or limit < 0:
        raise ValueError("it has the wrong regions, or a negative count")
    for region in operation.regions:
        expect("a region's arguments", region.arguments, operation.operands)
    for condition in conditions:
        expect("the condition", condition.results, [_FLAG])
    expect("the body's results", body.results, operation.operands[: len(body.results)])
    expect("its results", operation.results, [*body.results, _COUNT])


@rule.register
def _reverse_loop(op: ReverseLoop, operation: Operation) -> None:
    body, step = operation.regions
    expect("its operands", operation.operands, [_COUNT, *step.arguments])
    expect("the body's results", body.results, body.arguments[: len(body.results)])
    expect("the step's arguments", step.arguments, [*body.arguments, *step.results])
    expect("its results", operation.results, step.results)


@rule.register
def _solve(op: Solve, operation: Operation) -> None:
    (rhs, guess, *values), (dot, measure, *maps) = operation.operands, operation.regions
    if len(maps) not in (3, 4) or operation.attributes["max_iterations"] < 0:
        raise ValueError("it has the wrong regions, or a negative count")
    expect("the first guess", [guess], [rhs])
    expect("the inner product's arguments", dot.arguments, [rhs, rhs])
    expect("the measure's argument", measure.arguments, [rhs])
    for each in maps:
        expect("a linear map's arguments", each.arguments, [rhs, *values])
        expect("a linear map's result", each.results, [rhs])
    expect("its results", operation.results, [rhs, _FLAG, _COUNT, _NORM])


@rule.register
def _require(op: Require, operation: Operation) -> None:
    expect("its operands", operation.operands, [*operation.results, _FLAG, _NORM])


def _verify_reducer(operation: Operation) -> None:
    """Each region first takes the tensors that the reducer holds."""
    identity, lift, combine, finalize = operation.regions
    shared, state = identity.arguments, identity.results
    expect("the first arguments of lift", lift.arguments[: len(shared)], shared)
    expect("the results of lift", lift.results, state)
    expect("the arguments of combine", combine.arguments, [*shared, *state, *state])
    expect("the results of combine", combine.results, state)
    expect("the arguments of finalize", finalize.arguments, [*shared, *state])


def _kernel_results(kernel: Operation) -> list[tuple[str, Node]]:
    """Checks a kernel's regions against each other. Gives the role and type of each result."""
    start, edge, row, *rest = kernel.regions
    folds, totals = kernel.attributes["folds"], kernel.attributes["totals"]
    states = list(start.results)
    given = [*start.arguments, *states]
    if "prune_below" in kernel.attributes:
        expect("the pruning region's arguments", rest.pop().arguments, given)
    expect("the edge region's arguments", edge.arguments, given)
    expect("the row region's arguments", row.arguments, given)
    expect("the states after an edge", edge.results[: len(states)], states)
    per_edge, per_row = list(edge.results[len(states) :]), list(row.results)
    for fold in folds:
        own = [states.pop(0) for _ in range(fold["states"])]
        if fold["associative"]:
            wide = [views.constant(0, x.shape, reductions.widest(x.dtype)) for x in own]
            merge = rest.pop(0)
            expect("a merge's arguments", merge.arguments, wide * 2)
            expect("a merge's results", merge.results, wide)
    if states or rest or len(kernel.attributes["roles"]) != len(start.arguments):
        raise ValueError("its folds and roles do not match its regions")
    summed = [
        _reduced((per_edge if total["per_edge"] else per_row).pop(), total["axes"])
        for total in reversed(totals)
    ]
    groups = {DST: per_row, EDGE: per_edge, PARAM: summed[::-1]}
    return [(role, node) for role, nodes in groups.items() for node in nodes]


def _reduced(x: Node, axes: Sequence[int]) -> Node:
    return views.constant(0, tuple(int(n) for n in np.delete(x.shape, list(axes))), x.dtype)


def _verify_launch(launch: Operation, kernel: Operation, symbols: Mapping[Any, Operation]) -> None:
    if "rows" in launch.attributes:
        counts = {DST: launch.attributes["rows"]}
    else:
        graph = symbols[launch.attributes["relation"]].attributes
        near, far = (SRC, DST) if launch.attributes["transposed"] else (DST, SRC)
        counts = {near: graph["num_dst"], far: graph["num_src"], EDGE: graph["num_edges"]}
    results = _kernel_results(kernel)
    inputs = list(zip(kernel.attributes["roles"], kernel.regions[0].arguments, strict=True))
    if (len(launch.operands), len(launch.results)) != (len(inputs), len(results)):
        raise ValueError(f"its kernel has {len(inputs)} inputs and {len(results)} results")
    for outer, (role, inner) in zip(
        (*launch.operands, *launch.results), inputs + results, strict=True
    ):
        shape = inner.shape if role == PARAM else (counts[role], *inner.shape)
        # Fusion may take several axes as the rows, and drops reshapes.
        if launch.name != MESSAGE and math.prod(shape) == outer.size:
            shape = outer.shape
        expect(f"a {role} value", [outer], [views.constant(0, shape, inner.dtype)])
