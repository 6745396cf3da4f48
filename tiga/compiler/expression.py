"""An expression as a numbered list of nodes, with a key that is the same whatever its data."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from operator import attrgetter

from tiga.compiler.ir import ARGUMENT, Bundle, Node
from tiga.compiler.message import message
from tiga.compiler.ops.views import constant


class Expression:
    """All between `roots` and the nodes that are given, arguments first.

    Expressions of equal `form` are fused alike. If the form `is_complete` they also print alike;
    it leaves out the regions of loops, and whom a collective talks to.
    """

    def __init__(self, roots: Sequence[Node], is_given: Callable[[Node], object]) -> None:
        seen, pending, given = set(roots), list(roots), set[Node]()
        while pending:
            if (node := pending.pop()).op is ARGUMENT or is_given(node):
                given.add(node)
                continue
            for arg in node.args:
                if arg not in seen:
                    seen.add(arg)
                    pending.append(arg)
        self.roots, self.given, self.nodes = roots, given, sorted(seen, key=attrgetter("serial"))
        self.number = number = dict(zip(self.nodes, range(len(seen)), strict=True))
        self.is_complete = True
        forms: list[Hashable] = [tuple(map(number.get, roots))]
        firsts: dict[Hashable, int] = {}  # which passes are over one graph, and in the same way
        for node in self.nodes:
            op, attr, device = node.op, node.attr, node.device
            form = (
                node.shape,
                node.dtype,
                node.requires_grad,
                device and (device.type, device.index),
            )
            if node in given:
                forms.append(form)
                continue
            if op is constant:
                attr = repr(attr)  # 0.0 is not -0.0
            elif op is message:
                relation, *way, paging, _ = attr.traversal
                same = [firsts.setdefault(x, len(firsts)) for x in (relation, (*way, paging))]
                attr = attr.kernel, relation.num_src, relation.num_edges, *way, *same
            elif isinstance(op, Bundle) or op.is_collective:
                attr, self.is_complete = None, False
            forms.append((form, op, attr, *map(number.get, node.args)))
        self.form: Hashable = frozenset([tuple(forms)])  # which, unlike a tuple, keeps its hash
