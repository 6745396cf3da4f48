"""The IR: a graph of nodes, each an operation applied to earlier nodes.

Tensor expressions, edge functions and reducers are all made of these. Inside a kernel the same
operations describe the work for one row or one edge, so their shapes lack the leading axis.
"""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Final

from tiga.dtypes import Array, Device, NumpyDType, Shape, category

TRACED_ROWS = 104_729
"""The length of the first axis while an edge function is traced.

It is a prime, so no reshape can split the axis, and unlike any feature width.
"""

_serials = itertools.count()
_age = operator.attrgetter("serial")


class RowMixingError(TypeError):
    """A traced function combined the values of different edges, or of different nodes."""


OPS: dict[str, Op] = {}
"""Every operation, by its name in MLIR."""


class Op:
    """An operation. A subclass holds its shape rule, its NumPy meaning and its gradient."""

    dialect: ClassVar[str] = "gf_tensor"
    is_view: ClassVar[bool] = False
    moves: ClassVar[bool] = False  # its result is on another device than its argument
    is_collective: ClassVar[bool] = False  # other processes wait for it, even if it is empty here

    def __init__(self, name: str, *, differentiable: bool = True) -> None:
        self.name, self.differentiable = name, differentiable
        OPS[f"{self.dialect}.{name}"] = self

    def __repr__(self) -> str:
        return self.name

    def meaning(self, node: Node, *args: Array) -> Array:
        """The result in NumPy. All arrays have one extra, leading axis, of rows or of length 1."""
        raise NotImplementedError(self.name)

    def gradient(self, node: Node, cotangent: Node, index: int) -> Node | None:
        """The cotangent of argument `index`, or None where it is zero."""
        raise NotImplementedError(self.name)

    def attributes(self, node: Node) -> Mapping[str, Any]:
        """What the operation's meaning depends on, besides its arguments and regions."""
        return {}

    def keeps_rows(self, node: Node, axes: int) -> bool:
        """Whether each row of the result needs only the same row of the arguments.

        The first `axes` axes of the result number its rows. Only such nodes go into kernels.
        """
        return False

    def is_shared(self, node: Node, axes: int, index: int) -> bool:
        """Whether every row needs all of argument `index`."""
        return False

    def per_row(self, node: Node, axes: int, *args: Node) -> Node:
        """The same operation on one row, given one row of each argument that is not shared."""
        return Node(self, args, node.shape[axes:], node.dtype, node.attr)


class Node:
    """An operation on earlier nodes. It is immutable, and knows nothing of values."""

    __slots__ = (
        *("op", "args", "attr", "shape", "dtype", "size", "serial"),
        *("requires_grad", "traced", "device", "origin", "__weakref__"),
    )

    def __init__(
        self,
        op: Op,
        args: tuple[Node, ...],
        shape: Shape,
        dtype: NumpyDType,
        attr: Any = None,
        device: Device | None = None,
        requires_grad: bool = False,
        origin: Node | None = None,
        is_traced: bool = False,
    ) -> None:
        """By default it has its arguments' device, and requires a gradient if one of them does."""
        traced, of_args = False, None if op.moves else device
        for arg in args:
            requires_grad |= arg.requires_grad
            traced |= arg.traced
            if arg.device is not of_args and arg.device is not None:
                if of_args is not None and of_args != arg.device:
                    raise ValueError(
                        f"{op.name} has values on {of_args} and on {arg.device}; "
                        "move one with .to()"
                    )
                of_args = arg.device
        self.op: Final = op
        self.args = args  # only `forget_arguments` changes them
        self.attr: Final = attr
        self.shape: Final = shape
        self.dtype: Final = dtype
        self.size: Final = math.prod(shape)
        self.serial: Final = next(_serials)  # arguments are older, so this orders a graph
        self.requires_grad: Final[bool] = (
            requires_grad and op.differentiable and category(dtype) in "fc"
        )
        self.traced: Final[bool] = traced or is_traced
        self.device: Final[Device | None] = device or of_args  # None: wherever it is used
        self.origin: Final = origin  # the node that gradients take it for, if it is a copy of one
        if traced and not is_row_local(self, TRACED_ROWS):
            raise RowMixingError(f"{op.name} mixes values along the first axis")

    def forget_arguments(self) -> None:
        """For a node that has been computed. It means the same, and their values can be freed."""
        self.args = ()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def with_args(self, args: tuple[Node, ...], origin: Node | None = None) -> Node:
        return Node(self.op, args, self.shape, self.dtype, self.attr, self.device, origin=origin)

    def __repr__(self) -> str:
        return f"{self.dtype} tensor of shape {self.shape}"


Nodes = tuple[Node, ...]


@dataclass(frozen=True, eq=False)
class Region:
    """A function of whole tensors, such as a loop's body. It reads nothing but its arguments."""

    arguments: Nodes
    results: Nodes

    @classmethod
    def around(cls, inputs: Sequence[Node], roots: Sequence[Node]) -> Region:
        """A copy of all between `inputs` and `roots`, with arguments for the inputs."""
        copies = {node: argument_like(node) for node in inputs}
        arguments = tuple(copies.values())
        for node in ordered(roots, copies.__contains__):
            if node not in copies:
                copies[node] = node.with_args(tuple(copies[arg] for arg in node.args))
        return cls(arguments, tuple(copies[root] for root in roots))

    def __call__(self, *values: Node) -> Nodes:
        """The results as an expression of `values`."""
        return substitute(self.results, dict(zip(self.arguments, values, strict=True)))


class Bundle(Op):
    """An operation with several results. Its node is read only through `results`."""

    def forms(self, node: Node) -> Sequence[tuple[Shape, NumpyDType]]:
        """The shape and dtype of each result."""
        raise NotImplementedError(self.name)

    def results(self, node: Node) -> Nodes:
        return tuple(Node(RESULT, (node,), *form, i) for i, form in enumerate(self.forms(node)))

    def regions(self, node: Node) -> Sequence[Region]:
        return ()

    def gradients(
        self, node: Node, cotangents: Mapping[int, Node], wanted: Sequence[int]
    ) -> dict[int, Node]:
        """The cotangents of the `wanted` arguments, from those of some results."""
        raise NotImplementedError(self.name)


RESULT = Op("result")
LEAF = Op("input")
ARGUMENT = Op("argument")


def argument(shape: Shape, dtype: NumpyDType, role: str) -> Node:
    """A value that a region or a kernel is given."""
    return Node(ARGUMENT, (), shape, dtype, role)


def argument_like(value: Node, requires_grad: bool = False) -> Node:
    """An argument of a region, for a whole tensor."""
    return Node(ARGUMENT, (), value.shape, value.dtype, None, value.device, requires_grad)


def row_axes(shape: Shape, rows: int) -> int | None:
    """How many leading axes hold exactly `rows` rows, or None if no number of them does."""
    count = 1
    for axes, length in enumerate(shape):
        if count == rows:
            return axes
        count *= length
    return len(shape) if count == rows else None


def is_row_local(node: Node, rows: int) -> bool:
    axes = row_axes(node.shape, rows)
    if axes is None or not node.op.keeps_rows(node, axes):
        return False
    return not any(
        arg.traced and node.op.is_shared(node, axes, index) for index, arg in enumerate(node.args)
    )


def ordered(roots: Iterable[Node], stop: Callable[[Node], bool] | None = None) -> list[Node]:
    """All that `roots` depend on, arguments first. The search does not go past a `stop` node."""
    seen = set(roots)
    pending = list(seen)
    while pending:
        node = pending.pop()
        if stop is None or not stop(node):
            for arg in node.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
    return sorted(seen, key=_age)


def in_order_of_use(roots: Sequence[Node], given: Iterable[Node] = ()) -> Iterator[Node]:
    """Like `ordered`, but depth first: it does not matter which branch was built first."""
    done, pending = set(given), list(reversed(roots))
    while pending:
        if pending[-1] in done:
            pending.pop()
        elif missing := [arg for arg in pending[-1].args if arg not in done]:
            pending += reversed(missing)
        else:
            done.add(pending[-1])
            yield pending.pop()


def substitute(roots: Iterable[Node], replacements: Mapping[Node, Node]) -> tuple[Node, ...]:
    """`roots` rebuilt with other nodes, of the same shapes, in place of some."""
    roots = tuple(roots)
    rebuilt = dict(replacements)
    for node in ordered(roots, rebuilt.__contains__):
        if node not in rebuilt and any(arg in rebuilt for arg in node.args):
            rebuilt[node] = node.with_args(tuple(rebuilt.get(arg, arg) for arg in node.args))
    return tuple(rebuilt.get(root, root) for root in roots)


def communicates(
    roots: Iterable[Node], has_value: Callable[[Node], bool] = lambda _: False
) -> bool:
    """Whether computing `roots` involves other processes."""
    nodes = [x for x in ordered(roots, has_value) if not has_value(x)]
    regions = (region for x in nodes if isinstance(x.op, Bundle) for region in x.op.regions(x))
    return any(x.op.is_collective for x in nodes) or any(communicates(r.results) for r in regions)


def next_serial() -> int:
    return next(_serials)
