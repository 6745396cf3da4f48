"""What the executor hands to a back end, and what a back end offers."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import ClassVar

from tiga.compiler.kernel import Kernel
from tiga.dtypes import Array, NumpyDType
from tiga.storage.buffers import Workspace

BAND_ROWS = 32
"""Rows in a tile of a band. They share each block of sources while it is in the cache."""


class Layout(Enum):
    """How a page lists its edges."""

    ROWS = "rows"  # there are no edges
    CSR = "csr"  # `offsets` and `columns`
    BAND = "band"  # `offsets`; each row's sources are consecutive, and `columns` has its first
    TILE = "tile"  # `edge_rows` (ascending), `columns` and `positions`, an entry for each edge


@dataclass
class Page:
    """One launch. Rows and edges count from the page's own first.

    Under `Layout.TILE` the row outputs are the states, which the launch updates in place.
    """

    rows: int
    inputs: Sequence[Array]
    outputs: Sequence[Array]
    offsets: Array | None = None
    columns: Array | None = None
    edge_rows: Array | None = None
    positions: Array | None = None  # where an edge's values are in the edge inputs and outputs
    resume: bool = False  # the page's one row began in the page before
    suspend: bool = False  # it goes on in the next page, so it has no results yet


@dataclass
class Build:
    """What a back end made of a kernel."""

    backend: str
    code: dict[str, str] = field(default_factory=dict)
    compile_ms: float = 0.0
    cache_hit: bool = True


class Runner(ABC):
    """Runs one kernel over the pages of one pass, and keeps what carries over between them."""

    backend: ClassVar[str]
    build: Build

    def __init__(self, kernel: Kernel, layout: Layout, index_dtype: NumpyDType) -> None:
        self.kernel, self.layout, self.index_dtype = kernel, layout, index_dtype
        self.threads = 1
        self.pruned_tiles = 0

    @abstractmethod
    def start(self, workspace: Workspace) -> None:
        """Take the fixed memory that launches need."""

    @abstractmethod
    def launch(self, page: Page) -> None: ...

    @abstractmethod
    def totals(self) -> list[Array]:
        """Each total over all pages so far, in double precision and with all of its axes."""
