"""From the values that are asked for to a list of steps, with as much as possible in each kernel.

Working back from the results, a node joins the kernel of its only consumer. Kernels over the
same rows are then joined, so that shared inputs are read once and a pass finishes its own rows.
"""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace

from tiga.compiler.expression import Expression
from tiga.compiler.ir import RESULT, Bundle, Node, is_row_local, row_axes
from tiga.compiler.kernel import DST, SRC, Kernel, Total
from tiga.compiler.message import Traversal, message
from tiga.compiler.ops.reductions import Reduce, matmul
from tiga.compiler.ops.views import constant
from tiga.compiler.rowwise import Rowwise
from tiga.dtypes import CPU, Device

_LARGEST_GROUP = 48  # operations; the C compiler's time grows faster than their number
_MOST_MEMBERS = 160  # with views, which cost nothing to run but nest the emitter's calls
_LARGEST_JOIN = 256  # nodes
_MOST_OUTPUTS = 32  # of a joined kernel; hundreds take seconds to compile
_JOIN_WINDOW = 16  # steps
# In bytes for each element of the widest row, which is a fixed share of a small budget.
_LARGEST_LOAD = 256
_VIEW_LOAD = 16
_STORING = 3  # what writing a value and reading it back cost, in reads


@dataclass(eq=False)
class Step:
    """Computes `outputs` from `inputs`: by `kernel`, as a bundle's results, or by a routine."""

    outputs: list[Node]
    inputs: list[Node]
    scope: int
    kernel: Kernel | None = None
    rows: int = 0
    traversal: Traversal | None = None
    bundles: list[Node] = field(default_factory=list)  # whose results the outputs are, or come from

    @property
    def device(self) -> Device:
        return next((node.device for node in self.outputs if node.device), CPU)


@dataclass(eq=False)
class _Group:
    rows: int
    scope: int
    members: set[Node] = field(default_factory=set)
    operations: int = 0
    load: int = 0  # of the nodes that it reads


def schedule(
    expression: Expression,
    widest_row: int,
    kept: Iterable[Node] = (),
    scopes: Mapping[Node, int] = {},
    scope: int = 0,
    room: float = math.inf,
) -> list[Step]:
    """The steps that give values to the roots and to the `kept` nodes.

    No kernel's row has over `widest_row` elements, and none mixes nodes of two `scopes`. A node
    without one takes its reader's, and a root takes `scope`. A pass has `room` bytes at the most.
    """
    splitter = _Splitter(expression, widest_row, kept, scopes, scope)
    steps: list[Step] = []
    # Views of what is given go first. In their own place they would stand between two kernels.
    first, known = [], set(expression.given)
    for step in splitter.steps():
        if not step.kernel and step.outputs[0].op.is_view and known.issuperset(step.inputs):
            first.append(step)
            known.update(step.outputs)
        else:
            _append_or_join(steps, step, widest_row, room)
    needed, live = set(splitter.kept), []
    for step in reversed(first + steps):
        if not needed.isdisjoint(step.outputs):
            live.append(_trimmed(step, [node in needed for node in step.outputs]))
            needed.update(live[-1].inputs)
    return live[::-1]


def products_read_once(steps: Sequence[Step]) -> set[Node]:
    """The matrix products whose only reader is a kernel that takes their rows in order."""
    roles: dict[Node, list[object]] = defaultdict(list)
    for step in steps:
        for index, node in enumerate(step.inputs):
            if node.op is matmul:
                roles[node].append(step.kernel and step.kernel.inputs[index].attr)
    return {node for node, its in roles.items() if its == [DST]}


def _load(node: Node, rows: int, widest_row: int) -> int:
    """The bytes that reading or writing `node` adds to a kernel's smallest page."""
    return 3 * node.nbytes // rows + node.op.is_view * _VIEW_LOAD * widest_row


class _Splitter:
    """Decides which nodes are stored, and gives each of those a step."""

    def __init__(
        self,
        expression: Expression,
        widest_row: int,
        kept: Iterable[Node],
        scopes: Mapping[Node, int],
        scope: int,
    ) -> None:
        self.widest_row, self.own_scopes = widest_row, scopes
        self.nodes = [node for node in expression.nodes if node not in expression.given]
        self.kept = {*expression.roots, *kept}
        self.stored = set(self.kept)
        self.consumers: dict[Node, list[_Group]] = defaultdict(list)
        self.scopes = dict.fromkeys(expression.roots, scope)
        self.results: dict[Node, list[Node]] = defaultdict(list)

    def steps(self) -> list[Step]:
        makers: list[tuple[Node, int, _Group | None]] = []
        for node in reversed(self.nodes):
            scope = self.own_scopes.get(node, self.scopes[node])
            for arg in node.args:
                self.scopes.setdefault(arg, scope)
            if self._joins_its_consumers(node):
                continue
            if node.op is RESULT:
                self.results[node.args[0]].append(node)
                continue
            group = self._new_group(node, scope)
            if group is None:
                self.stored.update(node.args)
            makers.append((node, scope, group))
        return [step for maker in reversed(makers) for step in self._steps_of(*maker)]

    def _joins_its_consumers(self, node: Node) -> bool:
        groups = self.consumers.pop(node, [])
        is_free = node.op.is_view or node.op is constant
        if not is_free and (node in self.stored or len(groups) != 1):
            return False
        joined = [
            g for g in groups if self._fits(node, g.rows) and self._has_room(g, node, is_free)
        ]
        for group in joined:
            self._add(node, group)
            group.load -= _load(node, group.rows, self.widest_row)
            group.operations += 0 if is_free else max(1, len(node.args) - 2)
        return len(joined) == len(groups) and node not in self.stored

    def _has_room(self, group: _Group, node: Node, is_free: bool) -> bool:
        if is_free:
            return node.op is constant or len(group.members) < _MOST_MEMBERS
        same_scope = self.own_scopes.get(node, group.scope) == group.scope
        load = group.load + sum(_load(arg, group.rows, self.widest_row) for arg in node.args)
        return (
            same_scope
            and group.operations + len(node.args) <= _LARGEST_GROUP
            and load <= _LARGEST_LOAD * self.widest_row
        )

    def _fits(self, node: Node, rows: int) -> bool:
        if not node.size or not is_row_local(node, rows):
            return False
        axes = row_axes(node.shape, rows) or 0
        for index, arg in enumerate(node.args):
            limit = self.widest_row * (1 if node.op.is_shared(node, axes, index) else rows)
            # With one row, a whole tensor's length would be compiled into the kernel.
            if not 0 < arg.size <= limit or (rows == 1 and arg.shape[:1] > (1,)):
                return False
        return True

    def _add(self, node: Node, group: _Group) -> None:
        group.members.add(node)
        axes = row_axes(node.shape, group.rows) or 0
        for index, arg in enumerate(node.args):
            if node.op.is_shared(node, axes, index):
                self.stored.add(arg)
            elif group not in self.consumers[arg]:
                self.consumers[arg].append(group)
                group.load += _load(arg, group.rows, self.widest_row)

    def _new_group(self, node: Node, scope: int) -> _Group | None:
        if (
            node.op.is_view
            or isinstance(node.op, Bundle)
            or not 0 < len(node.args) <= _LARGEST_GROUP
        ):
            return None
        shape = node.args[0].shape if isinstance(node.op, Reduce) else node.shape
        axes = min(1, len(shape))
        while math.prod(shape[axes:]) > self.widest_row:
            axes += 1
        group = _Group(math.prod(shape[:axes]), scope)
        if self._fits(node, group.rows):
            self._add(node, group)
        elif (
            isinstance(node.op, Reduce) and node.args[0].size and math.prod(node.shape[:axes]) == 1
        ):
            self.consumers[node.args[0]].append(group)
        else:
            return None
        return group

    def _steps_of(self, node: Node, scope: int, group: _Group | None) -> list[Step]:
        if isinstance(node.op, Bundle):
            return self._bundle_steps(node, scope)
        if group is None:
            return [Step([node], list(node.args), scope)]
        rowwise = Rowwise(group.rows, group.members.__contains__)
        if node in group.members:
            kernel = Kernel((), row_outputs=rowwise.translate([node]))
        else:
            assert isinstance(node.op, Reduce)
            (value,) = rowwise.translate(node.args)
            leading = node.ndim - value.ndim
            axes = tuple(axis - leading for axis in node.attr if axis >= leading)
            kernel = Kernel((), totals=(Total(node.op, value, axes=axes),))
        kernel = replace(kernel, inputs=tuple(rowwise.inputs.values()))
        return [Step([node], [outer for outer, _ in rowwise.inputs], scope, kernel, group.rows)]

    def _bundle_steps(self, node: Node, scope: int) -> list[Step]:
        """The step for the results that are used, then one for each result that is named twice."""
        by_index = {each.attr: each for each in self.results[node]}
        aliases = [
            Step([each], [by_index[each.attr]], scope)
            for each in self.results[node]
            if each is not by_index[each.attr]
        ]
        if node.op is not message:
            return [Step(list(by_index.values()), list(node.args), scope, bundles=[node]), *aliases]
        kernel, traversal = node.attr.kernel, node.attr.traversal
        outputs = [by_index.get(index, node) for index in range(len(kernel.results))]
        step = Step(outputs, list(node.args), scope, kernel, traversal.rows, traversal, [node])
        return [_trimmed(step, [each is not node for each in outputs]), *aliases]


def _append_or_join(steps: list[Step], new: Step, widest_row: int, room: float) -> None:
    reads = set(new.inputs)
    needs_a_later_step = False
    for index in range(len(steps) - 1, max(len(steps) - 1 - _JOIN_WINDOW, -1), -1):
        old = steps[index]
        made = set(old.outputs)
        is_read_between = any(not made.isdisjoint(step.inputs) for step in steps[index + 1 :])
        both = None if needs_a_later_step and is_read_between else _joined(old, new)
        if both and _fits_a_page(both, widest_row) and not _reads_more(old, both, room):
            if needs_a_later_step:
                del steps[index]
                steps.append(both)
            else:
                steps[index] = both
            return
        needs_a_later_step |= not made.isdisjoint(reads)
    steps.append(new)


def _fits_a_page(step: Step, widest_row: int) -> bool:
    if step.traversal:  # its fields are not all by row, and the planner makes room for them
        return True
    load = sum(_load(node, step.rows, widest_row) for node in (*step.inputs, *step.outputs))
    return len(step.outputs) <= _MOST_OUTPUTS and load <= _LARGEST_LOAD * widest_row


def _reads_more(alone: Step, joined: Step, room: float) -> bool:
    """Whether a pass gains so many inputs by row that it would read its sources much more often.

    Sources that do not fit are read once for each stripe, and a stripe holds those inputs' rows.
    """

    def nbytes(step: Step, role: str) -> int:
        assert step.kernel
        pairs = zip(step.inputs, step.kernel.inputs, strict=True)
        return sum(outer.nbytes for outer, inner in pairs if inner.attr == role)

    sources, gained = nbytes(joined, SRC), nbytes(joined, DST) - nbytes(alone, DST)
    is_one_pass = len(joined.bundles) == len(alone.bundles)
    stored = sum(node.nbytes for node in alone.outputs)
    return is_one_pass and sources > room and gained / room * sources > _STORING * stored


def _joined(first: Step, second: Step) -> Step | None:
    """One step for both, if they share data and the second needs only the first's own row."""
    a, b = first.kernel, second.kernel
    if a is None or b is None or (first.rows, first.scope) != (second.rows, second.scope):
        return None
    if first.device != second.device:
        return None
    if second.traversal and not (second.traversal == first.traversal and _share_a_pass(a, b)):
        return None
    known = {(outer, x.attr, x.shape): x for outer, x in zip(first.inputs, a.inputs, strict=True)}
    known |= {
        (outer, DST, x.shape): x for outer, x in zip(first.outputs, a.row_outputs, strict=False)
    }
    inputs, inner, replacements = list(first.inputs), list(a.inputs), {}
    for outer, x in zip(second.inputs, b.inputs, strict=True):
        match = known.get((outer, x.attr, x.shape))
        if outer in first.outputs and (match is None or second.traversal):
            return None
        if match is None:
            inputs.append(outer)
            inner.append(x)
        else:
            replacements[x] = match
    shares_rows = second.traversal or any(x.attr == DST for x in replacements)
    if not shares_rows or len(a.nodes) + len(b.nodes) > _LARGEST_JOIN:
        return None
    if not {*a.inputs, *a.states}.isdisjoint((*b.inputs, *b.states)):  # equal kernels are one
        return _joined(first, replace(second, kernel=b.renamed({})))
    b = b.substituted(replacements)
    kernel = replace(
        a,
        inputs=tuple(inner),
        row_outputs=a.row_outputs + b.row_outputs,
        edge_outputs=a.edge_outputs + b.edge_outputs,
        totals=a.totals + b.totals,
        folds=a.folds + b.folds,
    )
    pairs = zip(_by_kind(first.outputs, a), _by_kind(second.outputs, b), strict=True)
    outputs = [node for mine, theirs in pairs for node in mine + theirs]
    bundles = first.bundles + second.bundles
    return replace(first, outputs=outputs, inputs=inputs, kernel=kernel, bundles=bundles)


def _share_a_pass(a: Kernel, b: Kernel) -> bool:
    return (
        (a.reverse, a.launch_sizes) == (b.reverse, b.launch_sizes)
        and not a.pruning
        and not b.pruning
    )


def _by_kind(outputs: list[Node], kernel: Kernel) -> tuple[list[Node], ...]:
    rows, edges = len(kernel.row_outputs), len(kernel.edge_outputs)
    return outputs[:rows], outputs[rows : rows + edges], outputs[rows + edges :]


def _trimmed(step: Step, needed: Sequence[bool]) -> Step:
    """The step without the results that nothing reads, and the inputs that only those used."""
    if step.kernel is None or all(needed):
        return step
    kernel = step.kernel.keeping(index for index, keep in enumerate(needed) if keep)
    used = [index for index, node in enumerate(kernel.inputs) if node in kernel.used]
    return replace(
        step,
        outputs=[node for node, keep in zip(step.outputs, needed, strict=True) if keep],
        inputs=[step.inputs[index] for index in used],
        kernel=replace(kernel, inputs=tuple(kernel.inputs[index] for index in used)),
    )
