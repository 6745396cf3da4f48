"""Message passing as one operation, whose gradient is more of the same operation."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Any, NamedTuple, Protocol

from tiga.compiler.autodiff import backpropagate
from tiga.compiler.ir import (
    RESULT,
    Bundle,
    Node,
    Nodes,
    argument,
    argument_like,
    ordered,
    substitute,
)
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, STATE, Fold, Kernel, Total
from tiga.compiler.ops.elementwise import (
    FLOAT64,
    INT64,
    add,
    cast,
    div,
    eq,
    exp,
    maximum,
    mul,
    neg,
    sub,
    where,
)
from tiga.compiler.ops.reductions import accumulator, cumsum, is_chosen, sum_, widest
from tiga.compiler.ops.views import detach, extend, full_like, pad, reshape, slice_
from tiga.dtypes import CPU, Device, NumpyDType, Shape, category


class Topology(Protocol):
    """What the compiler needs to know of a relation."""

    @property
    def num_src(self) -> int: ...
    @property
    def num_dst(self) -> int: ...
    @property
    def num_edges(self) -> int: ...


class Counts(NamedTuple):
    """A topology that holds no data."""

    num_src: int
    num_dst: int
    num_edges: int

    @classmethod
    def of(cls, relation: Topology) -> Counts:
        return cls(relation.num_src, relation.num_dst, relation.num_edges)


class Traversal(NamedTuple):
    """The edges that a kernel runs over. Edge values are always in `relation`'s own order."""

    relation: Topology
    transposed: bool = False
    deterministic: bool = False
    paging: Any = None  # the call's paging options, for the executor
    device: Device = CPU

    @property
    def rows(self) -> int:
        return self.relation.num_src if self.transposed else self.relation.num_dst

    def over(self, relation: Topology, paging: Any) -> Traversal:
        return Traversal(relation, self.transposed, self.deterministic, paging, self.device)


@dataclass(frozen=True, eq=False)
class Pass:
    """The attribute of a message node. The kernel's row outputs are exactly its states."""

    kernel: Kernel
    traversal: Traversal
    observer: Any = None  # is told how the pass ran


def result(node: Node, index: int) -> Node:
    return Node(RESULT, (node,), *message.forms(node)[index], index)


class Message(Bundle):
    dialect = "gf"

    def __call__(
        self,
        kernel: Kernel,
        values: Mapping[Node, Node],
        traversal: Traversal,
        observer: Any = None,
    ) -> Nodes:
        """The kernel's results. `values` has a tensor for each argument that it may read."""
        kernel, args = self.closed(kernel, values)
        return self.of(Pass(kernel, traversal, observer), args)

    def closed(self, kernel: Kernel, values: Mapping[Node, Node]) -> tuple[Kernel, list[Node]]:
        """The kernel as a `Pass` has it, and the values that it reads."""
        inputs = tuple(filter(kernel.used.__contains__, values))
        kernel = replace(kernel, inputs=inputs, row_outputs=kernel.states)
        return kernel.interned(), [values[x] for x in inputs]

    def of(self, attr: Pass, args: Sequence[Node]) -> Nodes:
        return self.results(Node(self, tuple(args), (), FLOAT64, attr, attr.traversal.device))

    def forms(self, node: Node) -> list[tuple[Shape, NumpyDType]]:
        kernel, traversal = node.attr.kernel, node.attr.traversal
        lengths: list[Shape] = [(traversal.rows,)] * len(kernel.row_outputs)
        lengths += [(traversal.relation.num_edges,)] * len(kernel.edge_outputs)
        lengths += [()] * len(kernel.totals)
        return [(n + x.shape, x.dtype) for n, x in zip(lengths, kernel.results, strict=True)]

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        """They are worked out once for a kernel, over stand-ins for its graph and its values."""
        kernel, traversal, observer = node.attr.kernel, node.attr.traversal, node.attr.observer
        bare = traversal.over(Counts.of(traversal.relation), paging=None)
        given, inner, found = _gradient_template(kernel, bare, tuple(cotangents), tuple(wanted))
        real = dict(zip(given, (node, *node.args, *cotangents.values()), strict=True))
        for each in inner:
            args, attr = tuple(map(real.__getitem__, each.args)), each.attr
            if each.op is self:
                way = attr.traversal.over(traversal.relation, traversal.paging)
                attr = Pass(attr.kernel, way, observer and observer.backward)
            real[each] = Node(each.op, args, each.shape, each.dtype, attr, each.device)
        return {index: real[gradient] for index, gradient in found.items()}


message = Message("message")


@lru_cache(maxsize=512)
def _gradient_template(
    kernel: Kernel, traversal: Traversal, seeded: tuple[int, ...], wanted: tuple[int, ...]
) -> tuple[Nodes, list[Node], dict[int, Node]]:
    """Stand-ins for a node, its arguments and cotangents; what is built on them; the gradients."""
    counts = traversal.relation
    columns = counts.num_dst if traversal.transposed else counts.num_src
    leading = {DST: (traversal.rows,), SRC: (columns,), EDGE: (counts.num_edges,), PARAM: ()}
    args = tuple(argument(leading[x.attr] + x.shape, x.dtype, x.attr) for x in kernel.inputs)
    node = Node(message, args, (), FLOAT64, Pass(kernel, traversal), traversal.device)
    seeds = {index: argument_like(result(node, index)) for index in seeded}
    found, given = _Backward(node, seeds).gradients(wanted), (node, *args, *seeds.values())
    return given, [x for x in ordered(found.values(), given.__contains__) if x not in given], found


class _Backward:
    """Builds the passes that carry a message node's cotangents back to its arguments."""

    def __init__(self, node: Node, cotangents: Mapping[int, Node]) -> None:
        self.node, self.cotangents = node, cotangents
        self.kernel: Kernel = node.attr.kernel
        self.traversal: Traversal = node.attr.traversal
        self.values = dict(zip(self.kernel.inputs, node.args, strict=True))

    def gradients(self, wanted: Sequence[int]) -> dict[int, Node]:
        kernel, states = self.kernel, len(self.kernel.states)
        seeds = [
            (
                kernel.results[i],
                self._read(g, EDGE if i < states + len(kernel.edge_outputs) else PARAM),
            )
            for i, g in self.cotangents.items()
            if i >= states
        ]
        if any(fold.kind == "scan" for fold in kernel.folds):
            return self._by_scan(seeds, wanted)
        for fold in kernel.folds:
            seeds += self._message_cotangents(fold, kernel.states.index(fold.state[0]))
        found = backpropagate(seeds, [kernel.inputs[index] for index in wanted])
        return self._collect({i: g for i, g in zip(wanted, found, strict=True) if g is not None})

    def _read(self, value: Node, role: str) -> Node:
        inner = argument(value.shape if role == PARAM else value.shape[1:], value.dtype, role)
        self.values[inner] = value
        return inner

    def _message_cotangents(self, fold: Fold, first: int) -> list[tuple[Node, Node]]:
        """Seeds that need only the edge itself and its row's final state."""
        given = [self.cotangents.get(first + index) for index in range(len(fold.state))]
        if not any(given):
            return []
        summands: Sequence[Node | None] = fold.messages
        if fold.kind != "sum":
            extreme = self._read(detach(result(self.node, first)), DST)
        if fold.kind == "softmax":
            # The result does not depend on the shift, so the row's maximum counts as a constant.
            score, value = fold.messages
            weight = exp(sub(score, extreme))
            summands = None, weight, mul(extend(weight, value.ndim), value)
            given = [None, *self._softmax_cotangents(first, *given[1:])]
        elif fold.kind != "sum":
            chosen = is_chosen(fold.messages[0], extreme)
            given = [div(self.cotangents[first], maximum(self._ties(fold, first, chosen), 1))]
            summands = [where(chosen, fold.messages[0], 0)]
        return [(x, self._read(g, DST)) for x, g in zip(summands, given, strict=True) if x and g]

    def _ties(self, fold: Fold, first: int, chosen: Node) -> Node:
        """How many edges share each extreme. It takes a pass, unless the fold has counted them."""
        if len(fold.state) > 1:
            return detach(result(self.node, first + 1))
        counting = Kernel((), folds=(Fold.of(sum_, cast(chosen, INT64)),))
        return message(counting, self.values, self.traversal)[0]

    def _softmax_cotangents(
        self, first: int, of_weights: Node | None, of_mean: Node | None
    ) -> tuple[Node | None, Node | None]:
        """Those of the sums of weights and of weighted values, whose ratio is the state's mean."""
        if of_mean is None:
            return of_weights, None
        weights, mean = (result(self.node, first + index) for index in (1, 2))
        divisor = extend(where(eq(weights, 0), 1, weights), mean.ndim)
        of_values = div(of_mean, divisor)
        features = [axis for axis in range(mean.ndim) if divisor.shape[axis] == 1]
        by_mean = neg(reshape(sum_(mul(of_values, mean), features), weights.shape))
        return (add(of_weights, by_mean) if of_weights else by_mean), of_values

    def _collect(self, per_edge: dict[int, Node]) -> dict[int, Node]:
        """Sum each edge's gradients into its row and its column: two passes at the most."""
        roles = {index: self.kernel.inputs[index].attr for index in per_edge}
        # Edge gradients come from the pass that takes the edges in their own order.
        across = {SRC, EDGE} if self.traversal.transposed else {SRC}
        if set(roles.values()) <= across | {PARAM} and across & set(roles.values()):
            across.add(PARAM)
        here = {i: g for i, g in per_edge.items() if roles[i] not in across}
        there = {i: g for i, g in per_edge.items() if roles[i] in across}
        return self._run(here, Kernel(()))[0] | self._run(there, Kernel(()), swap=True)[0]

    def _run(
        self, per_edge: dict[int, Node], base: Kernel, swap: bool = False
    ) -> tuple[dict[int, Node], Nodes]:
        """One pass that delivers the gradients by their roles, and the final states of `base`.

        Gradients for the far endpoint come back as edge values.
        """
        roles = {index: self.kernel.inputs[index].attr for index in per_edge}
        folded = {SRC if swap else DST} | ({PARAM} if self.traversal.deterministic else set())
        rows = [i for i in per_edge if roles[i] in folded]
        totals = [i for i in per_edge if i not in rows and roles[i] == PARAM]
        edges = [i for i in per_edge if i not in rows and i not in totals]
        sums = [Fold.of(sum_, cast(per_edge[i], accumulator(per_edge[i].dtype))) for i in rows]
        kernel = replace(
            base,
            inputs=tuple(self.values),
            launch_sizes=self.kernel.launch_sizes,
            folds=(*base.folds, *sums),
            edge_outputs=tuple(per_edge[i] for i in edges),
            totals=tuple(Total(sum_, per_edge[i], per_edge=True) for i in totals),
        )
        if not kernel.has_edges:
            return {}, ()
        traversal = self.traversal
        if swap:
            kernel = kernel.renamed({SRC: DST, DST: SRC})
            traversal = traversal._replace(transposed=not traversal.transposed)
        values = dict(zip(kernel.inputs, self.values.values(), strict=True))
        results = message(kernel, values, traversal)
        found = dict(zip(rows + edges + totals, results[len(base.states) :], strict=True))
        for index in rows:
            summed = _sum_in_order(found[index]) if roles[index] == PARAM else found[index]
            found[index] = cast(summed, per_edge[index].dtype)
        return found, results[: len(base.states)]

    def _by_scan(self, seeds: list[tuple[Node, Node]], wanted: Sequence[int]) -> dict[int, Node]:
        """For any reducer: save the state before each edge, then walk each row the other way."""
        kernel = self.kernel
        steps = [step for fold in kernel.folds for step in fold.step]
        initial = [node for fold in kernel.folds for node in fold.initial]
        moving = [i for i, state in enumerate(kernel.states) if category(state.dtype) in "fc"]
        carried = [argument(steps[i].shape, steps[i].dtype, STATE) for i in moving]
        found = backpropagate(
            [*seeds, *((steps[i], c) for i, c in zip(moving, carried, strict=True))],
            [*(kernel.states[i] for i in moving), *(kernel.inputs[i] for i in wanted)],
        )
        zeros = [full_like(x, 0) for x in (*carried, *(kernel.inputs[i] for i in wanted))]
        terms = self._with_saved_states([g or zero for g, zero in zip(found, zeros, strict=True)])
        starts = [
            self._read(self.cotangents[i], DST) if i in self.cotangents else zero
            for i, zero in zip(moving, zeros, strict=False)
        ]
        walk = Fold("scan", tuple(carried), tuple(starts), terms[: len(moving)])
        per_edge = {
            index: term
            for index, term, g in zip(
                wanted, terms[len(moving) :], found[len(moving) :], strict=True
            )
            if g is not None
        }
        gradients, finals = self._run(
            per_edge, Kernel((), folds=(walk,), reverse=not kernel.reverse)
        )
        far = {i: self._read(g, EDGE) for i, g in gradients.items() if kernel.inputs[i].attr == SRC}
        gradients |= self._run(far, Kernel(()), swap=True)[0]
        for i, final in zip(moving, finals, strict=True):
            if initial[i] in kernel.inputs and (index := kernel.inputs.index(initial[i])) in wanted:
                gradients[index] = add(gradients[index], final) if index in gradients else final
        return gradients

    def _with_saved_states(self, terms: Sequence[Node]) -> Nodes:
        """`terms`, reading the forward states from edge values that one more pass writes."""
        reached = set(ordered(terms))
        needed = tuple(state for state in self.kernel.states if state in reached)
        if not needed:
            return tuple(terms)
        one_by_one = tuple(replace(fold, merge=None, kind="scan") for fold in self.kernel.folds)
        scan = replace(self.kernel, folds=one_by_one, edge_outputs=needed, totals=())
        saved = message(scan, self.values, self.traversal)[len(scan.states) :]
        return substitute(
            terms, {s: self._read(x, EDGE) for s, x in zip(needed, saved, strict=True)}
        )


def _sum_in_order(rows: Node) -> Node:
    """A sum over the first axis whose bits depend on neither pages nor threads."""
    running = cumsum(pad(cast(rows, widest(rows.dtype)), 0, 1, 0), 0)
    return reshape(slice_(running, 0, range(rows.shape[0], rows.shape[0] + 1)), rows.shape[1:])
