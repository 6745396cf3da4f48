"""A page's stages, which a driver puts in order: take, load, the strategy's launch, flush."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tiga.compiler.kernel import PARAM
from tiga.dtypes import Array
from tiga.kernels.runner import Degrees, Layout, Page
from tiga.paging.passes.loop_cache import LoopCache
from tiga.paging.passes.memory import PassMemory
from tiga.paging.passes.sources.base import SourceStrategy
from tiga.paging.passes.streams import Stream
from tiga.paging.topology.pages import Extent
from tiga.paging.topology.relations import Relation
from tiga.progress import Advance

_ABSENT = np.empty(0)  # a source field, until the strategy attaches it


class Taken(NamedTuple):
    extent: Extent
    offsets: Array | None  # valid until the slot's next page
    number: int
    slot: int


class PageLoader:
    """`take` is for one thread at a time. The other stages may run on many, each in its slot."""

    def __init__(
        self,
        memory: PassMemory,
        sources: SourceStrategy,
        relation: Relation | None,
        loop: LoopCache | None,
        advance: Advance,
    ) -> None:
        self._advance = advance
        self.memory, self.sources, self._relation = memory, sources, relation
        plan, inputs = memory.plan, memory.plan.workload.kernel.inputs
        streams = {x.name: Stream(x, memory) for x in plan.streams}
        self._columns = streams.pop("columns", None) or streams.pop("first_sources", None)
        self._reads = {name: x for name, x in streams.items() if not x.operand.is_result}
        self.writes = [x for x in streams.values() if x.operand.is_result]
        self._fixed = [
            memory.whole[name].reshape(x.shape) if x.attr == PARAM else _ABSENT
            for name, x in enumerate(inputs)
        ]
        first_offsets = None
        if (
            loop
            and sources.keeps_sources
            and not plan.workload.on_device
            and not plan.workload.tiles
        ):
            first_offsets = self._keep_first_rows(loop)
        window = memory.buffers.get("offset window", [None])[0]
        extents = sources.extents(plan, relation, window, first_offsets)
        self._extents: Iterator[tuple[int, Extent]] = enumerate(extents)

    def take(self, slot: int) -> Taken | None:
        """The next page, with a copy of its offsets unless later pages leave them as they are."""
        number, extent = next(self._extents, (0, None))
        if extent is None:
            return None
        report, offsets = self.memory.report, extent.offsets
        report.pages += 1
        self._advance(len(extent.edges) + len(extent.rows) * (not extent.suspend))
        report.split_rows += extent.suspend and not extent.resume
        if offsets is not None:
            takes_any = report.plan.workload.backend.takes_any_offsets
            if not (extent.is_kept and takes_any and report.plan.layout is Layout.CSR):
                offsets = extent.local_offsets(self.memory.buffers["offsets"][slot])
        return Taken(extent, offsets, number, slot)

    def load(self, taken: Taken) -> tuple[Taken, Page]:
        extent, offsets, number, slot = taken
        memory, layout, inputs = self.memory, self.memory.plan.layout, list(self._fixed)
        for name, stream in self._reads.items():
            inputs[int(name)] = stream.load(extent, slot)
        page = Page(len(extent.rows), inputs, [x.place(extent, slot) for x in self.writes], offsets)
        page.resume, page.suspend = extent.resume, extent.suspend
        if offsets is not None and memory.plan.workload.on_device:
            page.degrees = Degrees.of(offsets)
            if layout is not Layout.TILE:
                page.offsets = memory.send("offsets", slot, offsets)
        if (stream_of_columns := self._columns) and self._relation:
            page.columns = stream_of_columns.load(extent, slot)
            if layout is Layout.BAND:
                first = page.columns + extent.edges_before
                page.columns = memory.send("first_sources", slot, first)
            elif not self._are_checked(stream_of_columns, extent):
                self._relation.check_columns(page.columns, extent.edges.start)
        return taken, self.sources.attach(page, number, slot)

    def flush(self, taken: Taken, page: Page) -> None:
        for stream, values in zip(self.writes, page.outputs, strict=True):
            stream.flush(taken.extent, values)

    def _are_checked(self, columns: Stream, extent: Extent) -> bool:
        """Columns are checked on their way to a GPU, and into a loop's cache."""
        return not columns.operand.on_host or (columns.is_buffered and columns.is_kept(extent))

    def _keep_first_rows(self, loop: LoopCache) -> Array | None:
        """Returns the offsets. The graph comes first, since keeping it also saves checking it."""
        relation, columns, work = self._relation, self._columns, self.memory.work
        offsets = loop.first_rows(loop.checked(relation, "offsets"), work) if relation else None
        wanted = [(x, x.store) for x in self._reads.values() if x.store in loop.fixed]
        if relation and columns and self.memory.plan.layout is Layout.CSR:
            wanted.insert(0, (columns, loop.checked(relation, "columns")))
        for stream, source in wanted:
            fits = stream.is_buffered and source.shape[:1] == (stream.operand.rows,)
            if fits and (rows := loop.first_rows(source, work)) is not None:
                stream.keep(rows, len(rows))
        return offsets
