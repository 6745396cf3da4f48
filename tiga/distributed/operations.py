"""The operations that involve other ranks, with their gradients and their routines.

Gradients are those of the sum of all ranks' outputs. Every result is a checkpoint: to compute one
again would take all ranks, and they need not agree on which values they still have.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from tiga.compiler import verifier
from tiga.compiler.ir import Node, Op
from tiga.compiler.mlir import Operation
from tiga.compiler.ops.elementwise import INT64, add, cast, div, where
from tiga.compiler.ops.reductions import Reduce, is_chosen, sum_
from tiga.compiler.ops.views import Concat, checkpoint, constant
from tiga.distributed import collectives
from tiga.distributed.collectives import Route
from tiga.distributed.runtime import DistributedRuntime
from tiga.dtypes import Array, category
from tiga.paging.outputs import Output
from tiga.paging.routines.operations import ROUTINES
from tiga.paging.routines.views import VIEWS, in_reading_order
from tiga.storage.rows import RowSource


@dataclass(frozen=True)
class _Exchange:
    route: Route
    runtime: DistributedRuntime


@dataclass(frozen=True)
class _Reduction:
    reduce: Reduce
    ranks: range
    runtime: DistributedRuntime


class HaloExchange(Op):
    """Rows grouped by the rank that they go to, for rows grouped by the rank they come from."""

    dialect, is_collective = "gf_dist", True

    def __call__(self, x: Node, route: Route, runtime: DistributedRuntime) -> Node:
        shape = (sum(route.receives), *x.shape[1:])
        return checkpoint(Node(self, (x,), shape, x.dtype, _Exchange(route, runtime)))

    def attributes(self, node: Node) -> dict[str, Any]:
        return {"sends": node.attr.route.sends, "receives": node.attr.route.receives}

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        return self(cotangent, node.attr.route.reversed(), node.attr.runtime)

    def run(self, node: Node, inputs: Sequence[RowSource], output: Output) -> None:
        source, sink = in_reading_order(inputs[0]), output.open(in_order=False)
        collectives.all_to_all(node.attr.runtime.team, node.attr.route, source, sink)


class AllReduce(Op):
    dialect, is_collective = "gf_dist", True

    def __call__(self, x: Node, reduce: Reduce, ranks: range, runtime: DistributedRuntime) -> Node:
        if reduce.combine is not add and category(x.dtype) == "c":
            raise TypeError(f"{reduce.name} is not defined for a {x}")
        if reduce.combine is add and category(x.dtype) in "bi":
            x = cast(x, INT64)
        return checkpoint(Node(self, (x,), x.shape, x.dtype, _Reduction(reduce, ranks, runtime)))

    def attributes(self, node: Node) -> dict[str, Any]:
        return {"reduce": node.attr.reduce.name, "ranks": tuple(node.attr.ranks)}

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node:
        ranks, runtime = node.attr.ranks, node.attr.runtime
        total = self(cotangent, sum_, ranks, runtime)
        if node.attr.reduce.combine is add:
            return total
        chosen = is_chosen(node.args[0], node)
        return where(chosen, div(total, self(chosen, sum_, ranks, runtime)), 0)

    def run(self, node: Node, inputs: Sequence[RowSource], output: Output) -> None:
        team, source = node.attr.runtime.team, in_reading_order(inputs[0])
        collectives.all_reduce(team, node.attr.ranks, node.attr.reduce, source, output.open())


@verifier.rule.register
def _verify_exchange(op: HaloExchange, operation: Operation) -> None:
    (x,), counts = operation.operands, operation.attributes
    sent, received = (
        constant(0, (sum(counts[side]), *x.shape[1:]), x.dtype) for side in ("sends", "receives")
    )
    verifier.expect("its operand and its result", [x, *operation.results], [sent, received])


@verifier.rule.register
def _verify_reduction(op: AllReduce, operation: Operation) -> None:
    (x,) = operation.operands
    verifier.expect("its result", operation.results, [x])


class Stacked(RowSource):
    """The rows of one source and then those of another, read where they are."""

    def __init__(self, first: RowSource, second: RowSource) -> None:
        self._first, self._second = first, second
        self.shape, self.dtype = (first.shape[0] + second.shape[0], *first.shape[1:]), first.dtype
        self.read_scratch = max(first.read_scratch, second.read_scratch)
        self.grain = max(first.grain, second.grain)

    def read(self, start: int, out: Array) -> None:
        flat, seam = out.reshape(-1, copy=False), self._first.size
        count = min(max(seam - start, 0), flat.size)
        if count:
            self._first.read(start, flat[:count])
        if count < flat.size:
            self._second.read(start + count - seam, flat[count:])


def _stacked(node: Node, parts: Sequence[RowSource]) -> RowSource:
    owned, ghosts = map(in_reading_order, parts)
    return Stacked(owned, ghosts) if ghosts.shape[0] else owned


halo_exchange = HaloExchange("halo_exchange")
all_reduce = AllReduce("all_reduce")
append_ghosts = Concat("append_ghosts")  # unlike `concat`, it does not store the owned rows again

ROUTINES.update({halo_exchange: halo_exchange.run, all_reduce: all_reduce.run})
VIEWS[append_ghosts] = _stacked
