"""Values that change in place, and views that see it, on an IR whose nodes never change.

A write gives a value a new node. A view keeps the steps from its parent: a write to it undoes them
to rebuild the parent, and after a write elsewhere it takes them again.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from tiga.compiler.ir import TRACED_ROWS, Node, RowMixingError, row_axes
from tiga.compiler.ops import views
from tiga.compiler.ops.elementwise import where
from tiga.compiler.ops.functions import straight_through
from tiga.dtypes import Array, category
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError, active_trace, traced_rows

_ONLY_FIRST = "the number of rows can only be the first length of a shape; elsewhere use int(n)"


@dataclass
class _Memory:
    """What a value and all its views share."""

    writes: int = 0


class Mutable(Tensor):
    _parent: Mutable | None = None
    _steps: Sequence[Node] = ()
    _memory: _Memory | None = None
    _writes_seen = 0

    def __init__(self, node: Node) -> None:
        node = _with_rows_traced(node)
        super().__init__(views.detach(node) if _is_unrecorded(node) else node)

    @property
    def node(self) -> Node:
        if self._memory and self._writes_seen != self._memory.writes:
            for each in reversed(self._lineage()):
                each._catch_up()
        return self._node

    def _lineage(self) -> list[Mutable]:
        """This value, its parent, and so on."""
        chain = [self]
        while (parent := chain[-1]._parent) is not None:
            chain.append(parent)
        return chain

    def _catch_up(self) -> None:
        assert self._memory
        if self._parent is not None and self._writes_seen != self._memory.writes:
            node = _taken(self._steps, self._parent._node)[-1]
            has_own_history = self._node.requires_grad and _detaches(self._steps)
            self._node = straight_through(node, self._node) if has_own_history else node
        self._writes_seen = self._memory.writes


def before_viewing(parent: Mutable) -> None:
    """A view of a constant would be another constant, with no steps that lead back."""
    if parent.node.op is views.constant and not parent.node.traced:
        parent._node = views.alias(parent.node)


def link(view: Mutable, parent: Mutable, unless_copied: bool = False) -> None:
    """Have `view`, just made from `parent`, share its memory; or only if strides could say how."""
    steps, node = list[Node](), view.node
    while node is not parent.node:
        steps.insert(0, node)
        (node,) = node.args
    if unless_copied and parent._parent is not None and _layout(parent, steps) is None:
        return
    view._parent, view._steps = parent, steps
    view._memory = parent._memory = parent._memory or _Memory()
    view._writes_seen = parent._writes_seen


def is_contiguous(x: Mutable) -> bool:
    layout = _layout(x, ())
    return layout is not None and layout.flags.c_contiguous


def write(target: Mutable, value: Node) -> None:
    """Give `target` the value, which has its shape and dtype."""
    value, nodes = _with_rows_traced(value), list[Node]()
    if _is_unrecorded(target.node):
        value = _unseen_by_gradients(value, target.node)
    lineage = target._lineage()
    for each in lineage:
        nodes.append(value)
        if each._parent is not None:
            value = _with_rows_traced(_undone(each._steps, each._parent.node, value))
    if memory := target._memory:
        memory.writes += 1
    for each, node in zip(lineage, nodes, strict=True):
        each._node, each._writes_seen = node, memory.writes if memory else 0


def _is_unrecorded(node: Node) -> bool:
    trace = active_trace.get()
    return trace is not None and trace.stops_gradient(node)


def _unseen_by_gradients(new: Node, old: Node) -> Node:
    """As in Torch, a write that is not recorded leaves the history as it was."""
    return straight_through(views.detach(new), old) if category(old.dtype) in "fc" else new


def _with_rows_traced(node: Node) -> Node:
    """A constant for each row, such as `ones_like(x)`, may no more mix rows than a field may."""
    if node.size % TRACED_ROWS or not node.size or traced_rows() is None:
        return node
    if not node.size % TRACED_ROWS**2:
        raise RowMixingError(_ONLY_FIRST)
    if node.traced:
        return node
    source = node
    while source.op.is_view and not source.size % TRACED_ROWS:
        source = source.args[0]
    if source.op is views.constant or source.size % TRACED_ROWS:
        if row_axes(node.shape, TRACED_ROWS) is None:
            raise RowMixingError(_ONLY_FIRST)
        return Node(node.op, node.args, node.shape, node.dtype, node.attr, is_traced=True)
    return node


def _detaches(steps: Sequence[Node]) -> bool:
    return any(step.op is views.detach for step in steps)


def _taken(steps: Sequence[Node], start: Node) -> list[Node]:
    nodes = [start]
    for step in steps:
        nodes.append(step.with_args((nodes[-1],)))
    return nodes


def _undone(steps: Sequence[Node], parent: Node, value: Node) -> Node:
    """`parent` with `value` at the elements that the steps choose."""
    for step in reversed(_taken(steps, parent)[1:]):
        if step.op is views.slice_:
            value = _spliced(step, value)
        elif step.op in (views.reshape, views.permute):
            value = _moved_back(step, value)
        elif step.op is not views.detach:
            raise UntraceableError(
                "a broadcast, or a part of complex numbers, cannot change in place; copy it first"
            )
    return _unseen_by_gradients(value, parent) if _detaches(steps) else value


def _moved_back(view: Node, value: Node) -> Node:
    """A view's gradient puts each element where it came from, and zeros elsewhere."""
    moved = view.op.gradient(view, value, 0)
    assert moved
    return moved


def _spliced(view: Node, value: Node) -> Node:
    (old,), (axis, chosen) = view.args, view.attr
    if chosen.step != 1:
        is_chosen = _moved_back(view, views.constant(True, view.shape, np.dtype(bool)))
        return where(is_chosen, _moved_back(view, value), old)
    before, after = (
        views.slice_(old, axis, part)
        for part in (range(chosen.start), range(chosen.stop, old.shape[axis]))
    )
    return views.concat([x for x in (before, value, after) if x.shape[axis]] or [value], axis)


def _layout(x: Mutable, further: Sequence[Node]) -> Array | None:
    """An array with the strides of `x` after `further` steps, or None if they need a copy.

    It has no memory, so its elements must not be read.
    """
    root, *children = reversed(x._lineage())
    shape = root._node.shape
    strides = np.cumprod([1, *shape[:0:-1]])[::-1][: len(shape)]
    array: Any = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    for step in [*(step for child in children for step in child._steps), *further]:
        if step.op is views.permute:
            array = array.transpose(step.attr)
        elif step.op is views.slice_:
            axis, chosen = step.attr
            part = slice(chosen.start, None if chosen.stop < 0 else chosen.stop, chosen.step)
            array = array[(*[slice(None)] * axis, part)]
        elif step.op is views.broadcast:
            array = np.broadcast_to(array, step.shape)
        elif step.op is views.reshape:
            try:
                array = np.reshape(array, step.shape, copy=False)
            except ValueError:
                return None
    return array  # type: ignore[no-any-return]
