"""The operations that write nothing: each returns a source that reads through to its argument."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from tiga.compiler.ir import RESULT, Node, Op
from tiga.compiler.ops import views
from tiga.dtypes import CPU
from tiga.paging.outputs import Output
from tiga.paging.topology import relations
from tiga.storage.device.blocks import filled, packed_on
from tiga.storage.rows import RowSource
from tiga.storage.strided import Strided, copy_tiles, nesting

Sources = Sequence[RowSource]

_DEEPEST_VIEW = 2


def is_slow_to_read(source: RowSource) -> bool:
    """Whether it is a transpose of something on disk, or a deep pile of views."""
    is_scattered = isinstance(source, Strided) and source.is_scattered
    return bool(source.size) and (is_scattered or nesting(source) > _DEEPEST_VIEW)


def in_reading_order(source: RowSource) -> RowSource:
    """`source`, or a copy if it is slow to read from start to end."""
    if source.device is not CPU:
        source = packed_on(source, source.device)
    if not is_slow_to_read(source):
        return source
    output = Output(source.shape, source.dtype)
    copy_tiles(source, output.open(), source.shape, (0,) * len(source.shape))
    assert output.value
    return output.value


VIEWS: dict[Op, Callable[[Node, Sources], RowSource]] = {
    views.constant: lambda node, _: filled(views.constant.element(node), node.shape),
    views.positions: lambda node, _: relations.positions(node.size),
    views.reshape: lambda node, x: in_reading_order(x[0]).reshape(node.shape),
    views.permute: lambda node, x: Strided.of(x[0]).permuted(node.attr),
    views.broadcast: lambda node, x: Strided.of(x[0]).broadcast(node.shape),
    views.slice_: lambda node, x: Strided.of(x[0]).sliced(*node.attr),
    views.alias: lambda node, x: x[0],
    views.detach: lambda node, x: x[0],
    views.checkpoint: lambda node, x: x[0],
    RESULT: lambda node, x: x[0],
}
