"""Recognising an edge function that has traced to the same expression before.

One that may read Python values that change is traced on each call. Turning the trace into a kernel
costs more than the trace, and has to be done only once.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from functools import lru_cache

from tiga.compiler.ir import TRACED_ROWS, Node, row_axes
from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.views import constant

Made = tuple[Kernel, Sequence[Node]]
"""A kernel, and for each of its inputs the placeholder or the outer value that it stands for."""


def cached_kernel(
    placeholders: Sequence[Node], roots: Sequence[Node], rest: Hashable, make: Callable[[], Made]
) -> Made:
    """`make()`, which may depend only on the expression of `roots` and on `rest`."""
    number = {node: index for index, node in enumerate(placeholders)}
    form: list[Hashable] = [(node.shape, node.dtype.char, node.attr) for node in placeholders]
    pending = list(roots)
    while pending:
        if (node := pending[-1]) in number:
            pending.pop()
            continue
        is_outer = not node.traced and row_axes(node.shape, TRACED_ROWS) is None
        args = () if is_outer else node.args
        if not is_outer and not node.traced and not (node.op is constant or node.op.is_view):
            return make()  # it has a row for each edge by chance, or by mistake
        if missing := [arg for arg in args if arg not in number]:
            pending += missing
            continue
        attr = repr(node.attr) if node.op is constant else node.attr  # 0.0 is not -0.0
        what = None if is_outer else (node.op, attr, *map(number.get, args))
        number[node] = len(number)
        form.append((node.shape, node.dtype.char, what))
    known = _recent((rest, *form, *map(number.get, roots)))
    if not known:
        kernel, sources = make()
        known.append((kernel, [number[node] for node in sources]))
    (kernel, places), nodes = known[0], list(number)
    return kernel, [nodes[place] for place in places]


@lru_cache(maxsize=256)
def _recent(key: Hashable) -> list[tuple[Kernel, list[int]]]:
    return []
