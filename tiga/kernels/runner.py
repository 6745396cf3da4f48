"""What the executor hands to a back end, and what a back end offers.

On a GPU, a page's inputs, outputs, offsets, columns and positions, and a tile's states, are
contiguous Torch tensors on the current device. All else stays on the host, so that a launch only
queues work on the current stream and never waits for the device.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from typing import ClassVar, NamedTuple

import numpy as np

from tiga.compiler.kernel import Kernel
from tiga.compiler.ops.reductions import widest
from tiga.dtypes import Array, NumpyDType
from tiga.storage.memory.buffers import Workspace

BAND_ROWS = 32
"""Rows in a tile of a band. They share each block of sources while it is in the cache."""
SHARES = 64
ENTRIES_AHEAD = 128
"""A kernel looks this far past a tile's last entry and position, to prefetch. Any values do."""
PACKED = np.dtype(np.uint8)
"""In place of int64 entries: uint32 ones, delta-coded as `c/unpacking.h` describes.

Their blocks fit in the CPU's cache.
"""
FRAME = 2048
"""Packed entries that unpack together."""
SMALL_SCRATCH = 4096
_SMALL_STATE = 16  # bytes


class Layout(StrEnum):
    """How a page lists its edges."""

    ROWS = "rows"  # there are no edges
    CSR = "csr"  # `offsets` and `columns`
    BAND = "band"  # `offsets`; each row's sources are consecutive, and `columns` has its first
    TILE = "tile"  # `tile`; `columns` has each edge's row and column, packed into one entry


class Tile(NamedTuple):
    """Edges of a stripe for some consecutive blocks of sources, sorted by block and then by row.

    An entry is `row << shift | column`, where the column counts from the start of its block.
    """

    shift: int
    bounds: Array  # where each block's entries start, and where the last one's end
    shares: Array  # rows that cut the stripe into `SHARES` parts with as many edges
    states: Sequence[Array] = ()  # of the stripe's rows, which launches update in place
    opens: bool = True  # the stripe's first launch
    closes: bool = True  # its last, which finishes the rows
    frames: Array | None = None  # of packed entries: where each starts, and the last one ends


def tile_state_dtypes(kernel: Kernel) -> list[NumpyDType]:
    """Small states wait between tiles in double precision. Larger ones would shorten the stripe."""
    is_small = sum(state.nbytes for state in kernel.states) <= _SMALL_STATE
    return [widest(state.dtype) if is_small else state.dtype for state in kernel.states]


@dataclass(frozen=True)
class Degrees:
    """What a GPU's schedule is chosen from."""

    edges: int
    longest: int  # no row has more edges

    @classmethod
    def of(cls, offsets: Array) -> Degrees:
        return cls(int(offsets[-1] - offsets[0]), int(np.diff(offsets).max(initial=0)))


@dataclass
class Page:
    """One launch. Rows and edges count from the page's own first."""

    rows: int
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    offsets: Array | None = None
    columns: Array | None = None
    tile: Tile | None = None
    positions: Array | None = None  # where an entry's values are in the edge inputs and outputs
    resume: bool = False  # the page's one row began in the page before
    suspend: bool = False  # it goes on in the next page, so it has no results yet
    degrees: Degrees | None = None  # of `offsets`, if those are on a device
    scratch: int | None = None  # if it is to run on the calling thread alone


@dataclass(frozen=True)
class Schedule:
    """How one GPU kernel divides its work: each program takes `rows` by `edges` at a time."""

    family: str
    rows: int
    edges: int
    warps: int


@dataclass
class Build:
    """What a back end made of a kernel."""

    backend: str
    code: Mapping[str, str] = field(default_factory=dict)  # a stage may be compiled when it is read
    compile_ms: float = 0.0
    cache_hit: bool = True
    schedules: list[Schedule] = field(default_factory=list)  # of a GPU's launches so far


class Scratch(NamedTuple):
    """The bytes that compiled C needs for each launch under way, and for all of them together."""

    each: int
    shared: int

    def nbytes(self, count: int) -> int:
        """To reserve: nothing for a few kilobytes, which do not grow with the data."""
        nbytes = count * self.each + self.shared
        return nbytes if nbytes > SMALL_SCRATCH else 0


class Allowance(NamedTuple):
    """What the plan gives a runner."""

    threads: int = 1
    scratches: int = 1  # for compiled C: one for each launch that may be under way
    nbytes: int = 0  # the most that it may take


class Runner(ABC):
    """Runs one kernel over the pages of one pass, and keeps what carries over between them."""

    backend: ClassVar[str]
    build: Build
    pruned_tiles = 0
    is_compiled_c: ClassVar[bool] = False
    works_in_place: ClassVar[bool] = False  # an output may be an input, if the kernel is by element
    takes_any_offsets: ClassVar[bool] = False  # those of CSR may be int32, and start at any value
    unpacks_tiles: ClassVar[bool] = False  # its entries may be `PACKED`

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        self.kernel, self.layout, self.index_dtype = kernel, layout, index_dtype

    @classmethod
    def scratch(cls, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> Scratch:
        """Only compiled C has fixed needs. The others adapt to their allowance."""
        raise NotImplementedError(cls.backend)

    @abstractmethod
    def start(self, workspace: Workspace, allowance: Allowance) -> None:
        """Begin a pass: take memory from the tier that holds the pages, and clear the totals."""

    @abstractmethod
    def launch(self, page: Page) -> None: ...

    @abstractmethod
    def totals(self) -> list[Array]:
        """Each total over all pages so far, in double precision and with all of its axes.

        They are on the host, so this waits for the launches if there are any totals.
        """
