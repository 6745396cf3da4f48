"""From a reducer's functions to the folds of a kernel."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from tiga.compiler.ir import TRACED_ROWS, Node, Nodes, argument, ordered, substitute
from tiga.compiler.kernel import DST, STATE, Fold, Merge
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import FLOAT32, Operand
from tiga.compiler.ops.reductions import Reduce, sum_
from tiga.compiler.ops.views import full_like
from tiga.compiler.rowwise import Rowwise, placeholder
from tiga.dtypes import HALVES, NumpyDType, category, finfo
from tiga.tensors.operands import parts_of
from tiga.tensors.tensor import as_operand, wrap

Packer = Callable[[Sequence[Any]], Any]

_SHAPE_ROUNDS = 4  # for a state's shapes and dtypes to stop growing under `combine`


class Algebra(Protocol):
    """What tracing needs to know of a reducer."""

    associative: bool
    commutative: bool
    deterministic: bool
    _plain_parts: tuple[Reduce, ...]  # of a state whose parts are plain sums, minima or maxima
    _is_softmax: bool

    @property
    def name(self) -> str: ...
    def identity(self) -> Any: ...
    def lift(self, *messages: Any) -> Any: ...
    def combine(self, left: Any, right: Any) -> Any: ...
    def finalize(self, state: Any) -> Any: ...


def packer(state: Any) -> Packer:
    """Turns a list of parts into a state of this one's kind: a value, or a tuple, named or not."""
    if not isinstance(state, tuple | list):
        return operator.itemgetter(0)
    return getattr(state, "_make", tuple)


@dataclass
class Lifted:
    """The state that a reducer makes of one edge's messages."""

    reducer: Algebra
    parts: list[Operand]
    packed: Packer  # makes a state of that kind from any parts
    first_message: Node
    reductions: tuple[Reduce, ...]  # of the parts, if those are plain sums, minima or maxima
    counts_ties: bool = False  # each minimum or maximum is followed by a further state

    @classmethod
    def of(cls, reducer: Algebra, messages: Sequence[Node]) -> Lifted:
        widened = [
            ew.cast(each, FLOAT32) if each.dtype.char in HALVES else each for each in messages
        ]
        state = reducer.lift(*map(wrap, widened))
        parts = list(map(as_operand, parts_of(state)))
        return cls(reducer, parts, packer(state), widened[0], reducer._plain_parts)

    @property
    def nodes(self) -> list[Node]:
        return [part for part in self.parts if isinstance(part, Node)]

    def folds(self, region: Rowwise, rows: int) -> tuple[Fold, ...]:
        if self.reductions:
            return tuple(map(self._plain_fold, self.reductions, region.translate(self.nodes)))
        return (_general_fold(self, region, rows),)

    def _plain_fold(self, reduce: Reduce, message: Node) -> Fold:
        is_counted = self.counts_ties and reduce is not sum_
        return (Fold.counting_ties if is_counted else Fold.of)(reduce, message)


def _general_fold(of: Lifted, region: Rowwise, rows: int) -> Fold:
    reducer, lifted, packed = of.reducer, of.parts, of.packed
    identity = [as_operand(part) for part in parts_of(reducer.identity())]
    _check_arity(reducer, "identity", identity, lifted)
    if reducer.associative and any(map(_is_learned, identity)):
        raise TypeError(
            f"the identity of {reducer.name} requires a gradient, but an associative reducer "
            "starts each block of edges from it; set associative = False"
        )
    # A number, such as a count of 1, stands for that number at each element of the message.
    like = next((x for x in lifted if isinstance(x, Node) and x.traced), of.first_message)
    forms = [_form(part, start, like) for part, start in zip(lifted, identity, strict=True)]
    is_learned = any(map(_is_learned, [*lifted, *identity]))
    for _ in range(_SHAPE_ROUNDS):
        left, right = (
            [placeholder(shape[1:], dtype, STATE, is_learned) for shape, dtype in forms]
            for _ in "lr"
        )
        sides = [packed([wrap(part) for part in side]) for side in (left, right)]
        combined = [as_operand(part) for part in parts_of(reducer.combine(*sides))]
        _check_arity(reducer, "combine", combined, lifted)
        grown = [_form(new, old, old) for new, old in zip(combined, left, strict=True)]
        if grown == forms:
            break
        forms = grown
    else:
        raise TypeError(f"combine() of {reducer.name} keeps changing the shape of the state")

    def per_row(parts: Sequence[Operand]) -> Nodes:
        return region.translate(ew.conform(x, *form) for x, form in zip(parts, forms, strict=True))

    state, other = (
        tuple(argument(x.shape[1:], x.dtype, STATE) for x in side) for side in (left, right)
    )
    for traced, inner in zip(left + right, state + other, strict=True):
        region.bind(traced, inner)
    merged, sent = per_row(combined), per_row(lifted)
    step = substitute(merged, dict(zip(other, sent, strict=True)))
    is_closed = set(region.inputs.values()).isdisjoint(ordered(merged))
    merge = Merge.widened(state, other, merged) if reducer.associative and is_closed else None
    initial = list(per_row(identity))
    for index, (part, like) in enumerate(zip(identity, state, strict=True)):
        if _is_learned(part):  # each row gets a copy, whose gradient is where the scan ends
            copies = ew.conform(part, (rows, *like.shape), like.dtype)
            initial[index] = region.inputs[copies, DST] = argument(like.shape, like.dtype, DST)
    if reducer._is_softmax:
        # A finite start, so that masking scores with -inf never computes inf - inf.
        initial[0] = full_like(state[0], float(finfo(state[0].dtype).min))
        return Fold("softmax", state, tuple(initial), step, sent[::2], merge, commutative=True)
    return Fold("scan", state, tuple(initial), step, (), merge, bool(reducer.commutative))


def _is_learned(part: Operand) -> bool:
    return isinstance(part, Node) and part.requires_grad


def _form(value: Operand, start: Operand, like: Node) -> tuple[tuple[int, ...], NumpyDType]:
    """The shape and dtype of a part of the state."""
    has_rows = isinstance(value, Node) and value.shape[:1] == (TRACED_ROWS,)
    shape = ew.common_shape(
        "the reducer's state", [value, start] if has_rows else [value, start, like]
    )
    dtype = ew.common_dtype([value, start])
    if not isinstance(value, Node) and category(dtype) == category(like.dtype) == "f":
        dtype = ew.common_dtype([like, start])
    return shape, dtype


def _check_arity(
    reducer: Algebra, method: str, parts: Sequence[object], lifted: Sequence[object]
) -> None:
    if len(parts) != len(lifted):
        raise TypeError(
            f"{method}() of {reducer.name} gives a state of {len(parts)} values, "
            f"but lift() gives {len(lifted)}"
        )
