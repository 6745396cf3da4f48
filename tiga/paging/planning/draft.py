"""A plan in the making: what has been set aside, what is left, and how large pages can be."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import NamedTuple

from tiga.compiler.kernel import DST, EDGE, PARAM
from tiga.dtypes import NumpyDType, Shape
from tiga.kernels.runner import Allowance, Layout
from tiga.paging.planning.plan import BufferSpec, PageSize
from tiga.paging.planning.workload import Name, Operand, Place, Room, Workload
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.device.memory import Staging
from tiga.storage.memory.blocks import TOO_LARGE_TO_HOLD


class NoRoomError(MemoryError):
    """A plan does not fit. The tier that is short has the figures for the user's message."""

    def __init__(self, nbytes: int, what: str, on_host: bool = False, advice: str | None = None):
        super().__init__(f"{what} needs {nbytes} bytes")
        self.nbytes, self.what, self.on_host, self.advice = nbytes, what, on_host, advice


class PageCost(NamedTuple):
    """The bytes of a page for each row and each edge, and those that it takes at any size."""

    row: int = 0
    edge: int = 0
    fixed: int = 0

    def at(self, rows: int, edges: int) -> int:
        return self.fixed + rows * self.row + edges * self.edge

    def least(self, workload: Workload) -> int:
        return self.at(2, min(workload.tuning.block_edges, workload.edges))


class Offer(NamedTuple):
    """What a driver would like its pages to be, at the most."""

    nbytes: int  # of all the slots
    slots: int
    rows: int = UNLIMITED
    edges: int = UNLIMITED
    side_by_side: bool = False


class Draft:
    """A strategy and a driver add to it in turn. Whatever has a fixed size is charged at once."""

    def __init__(self, workload: Workload, room: Room, layout: Layout, index_dtype: NumpyDType):
        self.workload, self.room, self.layout, self.index_dtype = (
            workload,
            room,
            layout,
            index_dtype,
        )
        self.left, self.host_left = room.kernel_tier, room.host
        self.buffers: list[BufferSpec] = []
        self.streams: list[Operand] = []
        self.in_memory: set[Name] = set()
        self.on_host: set[Name] = set()
        self.copied: set[Name] = set()
        self.pinned: set[tuple[int, int]] = set()
        self.allowance = Allowance()
        self.staging: Staging | None = None
        self.result_bytes = 0
        for result in workload.operands(DST, EDGE, PARAM):
            if result.location.place is Place.NEW_HELD:
                self.keep(result)
        if self.left < 0:
            raise NoRoomError(self.result_bytes, "the result", advice=TOO_LARGE_TO_HOLD)

    # Setting memory aside.

    def add(self, buffer: BufferSpec) -> None:
        self.buffers.append(buffer)
        if buffer.per == PARAM and buffer.shared:
            self._charge(buffer.row_bytes, buffer.on_host)
        elif buffer.shared:
            self._charge(buffer.row_bytes * buffer.extra_rows, buffer.on_host)

    def reserve(self, name: Hashable, nbytes: int, per: str = PARAM, shared: bool = False) -> None:
        """For RAM that NumPy or a reader allocates by itself."""
        if nbytes:
            self.add(BufferSpec(name, per, (nbytes,), shared=shared, on_host=True))

    def add_sent(self, name: Hashable, per: str, row_shape: Shape, dtype: NumpyDType) -> None:
        """In a pass for a GPU: the array there, for rows that the host makes."""
        if self.workload.on_device:
            self.add(BufferSpec(("sent", name), per, row_shape, dtype, int(name == "offsets")))

    def keep(self, x: Operand, leaving: int = 0) -> bool:
        """Plan to have it whole in memory, and say whether that can be.

        It cannot if it lies elsewhere, or if that would leave fewer than `leaving` bytes.
        """
        location = x.location
        if location.place is Place.ELSEWHERE or x.name in self.in_memory:
            return x.name in self.in_memory
        is_new = location.place is not Place.IN_MEMORY
        nbytes = x.nbytes if is_new else location.evictable[1]
        if not is_new and location.evictable in self.pinned:
            nbytes = 0
        if nbytes and leaving and self._left(x.on_host) - nbytes < leaving:
            return False
        self._charge(nbytes, x.on_host)
        self.in_memory.add(x.name)
        self.result_bytes += nbytes * is_new
        if self.is_apart(x.on_host):
            self.on_host.add(x.name)
        else:
            self.pinned.add(location.evictable)
        return True

    def load(self, x: Operand) -> None:
        """Have it whole in memory: in place, or else as a copy."""
        if not self.keep(x):
            self.copied.add(x.name)
            shape = x.row_shape if x.role == PARAM else (x.rows, *x.row_shape)
            self.add(BufferSpec(x.name, PARAM, shape, x.dtype, shared=True, on_host=x.on_host))
            self.reserve((x.name, "scratch"), x.location.read_scratch, shared=True)

    def stream(self, x: Operand) -> None:
        """Let it go by with the pages: as views if it is kept in memory, else through buffers."""
        self.streams.append(x)
        if x.name not in self.in_memory:
            self.add(BufferSpec(x.name, x.role, x.row_shape, x.dtype, on_host=x.on_host))
            self.reserve((x.name, "scratch"), x.location.read_scratch)

    def add_kernel(self, scratches_per_slot: int = 0, slots: int = 0) -> None:
        """The kernel's own memory: a scratch for each thread, unless slots have their own."""
        workload = self.workload
        if not workload.backend.is_compiled_c:
            self.allowance = Allowance(nbytes=shares.KERNEL_BATCH(max(self.left, 0)))
        else:
            # A plan that the reducer rules out has no code, and is drafted only to compare.
            has_code = self.layout is not Layout.TILE or workload.kernel.takes_edges_in_any_order
            layout = self.layout if has_code else Layout.CSR
            scratch = workload.backend.scratch(workload.kernel, layout, self.index_dtype)
            threads = workload.threads
            if scratch.nbytes(threads) and not slots:
                affordable = shares.KERNEL_SCRATCH(self.left) // max(scratch.each, 1)
                threads = max(1, min(threads, affordable))
            count = scratches_per_slot * slots or threads
            self.allowance = Allowance(threads, count, scratch.nbytes(count))
        self._charge(self.allowance.nbytes, on_host=False)

    @property
    def pages_ahead(self) -> int:
        """How many pages are read while one is computed, each by a thread of its own."""
        tuning, asked = self.workload.tuning, self.workload.paging.prefetch_depth
        if asked is not None:
            return asked
        most = tuning.pages_ahead_of_device if self.workload.on_device else 0
        pages = shares.LARGE_PAGES(self.room.kernel_tier) // tuning.smallest_device_page
        return max(tuning.pages_ahead, min(most, pages - 1))

    def add_staging(self, readers: int) -> None:
        if self.workload.on_device:
            self.staging = Staging.within(self.host_left, self.room.pinned, readers)
            self._charge(math.prod(self.staging), on_host=True)

    def streamed_inputs(self) -> list[Operand]:
        return [x for x in self.streams if not x.is_result and x.name not in self.in_memory]

    def is_apart(self, on_host: bool) -> bool:
        """Whether such memory is in another tier than the kernel's."""
        return on_host and self.workload.on_device

    def _left(self, on_host: bool) -> int:
        return self.host_left if self.is_apart(on_host) else self.left

    def _charge(self, nbytes: int, on_host: bool) -> None:
        if self.is_apart(on_host):
            self.host_left -= nbytes
        else:
            self.left -= nbytes

    # Sizing pages.

    def page_cost(self, on_host: bool = False) -> PageCost:
        row = edge = fixed = 0
        for buffer in self.buffers:
            if self.is_apart(buffer.on_host) == on_host:
                nbytes, per = buffer.row_bytes, buffer.per
                row, edge = row + nbytes * (per == DST), edge + nbytes * (per == EDGE)
                fixed += nbytes * (1 if per == PARAM else buffer.extra_rows) * (not buffer.shared)
        return PageCost(row, edge, fixed)

    def pages(self, offer: Offer) -> PageSize:
        """The largest pages within the offer, with fewer slots if need be."""
        size = self._largest(offer, on_host=False)
        if self.workload.on_device:  # they must also fit in RAM, as far as the host works on them
            room = shares.LARGE_PAGES(self.host_left)
            if size.slots * self.page_cost(on_host=True).at(size.rows, size.edges) > room:
                return self._largest(Offer(room, size.slots, size.rows, size.edges), on_host=True)
        return size

    def _largest(self, offer: Offer, on_host: bool) -> PageSize:
        workload, cost, left = self.workload, self.page_cost(on_host), self._left(on_host)
        least = cost.least(workload)
        if least > left:
            total = self.room.host if on_host else self.room.kernel_tier
            raise NoRoomError(total - left + least, "the smallest plan for this pass", on_host)
        # Where fixed costs take most of what is offered, take more.
        room = max(offer.nbytes, min(2 * least * offer.slots, shares.LARGE_PAGES(left)), least)
        # Reading ahead is not worth shrinking pages to a few rows.
        slots = min(offer.slots, max(room // max(least, 1) // 2, 1))
        spare = room // slots - least
        per_row = cost.row + cost.edge * workload.edges / max(workload.rows, 1)
        rows = max(1, min(1 + int(spare / max(per_row, 1e-9)), workload.rows, offer.rows))
        spare -= (rows - 1) * cost.row
        edges = workload.tuning.block_edges + spare // cost.edge if cost.edge else workload.edges
        edges = min(edges, workload.edges, offer.edges, workload.tuning.most_page_edges)
        return PageSize(rows, edges, min(slots, math.ceil(fewest_pages(workload, rows, edges))))


def fewest_pages(workload: Workload, rows: int, edges: int) -> float:
    """How many pages of this size it takes if all are full."""
    return max(workload.rows / rows, workload.edges / max(edges, 1), 1)
