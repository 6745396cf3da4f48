"""What is known of a node besides its meaning: its value, and how it is to be computed.

Nodes are immutable, so this is kept beside them. A record lasts as long as its node, which is for
as long as a tensor, or an expression that is still to be computed, refers to it.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from itertools import repeat
from typing import Any
from weakref import ref

from tiga.compiler.ir import LEAF, RESULT, Node
from tiga.dtypes import Device
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scope import ExecutionScope
from tiga.storage.rows import RowSource


class Record:
    """Nothing in it may refer to its own node, or neither would ever be freed."""

    value: Any = None  # a RowSource
    results: dict[int, RowSource] | None = None  # of a `Bundle`, kept for later or for its gradient
    scope: ExecutionScope | None = None  # whose budget it is computed under
    report: Any = None  # the `Run` that computed it
    tensor: Callable[[], object] | None = None  # a weak reference to the user's Tensor
    companions: Callable[[], Sequence[Node]] | None = None  # are computed along with it
    is_transient = False  # part of a gradient: its value is not kept for another use


_records: dict[ref[Node], Record] = {}
_NOTHING = Record()


def record(node: Node) -> Record:
    if (found := _records.get(ref(node))) is None:
        found = _records.setdefault(ref(node, _records.pop), Record())
    return found


def records_of(nodes: Iterable[Node]) -> list[Record]:
    """Only to be read: the nodes that have none share one."""
    return list(map(_records.get, map(ref, nodes), repeat(_NOTHING)))


def leaf(
    value: RowSource,
    device: Device | None = None,
    requires_grad: bool = False,
    origin: Node | None = None,
) -> Node:
    node = Node(LEAF, (), value.shape, value.dtype, None, device, requires_grad, origin)
    record(node).value = value
    return node


def value_of(node: Node) -> Any:
    """Its `RowSource`, or None if it has not been computed."""
    value = _records.get(ref(node), _NOTHING).value
    if value is None and node.op is RESULT and (args := node.args):
        results = _records.get(ref(args[0]), _NOTHING).results
        if results and (value := results.get(node.attr)) is not None:
            record(node).value = value
    return value


def has_value(node: Node) -> bool:
    return value_of(node) is not None


def remember(node: Node, value: RowSource) -> None:
    with lock:
        if node.op is RESULT and node.requires_grad:
            bundle = record(node.args[0])
            bundle.results = (bundle.results or {}) | {node.attr: value}
        record(node).value = value
        if not node.requires_grad:
            node.forget_arguments()
