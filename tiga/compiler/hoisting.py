"""Moving the matrix products of an edge function to the nodes, of which there are far fewer.

    cat[dst.x, src.x - dst.x] @ W   becomes   dst.x @ W[:d] + (src.x @ W[d:] - dst.x @ W[d:])
    a row's sum of (h @ W + b)      becomes   (its sum of h) @ W + (its count) * b

Both work on traced values, before a kernel is made of them. `Costs` decides which products move.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import reduce

from tiga.compiler.ir import ARGUMENT, TRACED_ROWS, Node, Nodes, ordered, row_axes, substitute
from tiga.compiler.kernel import DST, EDGE, SRC, Fold, Kernel
from tiga.compiler.message import Counts, Traversal, message
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops.elementwise import BOOL, FLOAT32, FLOAT64, INT64, add, cast, div, mul, sub
from tiga.compiler.ops.indexing import gather
from tiga.compiler.ops.lookups import Guard
from tiga.compiler.ops.reductions import matmul, sum_
from tiga.compiler.ops.views import (
    broadcast,
    checkpoint,
    concat,
    constant,
    detach,
    extend,
    reshape,
    slice_,
)
from tiga.compiler.rowwise import each_row, placeholder

_LEAST_SAVING = 64  # multiply-adds for each edge
_TERMS_PER_BYTE = 4  # multiply-adds that take as long as one more byte in a gathered row
_TRANSPOSE_BYTES = 8  # for each edge
_DEEPEST_SEARCH = 14  # linear operations between a product and the sum
_MOST_SUMS = 8  # that one sum may become

OnRows = Callable[[Sequence[Node], Mapping[Node, Node], int], Nodes]
"""Traced expressions as tensors, given the values of their placeholders and their length."""


def has_products(roots: Sequence[Node]) -> bool:
    return any(map(_is_product, _traced(roots)))


def _traced(roots: Sequence[Node]) -> list[Node]:
    return [node for node in ordered(roots, lambda node: not node.traced) if node.traced]


def _is_product(node: Node) -> bool:
    """Not in a narrower type, where each part of a split product would be rounded."""
    return node.op is matmul and node.traced and node.dtype in (FLOAT32, FLOAT64) and node.size > 0


class _Roles(dict[Node, frozenset[str]]):
    """What traced values depend on. One that may raise, or is random, counts as an edge's own."""

    def __missing__(self, root: Node) -> frozenset[str]:
        for node in ordered([root], lambda node: node in self or not node.traced):
            if not node.traced:
                self[node] = frozenset()
            elif node.op is ARGUMENT:
                self[node] = frozenset([node.attr])
            elif node.op in (each_row, gather) or isinstance(node.op, Guard):
                self[node] = frozenset([EDGE])
            elif node not in self:
                self[node] = frozenset().union(*(self[arg] for arg in node.args))
        return self[root]


class Costs:
    """Which products are cheaper on the nodes, and store at most `room` bytes there."""

    def __init__(self, counts: Counts, room: int) -> None:
        self._counts, self._room, self.roles = counts, room, _Roles()

    def pays(self, matrix: Node, role: str, wider: int) -> bool:
        """Whether to multiply on the nodes of `role`, if their rows become so many bytes wider."""
        edges, nodes = self._counts.num_edges, getattr(self._counts, f"num_{role}")
        stored = nodes * sum(matrix.shape) * matrix.dtype.itemsize
        if role == SRC and matrix.requires_grad:  # on the edges, its gradient takes no transpose
            stored += edges * _TRANSPOSE_BYTES
        if stored > self._room:
            return False
        saved = matrix.size * (edges - nodes * matrix.dtype.itemsize // FLOAT32.itemsize)
        return bool(saved >= edges * (_LEAST_SAVING + _TERMS_PER_BYTE * max(wider, 0)) > 0)

    def endpoint_of(self, node: Node) -> str | None:
        """If it is a product of one endpoint alone, and pays there: which."""
        if not _is_product(node) or self.roles[node] not in ({SRC}, {DST}):
            return None
        (role,), (x, matrix) = self.roles[node], node.args
        given = x.args[0] if x.op is cast else x
        wider = (node.nbytes - given.nbytes) // TRACED_ROWS
        return role if self.pays(matrix, role, wider) else None


# Products of one endpoint.


def with_products_on_nodes(
    roots: Sequence[Node],
    fields: dict[Node, Node],
    traversal: Traversal,
    costs: Costs,
    on_rows: OnRows,
) -> Nodes:
    """`roots`, reading their products of one endpoint from new fields, which `fields` gains."""
    roots = _with_split_products(roots, costs)
    reached = ordered(roots, lambda node: not node.traced or bool(costs.endpoint_of(node)))
    ends = {node: role for node in reached if (role := costs.endpoint_of(node))}
    equal: dict[Node, list[Node]] = defaultdict(list)
    for product, same in zip(ends, _without_roles(list(ends), fields), strict=True):
        equal[same].append(product)
    degrees = {role: _degrees(traversal, role) for role in (SRC, DST)}
    new = {}
    for same, products in equal.items():
        its_degrees = [degrees[role] for role in sorted({ends[each] for each in products})]
        values, traced = dict(fields), same
        if same.requires_grad:
            is_used = placeholder((), BOOL, DST)
            values[is_used] = ew.ne(reduce(add, its_degrees), 0)
            traced = _masked(same, is_used)
        # It is kept: multiplied again, in other blocks, it might not be what a `max` chose.
        outer = checkpoint(on_rows([traced], values, its_degrees[0].shape[0])[0])
        for each in products:
            new[each] = placeholder(each.shape[1:], each.dtype, ends[each], outer.requires_grad)
            fields[new[each]] = outer
    return substitute(roots, new)


def _with_split_products(roots: Sequence[Node], costs: Costs) -> Nodes:
    new: dict[Node, Node] = {}
    for node in _traced(roots):
        args = tuple(new.get(arg, arg) for arg in node.args)
        split = _is_product(node) and len(costs.roles[node]) > 1 and _split(args[0], args[1], costs)
        new[node] = split or (node if args == node.args else node.with_args(args))
    return tuple(new.get(root, root) for root in roots)


def _split(x: Node, matrix: Node, costs: Costs) -> Node | None:
    """`x @ matrix` as a sum, if some of its terms pay on the nodes."""
    groups: dict[Hashable, list[tuple[Node, Node]]] = defaultdict(list)
    for part, rows in _parts(x, matrix):
        roles = costs.roles[part]
        groups[roles if len(roles) == 1 else part].append((part, rows))
    terms, left = list[Node](), list[tuple[Node, Node]]()
    for group in groups.values():
        if term := _from_endpoints(_joined(group), costs):
            terms.append(term)
        else:
            left += group
    return reduce(add, [*terms, _joined(left)] if left else terms) if terms else None


def _parts(x: Node, matrix: Node) -> Iterator[tuple[Node, Node]]:
    """What `x` was joined from, each part with the rows of the matrix that it meets."""
    if x.op is not concat:
        yield x, matrix
        return
    start = 0
    for part in x.args:
        if length := part.shape[1]:
            yield from _parts(part, slice_(matrix, 0, range(start, start + length)))
            start += length


def _joined(parts: Sequence[tuple[Node, Node]]) -> Node:
    vectors, matrices = zip(*parts, strict=True)
    return matmul(concat(vectors, 1), concat(matrices, 0))


def _from_endpoints(product: Node, costs: Costs) -> Node | None:
    """The product in terms of those that pay on the nodes, if it can be had so."""
    if costs.endpoint_of(product):
        return product
    x, matrix = product.args
    # `src.x - dst.x` may be far smaller than either. Their products keep its digits only in a wider
    # type, as do the sums in their gradients. There is none for float64, which stays on the edges.
    if x.op in (add, sub) and x.dtype == FLOAT32:
        wide = cast(matrix, FLOAT64)
        left, right = (matmul(cast(each, FLOAT64), wide) for each in x.args)
        if costs.endpoint_of(left) and costs.endpoint_of(right):
            return cast((add if x.op is add else sub)(left, right), FLOAT32)
    return None


def _without_roles(roots: Sequence[Node], fields: Mapping[Node, Node]) -> Nodes:
    """`roots`, with one node for those that differ only in the endpoint that they read."""
    first, same = dict[Hashable, Node](), dict[Node, Node]()
    for node in _traced(roots):
        args = tuple(same.get(arg, arg) for arg in node.args)
        key = fields.get(node) or (node.op, node.shape, node.dtype, node.attr, args)
        same[node] = first.setdefault(key, node.with_args(args) if args else node)
    return tuple(same[root] for root in roots)


def _degrees(traversal: Traversal, role: str) -> Node:
    counting = Kernel((), folds=(Fold.of(sum_, constant(1, (), INT64)),))
    return message(counting, {}, traversal._replace(transposed=role == SRC))[0]


def _masked(root: Node, is_used: Node) -> Node:
    """`root`, such that the other rows add nothing to any gradient.

    A node without edges may hold anything. Its cotangent is zero, but zero times NaN is NaN.
    """

    def mask(x: Node) -> Node:
        rows = x.shape[: row_axes(x.shape, TRACED_ROWS)]
        return ew.where(extend(reshape(is_used, rows), x.ndim), x, 0)

    new: dict[Node, Node] = {}
    for node in _traced([root]):
        args = [new.get(arg, arg) for arg in node.args]
        if node.op is matmul:
            product = matmul(mask(args[0]), args[1])
            new[node] = product if node is root else mask(product)
        elif args:
            are_given = (x.requires_grad and (x.op is ARGUMENT or not x.traced) for x in node.args)
            pairs = zip(args, are_given, strict=True)
            new[node] = node.with_args(tuple(mask(x) if is_given else x for x, is_given in pairs))
    return new[root]


# Products that a sum can come before.


@dataclass(frozen=True)
class Summed:
    """A row's sum of a message: `finish` makes it of the row's sums of the `terms`, in turn."""

    terms: list[Node]
    finish: Callable[[Iterator[Node]], Node] = next

    def then(self, function: Callable[[Node], Node]) -> Summed:
        return Summed(self.terms, lambda sums: function(self.finish(sums)))


Scale = Callable[[Node], Node]
"""Applies to a value the factors of an edge that lie between it and the sum."""


def summed_first(value: Node, costs: Costs) -> Summed:
    """The sum of `value`, with the products that it is linear in moved behind that sum.

    The new sums are in double precision: they may overflow or cancel where the message does not.
    """
    linear = _Linear(costs).moved(value, lambda x: x, _DEEPEST_SEARCH)
    if linear is None:
        return Summed([value])

    def finish(sums: Iterator[Node]) -> Node:  # an empty row gives zero, whatever the weights are
        return ew.where(ew.eq(next(sums), 0), 0, cast(linear.finish(sums), value.dtype))

    return Summed([constant(1, (TRACED_ROWS, 1), INT64), *linear.terms], finish)


@dataclass(frozen=True)
class _Linear:
    """Follows a message back through linear operations, to its products."""

    costs: Costs
    shared: Callable[[Node], Node] = lambda x: x  # is applied to matrices, biases and their like

    def moved(self, x: Node, scale: Scale, depth: int) -> Summed | None:
        """The sum of `scale(x)`, if a product moves behind it."""
        if not x.traced or x.ndim != 2 or not depth:
            return None
        if _is_product(x) and self._pays(x):
            vectors, matrix = x.args
            inner = self.moved(vectors, scale, depth - 1) or self._as_it_is(vectors, scale)
            return inner.then(lambda total: matmul(total, self.shared(matrix)))
        if x.op is detach:  # the factors in `scale` come after it, and keep their gradients
            detached = replace(self, shared=detach)
            return detached.moved(x.args[0], lambda y: scale(detach(y)), depth - 1)
        if x.op in (add, sub):
            return self._of_both(x, scale, depth - 1)
        if x.op in (mul, div):
            op, orders = (mul, [x.args, x.args[::-1]]) if x.op is mul else (div, [x.args])
            found = (self._with_factor(op, a, b, scale, depth - 1) for a, b in orders)
            return next(filter(None, found), None)
        return None

    def _pays(self, product: Node) -> bool:
        x, matrix = product.args
        wider = (x.size * FLOAT64.itemsize - product.nbytes) // TRACED_ROWS
        is_cheaper = self.costs.pays(cast(matrix, FLOAT64), DST, wider)
        return is_cheaper and not self.costs.endpoint_of(product)

    def _of_both(self, x: Node, scale: Scale, depth: int) -> Summed | None:
        found = [self.moved(each, scale, depth) for each in x.args]
        if not any(found):
            return None
        pairs = zip(found, x.args, strict=True)
        left, right = (its or self._as_it_is(arg, scale) for its, arg in pairs)
        op, terms = add if x.op is add else sub, left.terms + right.terms
        both = Summed(terms, lambda sums: op(left.finish(sums), right.finish(sums)))
        return both if len(terms) <= _MOST_SUMS else None

    def _with_factor(
        self, op: ew.Elementwise, x: Node, factor: Node, scale: Scale, depth: int
    ) -> Summed | None:
        if factor.op is constant:
            return self.moved(x, lambda y: scale(op(y, factor.attr)), depth)
        if _is_shared(factor):
            inner = self.moved(x, scale, depth)
            return inner and inner.then(lambda total: op(total, self.shared(factor)))
        if factor.op is broadcast and factor.args[0].shape[1] == 1:  # one number for each edge
            return self.moved(x, lambda y: scale(op(y, factor.args[0])), depth)
        return None

    def _as_it_is(self, x: Node, scale: Scale) -> Summed:
        """The sum of `scale(x)`, in double precision."""
        if not _is_shared(x):
            return Summed([scale(cast(x, FLOAT64))])
        factors = Summed([scale(constant(1, (TRACED_ROWS, 1), FLOAT64))])
        return factors.then(lambda total: mul(total, self.shared(x)))


def _is_shared(x: Node) -> bool:
    """Whether it is one row for all edges, such as a bias."""
    return x.op is broadcast and not x.traced and x.args[0].shape[0] == 1
