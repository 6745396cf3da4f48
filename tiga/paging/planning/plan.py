"""`PassPlan`: all that a pass will do, as a value."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC
from tiga.compiler.panels import Key
from tiga.dtypes import NumpyDType, Shape
from tiga.kernels.runner import Allowance, Layout
from tiga.paging.planning.workload import Name, Operand, Place, Workload
from tiga.storage.device.memory import Staging


class PageSize(NamedTuple):
    """How pages are cut: each takes whole rows until one more would pass either bound."""

    rows: int
    edges: int
    slots: int  # pages in memory at once


class BufferSpec(NamedTuple):
    """An array for each slot: `row_shape` for each row or edge of a page, or else just once."""

    name: Hashable
    per: str  # DST, EDGE, or PARAM for a fixed size
    row_shape: Shape
    dtype: NumpyDType | None = None  # None: bytes only reserved, which NumPy or a reader allocates
    extra_rows: int = 0
    shared: bool = False  # one serves all the slots
    on_host: bool = False  # in RAM, also in a pass for a GPU

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * (self.dtype.itemsize if self.dtype else 1)

    def shape(self, size: PageSize) -> Shape:
        if self.per not in (DST, EDGE):
            return self.row_shape
        return ((size.rows if self.per == DST else size.edges) + self.extra_rows, *self.row_shape)

    def copies(self, size: PageSize) -> int:
        return 1 if self.shared else size.slots

    def nbytes(self, size: PageSize) -> int:
        itemsize = self.dtype.itemsize if self.dtype else 1
        return self.copies(size) * math.prod(self.shape(size)) * itemsize


class Stage(NamedTuple):
    """One of the passes that a pass is done as, and the arrays that it reads and writes."""

    plan: PassPlan
    reads: tuple[Key, ...]
    writes: tuple[Key, ...]
    left_apart_on: int | None = None  # the axis, of a join that is left to the result's readers


@dataclass(frozen=True)
class PassPlan:
    """`explain()` prints it, and the pass obeys it."""

    workload: Workload
    strategy: str  # how source fields reach the edges
    driver: str  # how pages reach the threads, or the GPU
    layout: Layout
    index_dtype: NumpyDType  # of the columns that the kernel is given
    size: PageSize
    in_memory: frozenset[Name]  # the arrays that are whole in memory, and are used there
    on_host: frozenset[Name]  # those of them that are in RAM, in a pass for a GPU
    copied: frozenset[Name]  # the arrays that are read whole, into buffers of their names
    streams: tuple[Operand, ...]  # the arrays that go by with the pages, in memory or not
    buffers: tuple[BufferSpec, ...]
    allowance: Allowance  # the kernel's threads and scratch
    staging: Staging | None
    nbytes: int  # all that it allocates in the kernel's tier, results included
    result_bytes: int
    footprint: int  # with the values that it keeps from being evicted
    source_bytes: int  # an estimate of what the source fields cost, in bytes read
    scratch_bytes: int  # the most that its strategy has on disk
    reason: str
    advice: str | None = None  # what would make the pass faster
    stages: tuple[Stage, ...] = ()  # if it has any, they do all of its work

    @cached_property
    def shapes(self) -> list[tuple[int, Shape]]:
        """Of the kernel's inputs and of its row and edge results, each whole."""
        arrays = self.workload.operands(DST, SRC, EDGE, PARAM)
        return [
            (name, x.row_shape if x.role == PARAM else (x.rows, *x.row_shape))
            for name, x in enumerate(arrays)
            if not (x.is_result and x.role == PARAM)
        ]

    @cached_property
    def disk_bytes(self) -> int:
        """Its strategy's scratch, with the new results that go to disk beside it."""
        arrays, is_new = self.workload.operands(DST, EDGE), (Place.NEW, Place.NEW_SCRATCH)
        # A result that stays in its panels is part of the scratch.
        apart = (stage.writes for stage in self.stages if stage.left_apart_on is not None)
        counted = self.in_memory.union(*apart)
        spilled = (x for x in arrays if x.location.place in is_new and x.name not in counted)
        return self.scratch_bytes + sum(x.nbytes for x in spilled)

    def buffer(self, name: Hashable) -> BufferSpec:
        return next(each for each in self.buffers if each.name == name)
