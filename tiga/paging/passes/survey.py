"""Finding out what the planner has to know: where a pass's arrays lie, and what room there is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache

from tiga.compiler.kernel import DST, SRC, Kernel
from tiga.compiler.message import Traversal
from tiga.dtypes import CPU, Device
from tiga.kernels.backends import chosen_backend
from tiga.kernels.threads import thread_count
from tiga.paging.coalescing import costs_by_page_size
from tiga.paging.outputs import Output
from tiga.paging.passes.sources.stripes import state_bytes
from tiga.paging.passes.sources.used import OnlyUsedSources
from tiga.paging.planning.planner import may_reorder, sources_shortfall, unpinned_cost
from tiga.paging.planning.tuning import tuning
from tiga.paging.planning.workload import (
    GraphSizes,
    Location,
    Paging,
    Place,
    Room,
    TileSizes,
    Vector,
    Workload,
)
from tiga.paging.topology import tile_cache
from tiga.paging.topology.device_copies import copy_on
from tiga.paging.topology.relations import Relation
from tiga.storage import shares
from tiga.storage.budgets import UNLIMITED
from tiga.storage.device.blocks import is_on
from tiga.storage.memory.blocks import BaseBlock, Block
from tiga.storage.memory.buffers import Tier
from tiga.storage.memory.scope import PAGE_ROWS, current_scope
from tiga.storage.memory.scratch import free_bytes
from tiga.storage.rows import RowSource
from tiga.storage.settings import integer_setting, positive_integer

_IN_MEMORY, _ELSEWHERE, _NEW, _NEW_SCRATCH, _NEW_HELD = map(Location, Place)


def paging_options(
    page_rows: int | None = None, prefetch: bool = True, prefetch_depth: int | None = None
) -> Paging:
    """A call's own settings, else the scope's, else the environment's, else the plan's."""
    scope = current_scope()
    if page_rows is None:
        page_rows = scope.page_rows or integer_setting("TIGA_PAGED_PAGE_ROWS") or PAGE_ROWS
    else:
        page_rows = positive_integer(page_rows, "page_rows")
    if prefetch_depth is None:
        depth = scope.prefetch_depth or integer_setting("TIGA_PAGED_PREFETCH_DEPTH")
    else:
        depth = positive_integer(prefetch_depth, "prefetch_depth")
    return Paging(page_rows, depth if prefetch else 0, page_rows != PAGE_ROWS)


def room(tier: Tier, free: int) -> Room:
    limit, host = tier.ledger.limit or 0, tier.host
    return (
        Room(free, limit) if tier is host else Room(free, limit, host.available(), host.pinned.free)
    )


def disk_room() -> int:
    """For scratch, within the budget and the file system. Rounded, so that plans can be reused."""
    memory = current_scope().memory
    left = max(memory.disk.free - memory.idle_bytes, 0)  # the pass may evict values too
    free = min(left, shares.FREE_DISK(free_bytes(memory.spill_dir)))
    return free - free % (1 << max(free.bit_length() - 4, 0))


def describe(
    kernel: Kernel,
    rows: int,
    traversal: Traversal | None,
    tier: Tier,
    inputs: Sequence[RowSource],
    outputs: Sequence[Output],
) -> Workload:
    device, blocks = tier.device, dict[int, int]()
    located, graph = _locations(inputs, device, tier, blocks), None
    if traversal:
        assert isinstance(traversal.relation, Relation)
        graph = _graph_sizes(traversal.relation, kernel.reads_sources, tier, blocks)
    return Workload(
        kernel,
        chosen_backend(device),
        rows,
        located,
        _result_locations(kernel, outputs, tier, blocks),
        graph,
        (traversal and traversal.paging) or Paging(UNLIMITED, paging_options().prefetch_depth),
        bool(traversal and traversal.deterministic),
        device is not CPU,
        thread_count() if device is CPU else 1,
        tuning.get(),
    )


def with_layouts(
    workload: Workload,
    room: Room,
    relation: Relation,
    inputs: Sequence[RowSource],
    is_repeated: bool,
    is_forecast: bool,
) -> Workload:
    """Add the facts that cost a read of the graph: tiles if sources fit, else how it uses them."""
    shortfall, width = _source_needs(workload, room)
    if shortfall:
        sources = [inputs[int(x.name)] for x in workload.operands(SRC)]
        workload = workload._replace(locality=costs_by_page_size(sources, relation.columns))
        used = OnlyUsedSources.count(workload, relation)
        return workload._replace(used_sources=used, disk=disk_room())
    can_unpack = workload.backend.unpacks_tiles
    if not (can_unpack and tile_cache.could_help(relation, width, workload.tuning)):
        return workload
    if not may_reorder(workload) or workload.kernel.has_edge_values:
        return workload
    held = sum(x.nbytes for x in workload.operands(DST) if x.location.place is Place.NEW_HELD)
    cost = unpinned_cost(workload)
    cost = cost._replace(row=cost.row + state_bytes(workload.kernel))
    free = room.kernel_tier - held - width * relation.num_src
    if is_repeated:
        tile_cache.note_use(relation)
    tiles = tile_cache.for_pass(relation, width, cost, free, workload.tuning)
    if not is_forecast:
        tile_cache.note_use(relation)
    if tiles is None:
        return workload
    sizes = len(tiles.stripes), tiles.rows, tiles.edges, tiles.tables.row_size
    return workload._replace(tiles=TileSizes(*sizes, tiles.has_sorted_rows))


@lru_cache(maxsize=1024)
def _source_needs(workload: Workload, room: Room) -> tuple[int, int]:
    return sources_shortfall(workload, room), sum(x.row_bytes for x in workload.operands(SRC))


def _locations(
    sources: Iterable[RowSource], device: Device, tier: Tier, blocks: dict[int, int]
) -> tuple[Location, ...]:
    """`blocks` numbers the evictable blocks, since several arrays may be views of one."""
    found = []
    for source in sources:
        if not (source.resident if device is CPU else is_on(source, device)):
            found.append(Location(Place.ELSEWHERE, read_scratch=source.read_scratch))
            continue
        block = source
        while (base := getattr(block, "base", None)) is not None:
            block = base
        if nbytes := tier.idle.get(id(block)):
            number = blocks.setdefault(id(block), 1 + len(blocks))
            found.append(Location(Place.IN_MEMORY, (number, nbytes), source.read_scratch))
        else:
            found.append(_IN_MEMORY)
    return tuple(found)


def _graph_sizes(
    relation: Relation, reads_sources: bool, tier: Tier, blocks: dict[int, int]
) -> GraphSizes:
    names, vectors = ["offsets", "columns"], []
    sources = [relation.offsets, relation.columns]
    if relation.first_sources:
        names, sources = [*names, "first_sources"], [*sources, relation.first_sources]
    on_host = _locations(sources, CPU, tier.host, blocks)
    for name, source, location in zip(names, sources, on_host, strict=True):
        on_device = None
        if tier.device is not CPU and (reads_sources or name == "offsets"):
            copy = copy_on(relation, name, tier)
            (on_device,) = _locations([copy], tier.device, tier, blocks)
            if isinstance(copy, BaseBlock) and not copy.is_in_tier:
                on_device = on_device._replace(place=Place.NEW)
        vectors.append(Vector(source.dtype, location, on_device))
    return GraphSizes(relation.num_src, relation.columns.shape[0], *vectors)


def _result_locations(
    kernel: Kernel, outputs: Sequence[Output], tier: Tier, blocks: dict[int, int]
) -> tuple[Location, ...]:
    found, first_edge = [], len(kernel.row_outputs)
    for index, output in enumerate(outputs):
        per_edge = 0 <= index - first_edge < len(kernel.edge_outputs)
        sink, replaced = output.sink, output.replaces
        if isinstance(sink, RowSource) and sink.lent:
            found += _locations([sink], tier.device, tier, blocks)
        elif (sink and not (per_edge and kernel.reverse)) or (
            output.device is not tier.device and output.device != tier.device
        ):
            found.append(_ELSEWHERE)
        elif isinstance(replaced, Block) and replaced.resident:
            found += _locations([replaced], CPU, tier, blocks)
        elif output.held and not sink:
            found.append(_NEW if tier.lru else _NEW_HELD)
        else:
            found.append(_NEW_SCRATCH if per_edge and tier.device is CPU else _NEW)
    return tuple(found)
