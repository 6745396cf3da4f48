"""The work of one pass: a kernel, what it runs over, and where."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from tiga.compiler.ir import Node
from tiga.compiler.kernel import DST, EDGE, Kernel
from tiga.dtypes import CPU, Device, NumpyDType, Shape
from tiga.kernels.runner import Layout
from tiga.paging.sizing import LARGEST_DEVICE_PAGE, LARGEST_PAGE, PageCost, PageSize, Paging
from tiga.paging.streams import Stream
from tiga.paging.topology.relations import INT64, Relation
from tiga.storage.budgets import KiB
from tiga.storage.device.blocks import OnDevice, is_on
from tiga.storage.device.memory import DeviceMemory
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.scope import PAGE_ROWS, current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import underlying

MOST_WORK = 1 << 29  # for one launch on the CPU, which may be one task, so that Ctrl-C is noticed
_LARGEST_COPY = 256 * KiB  # copying an input up to this size costs less than paging it


@dataclass(frozen=True)
class Job:
    """A kernel and what it runs over."""

    kernel: Kernel
    inputs: Sequence[RowSource]
    rows: int
    relation: Relation | None = None
    paging: Paging | None = None
    deterministic: bool = False
    device: Device = CPU

    @property
    def memory(self) -> BufferManager | DeviceMemory:
        """The tier that its pages are in."""
        return current_scope().memory.of(self.device)

    @property
    def largest_page(self) -> int:
        return LARGEST_PAGE if self.device is CPU else LARGEST_DEVICE_PAGE

    def in_its_tier(self, cost: PageCost) -> PageCost:
        """A page's fixed costs are for reading, which takes RAM."""
        return cost if self.device is CPU else replace(cost, fixed=0)

    @property
    def whole_page(self) -> PageSize:
        return PageSize(self.rows, self.relation.num_edges if self.relation else 0, slots=1)

    @property
    def prefetch_depth(self) -> int:
        return (self.paging or Paging.resolve()).prefetch_depth

    @property
    def most_rows(self) -> int | None:
        """In a page, if the user has asked for pages smaller than the whole."""
        rows = self.paging.page_rows if self.paging else PAGE_ROWS
        return rows if rows != PAGE_ROWS and rows < self.rows else None

    @property
    def resident_layout(self) -> Layout:
        """The layout if the source fields stay in memory."""
        kernel = self.kernel
        if self.relation is None:
            return Layout.ROWS
        if not self.relation.first_sources or not kernel.reads_sources or kernel.reverse:
            return Layout.CSR
        # A band merges every block, which on short rows can round otherwise than the other plans.
        may_merge = kernel.pruning or not self.deterministic
        return Layout.BAND if may_merge and all(x.merge for x in kernel.folds) else Layout.CSR

    def leading_axes(self, argument: Node) -> Shape:
        """What the whole array of one of the kernel's row, edge or shared inputs starts with."""
        if argument.attr == EDGE and self.relation:
            return (self.relation.num_edges,)
        return (self.rows,) if argument.attr == DST else ()

    def with_role(self, role: str) -> dict[int, RowSource]:
        return {i: self.inputs[i] for i, x in enumerate(self.kernel.inputs) if x.attr == role}

    def reads(self) -> dict[int, Stream]:
        """The streams of the row and edge inputs, by their place among all inputs."""
        pairs = enumerate(zip(self.kernel.inputs, self.inputs, strict=True))
        return {
            i: Stream(x.attr, x.shape, x.dtype, s) for i, (x, s) in pairs if x.attr in (DST, EDGE)
        }

    def writes(self) -> list[Stream]:
        groups = {DST: self.kernel.row_outputs, EDGE: self.kernel.edge_outputs}
        return [
            Stream(role, x.shape, x.dtype, is_input=False) for role in groups for x in groups[role]
        ]

    def cost(self) -> PageCost:
        """Of a page, if nothing is pinned."""
        streams = [*self.reads().values(), *self.writes(), self.columns(Layout.CSR)]
        return self.in_its_tier(PageCost.of(filter(None, streams), self.relation))

    def columns(self, layout: Layout) -> Stream | None:
        """The stream that says where each edge's source is, if the kernel reads any."""
        if self.relation is None or not self.kernel.reads_sources:
            return None
        if layout is Layout.BAND and (first := self.relation.first_sources):
            return Stream(DST, (), first.dtype, first)
        return Stream(EDGE, (), self.relation.columns.dtype, self.relation.columns)

    def index_dtype(self, layout: Layout) -> NumpyDType:
        """Of the columns that the kernel is given. A stripe's entries hold their rows too."""
        if self.relation is None or not self.kernel.reads_sources or layout is Layout.TILE:
            return INT64
        return self.relation.columns.dtype

    def needs_no_pages(self) -> bool:
        """Whether all is in memory, with room for the results beside it."""
        kernel, relation, available = self.kernel, self.relation, self.memory.available()
        small, arrays = min(_LARGEST_COPY, available // 64), self.inputs
        if self.most_rows or any(x.nbytes > small and not is_on(x, self.device) for x in arrays):
            return False
        needed = self.rows * sum(x.nbytes for x in kernel.row_outputs)
        if relation:
            needed += relation.num_edges * sum(x.nbytes for x in kernel.edge_outputs)
        if self.device is not CPU:  # it keeps a copy of the relation, wherever that is
            if columns := self.columns(self.resident_layout):
                arrays = [*arrays, cast(RowSource, columns.store)]
            needed += sum(x.nbytes for x in arrays if not isinstance(underlying(x), OnDevice))
            return needed + INT64.itemsize * self.rows * bool(relation) <= available // 2
        if relation:
            if not (relation.offsets.resident and relation.columns.resident):
                return False
            # One row is never split here, so this bounds how long Ctrl-C may have to wait.
            if relation.num_edges * kernel.cost > 8 * MOST_WORK:
                return False
            needed += relation.columns.nbytes + 4 * relation.offsets.nbytes
        return needed + sum(x.nbytes + x.read_scratch for x in arrays) <= available // 2
