"""A reducer by itself as MLIR: its four functions, each traced into a region."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tiga.compiler import mlir, printing, verifier
from tiga.compiler.ir import TRACED_ROWS, Node, Nodes, argument
from tiga.compiler.kernel import EDGE, STATE
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.reductions import accumulator
from tiga.compiler.rowwise import placeholder, traced_region
from tiga.dtypes import NumpyDType, category
from tiga.messages.folding import Algebra, Lifted
from tiga.tensors.operands import parts_of
from tiga.tensors.tensor import Tensor, as_node, as_operand, wrap
from tiga.tensors.tracing import Trace


def reducer_text(reducer: Algebra, dtypes: Sequence[NumpyDType], symbol: str) -> str:
    region = traced_region()

    def stand_ins(arguments: Sequence[Node]) -> list[Tensor]:
        traced = [placeholder(x.shape, x.dtype, x.attr) for x in arguments]
        for outer, inner in zip(traced, arguments, strict=True):
            region.bind(outer, inner)
        return [wrap(each) for each in traced]

    def as_state(value: Any) -> Nodes:
        return region.translate(
            ew.conform(as_operand(part), (TRACED_ROWS, *like.shape), like.dtype)
            for part, like in zip(parts_of(value), left, strict=True)
        )

    with Trace().running(f"the reducer {reducer.name}", rows=1):
        messages = [argument((), dtype, EDGE) for dtype in dtypes]
        sent = [each.node for each in stand_ins(messages)]
        lifted = Lifted.of(reducer, sent)
        folds, packed = lifted.folds(region, 1), lifted.packed
        left = [state for fold in folds for state in fold.state]
        right = [argument(x.shape, x.dtype, STATE) for x in left]
        before, after = packed(stand_ins(left)), packed(stand_ins(right))
        wide = [ew.cast(x, accumulator(x.dtype)) if category(x.dtype) == "f" else x for x in sent]
        finished = [as_node(part) for part in parts_of(reducer.finalize(before))]
        bodies = [
            ([], [node for fold in folds for node in fold.initial]),
            (messages, as_state(reducer.lift(*map(wrap, wide)))),
            (left + right, as_state(reducer.combine(before, after))),
            (left, region.translate(map(_for_each_row, finished))),
        ]
    shared = list(region.inputs.values())  # the tensors that the reducer itself holds
    attributes = {
        "sym_name": symbol,
        "associative": bool(reducer.associative),
        "commutative": bool(reducer.commutative),
        "deterministic": bool(reducer.deterministic),
    }
    regions = [printing.block([*shared, *given], results) for given, results in bodies]
    module = [mlir.Operation(mlir.REDUCER, (), (), attributes, regions)]
    verifier.verify(module)
    return mlir.text(module)


def _for_each_row(x: Node) -> Node:
    return x if x.shape else ew.conform(x, (TRACED_ROWS,), x.dtype)
