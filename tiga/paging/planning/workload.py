"""What the planner is told: a kernel, the sizes of its arrays, where they lie, and the room."""

from __future__ import annotations

import math
from enum import StrEnum
from typing import NamedTuple

from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, Kernel
from tiga.dtypes import NumpyDType, Shape
from tiga.kernels.runner import Runner
from tiga.paging.planning.tuning import Tuning
from tiga.storage.budgets import UNLIMITED

Name = int | str
"""An array of a pass: the kernel's inputs and then its results by number, the graph's by name."""


class Place(StrEnum):
    IN_MEMORY = "in memory"  # of the tier that needs it, so it can be used where it is
    ELSEWHERE = "elsewhere"  # it has to be read, or written
    NEW = "new"  # it does not exist yet, and goes to disk if it is large
    NEW_SCRATCH = "new scratch"  # the engine's own edge values, which go to disk unless tiny
    NEW_HELD = "new and held"  # a user's result, which has to be in memory


class Location(NamedTuple):
    """Where one array lies."""

    place: Place
    evictable: tuple[int, int] = (0, 0)  # the block that pinning it holds back: a number, its bytes
    read_scratch: int = 0


class Operand(NamedTuple):
    """One array of a pass. Its role says what its first axis counts; a parameter has one row."""

    name: Name
    role: str
    rows: int
    row_shape: Shape
    dtype: NumpyDType
    location: Location
    is_result: bool = False
    on_host: bool = False  # the host works on it, also in a pass for a GPU

    @property
    def row_bytes(self) -> int:
        return math.prod(self.row_shape) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.rows * self.row_bytes


class Vector(NamedTuple):
    """One of a graph's arrays."""

    dtype: NumpyDType
    location: Location
    on_device: Location | None = None  # of its copy, in a pass for a GPU


class GraphSizes(NamedTuple):
    num_src: int
    num_edges: int
    offsets: Vector
    columns: Vector
    first_sources: Vector | None = None  # of a band


class TileSizes(NamedTuple):
    """The graph's cached tiles. `rows` and `edges` are those of the largest stripe."""

    stripes: int
    rows: int
    edges: int
    table: int  # the length of the table that says where a stripe's tiles are
    has_sorted_rows: bool = False


class Paging(NamedTuple):
    """What the user asks of pages: at most so many rows, and so many read ahead."""

    page_rows: int = UNLIMITED
    prefetch_depth: int | None = None  # None leaves it to the plan
    insists: bool = False  # on `page_rows`, even where everything is in memory


class Room(NamedTuple):
    """The bytes that a pass may take."""

    kernel_tier: int  # RAM, or the GPU's memory
    limit: int = 0  # the whole budget of that tier, for advice
    host: int = UNLIMITED  # RAM, in a pass for a GPU
    pinned: int = UNLIMITED


class Workload(NamedTuple):
    """One pass of `kernel` over `rows` rows. Equal workloads get equal plans in the same room."""

    kernel: Kernel
    backend: type[Runner]
    rows: int
    inputs: tuple[Location, ...]
    results: tuple[Location, ...]
    graph: GraphSizes | None = None
    paging: Paging = Paging()
    deterministic: bool = False
    on_device: bool = False
    threads: int = 1
    tuning: Tuning = Tuning()
    tiles: TileSizes | None = None
    locality: tuple[tuple[int, float], ...] = ()
    """For pages of so many edges, ascending: what reading their sources costs, in bytes an edge."""
    used_sources: int = 0  # those that an edge comes from, if it may pay to leave out the others
    disk: int = UNLIMITED  # the bytes of scratch that it may write

    @property
    def edges(self) -> int:
        return self.graph.num_edges if self.graph else 0

    @property
    def largest_page(self) -> int:
        return self.tuning.largest_device_page if self.on_device else self.tuning.largest_page

    @property
    def counts(self) -> dict[str, int]:
        """The rows of an array, by its role."""
        num_src, edges = self.graph[:2] if self.graph else (0, 0)
        return {DST: self.rows, SRC: num_src, EDGE: edges, PARAM: 1}

    def operands(self, *roles: str) -> list[Operand]:
        """The kernel's inputs and results in these roles."""
        kernel, rows = self.kernel, self.counts
        kinds = [x.attr for x in kernel.inputs] + [DST] * len(kernel.row_outputs)
        kinds += [EDGE] * len(kernel.edge_outputs) + [PARAM] * len(kernel.totals)
        shapes = [x.shape for x in (*kernel.inputs, *kernel.row_outputs, *kernel.edge_outputs)]
        shapes += [
            tuple(n for axis, n in enumerate(x.value.shape) if axis not in x.axes)
            for x in kernel.totals
        ]
        every = zip(
            kinds, shapes, kernel.inputs + kernel.results, self.inputs + self.results, strict=True
        )
        return [
            Operand(name, role, rows[role], shape, x.dtype, location, name >= len(self.inputs))
            for name, (role, shape, x, location) in enumerate(every)
            if role in roles
        ]

    def vector(self, name: str, on_host: bool = True) -> Operand:
        """One of the graph's arrays, as the host sees it or else as the kernel does."""
        vector: Vector = getattr(self.graph, name)
        role, rows = (EDGE, self.edges) if name == "columns" else (DST, self.rows)
        location = vector.location if on_host else vector.on_device or vector.location
        rows += name == "offsets"
        return Operand(name, role, rows, (), vector.dtype, location, on_host=on_host)
