"""Sorting, transposing and counting edges on a GPU, with Torch's own functions.

Each function gives None for the CPU, and if the work does not fit on the device. The caller then
streams it through the host.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import CPU, Device, DeviceArray, NumpyDType
from tiga.paging.topology.device_copies import copy_on, degrees_of
from tiga.paging.topology.relations import INT32, INT64, Relation
from tiga.storage import shares
from tiga.storage.device.blocks import DeviceBlock, extremes
from tiga.storage.device.memory import DeviceWorkspace, device_tier
from tiga.storage.rows import RowSource

_LONGEST_SORT = (1 << 31) - 1  # that Torch takes
_SORT_SCRATCH = 24  # bytes for each key: Torch's positions, and a second copy of them and the keys


class Types(NamedTuple):
    """Of a sorted relation's columns, and of its order if it is to have one."""

    columns: NumpyDType
    order: NumpyDType | None


def sorted_on(
    device: Device,
    sources: RowSource | None,
    destinations: RowSource,
    counts: tuple[int, int],
    types: Types,
    operation: str,
) -> Relation | None:
    """Edges grouped by destination, stably. Without `sources`, each edge's is its own position.

    `counts` has the numbers of sources and destinations. An id beyond them fails `operation`.
    """
    ends = [(x, n) for x, n in zip((sources, destinations), counts, strict=True) if x is not None]
    nbytes = _bytes_to_sort(destinations, counts[1])
    if not _may_sort(device, destinations) or not _fits(device, [x for x, _ in ends], nbytes):
        return None
    with _workspace(device, "sorting edges") as work:
        arrays = [work.load(index) for index, _ in ends]
        for array, (_, count) in zip(arrays, ends, strict=True):
            check_bounds(extremes(array, work), count, operation)

        def write_columns(order: DeviceArray, columns: DeviceArray) -> None:
            if sources is not None:
                taken = work.array(sources.size, sources.dtype)
                work.accelerator.call("index_select", arrays[0], 0, order, out=taken)
            _convert(order if sources is None else taken, columns, work)

        return _sorted(arrays[-1], destinations.dtype, counts, types, write_columns, work)


def transposed_on(device: Device, relation: Relation, types: Types) -> Relation | None:
    nbytes = _bytes_to_sort(relation.columns, relation.num_src)
    if not _may_sort(device, relation.columns):
        return None
    if not (copies := _copies_beside(device, relation, ("offsets", "columns"), nbytes)):
        return None
    with _workspace(device, "transposing") as work:
        offsets, keys = map(work.load, copies)

        def write_columns(order: DeviceArray, rows: DeviceArray) -> None:
            options = {"right": True, "out_int32": types.columns == INT32}
            work.accelerator.call("searchsorted", offsets[1:], order, out=rows, **options)

        counts = relation.num_dst, relation.num_src
        return _sorted(keys, relation.columns.dtype, counts, types, write_columns, work)


def in_degrees_on(device: Device, relation: Relation) -> RowSource | None:
    if not (copies := _copies_beside(device, relation, ["offsets"], 8 * relation.num_dst)):
        return None
    with _workspace(device, "counting in-degrees") as work:
        offsets, (block, degrees) = work.load(copies[0]), _new(relation.num_dst, INT64, work)
        work.accelerator.call("sub", offsets[1:], offsets[:-1], out=degrees)
    return block


def out_degrees_on(device: Device, relation: Relation) -> RowSource | None:
    if not (copies := _copies_beside(device, relation, ["columns"], 8 * relation.num_src + 8)):
        return None
    with _workspace(device, "counting out-degrees") as work:
        columns, (block, degrees) = work.load(copies[0]), _new(relation.num_src, INT64, work)
        call = work.accelerator.call
        call("zeros", (relation.num_src,), out=degrees)
        call("ones", (1,), out=(one := work.array(1, INT64)))
        call("index_add", degrees, 0, columns, one.expand(len(columns)), out=degrees)
    return block


def _sorted(
    keys: DeviceArray,
    key_dtype: NumpyDType,
    counts: tuple[int, int],
    types: Types,
    write_columns: Callable[[DeviceArray, DeviceArray], None],
    work: DeviceWorkspace,
) -> Relation:
    """`write_columns` gets where each edge was before the sort, and the array to fill."""
    (num_src, num_dst), edges, call = counts, len(keys), work.accelerator.call
    ascending, order = work.array(edges, key_dtype), work.array(edges, INT64)
    rows, (offsets, starts) = work.array(num_dst + 1, INT64), _new(num_dst + 1, INT64, work)
    with work.manager.reserve(_SORT_SCRATCH * edges, work.what):
        call("sort", keys, out=(ascending, order), stable=True)
        call("arange", num_dst + 1, out=rows)
        call("searchsorted", ascending, rows, out=starts)
    columns, array = _new(edges, types.columns, work)
    write_columns(order, array)
    relation = Relation(num_src, offsets, columns, trusted=True)
    if types.order is not None:
        relation.order, array = _new(edges, types.order, work)
        _convert(order, array, work)
    return relation


def _bytes_to_sort(keys: RowSource, rows: int) -> int:
    """The results of each edge take the place of the sort's scratch."""
    return keys.nbytes + (8 + _SORT_SCRATCH) * keys.size + 16 * (rows + 2)


def _may_sort(device: Device, keys: RowSource) -> bool:
    return device is not CPU and 0 < keys.size <= _LONGEST_SORT


def _fits(device: Device, inputs: Sequence[RowSource], nbytes: int) -> bool:
    tier = device_tier(device)
    with tier.workspace("a look at the budget") as work:  # what is pinned is not available
        absent = [x for x in inputs if work.pin(x) is None]
        return nbytes + sum(x.nbytes for x in absent) <= shares.DEVICE_ROUTINE(tier.available())


def _copies_beside(
    device: Device, relation: Relation, names: Sequence[str], nbytes: int
) -> list[RowSource] | None:
    """Those arrays of the relation, checked, if they and `nbytes` more fit on the device."""
    if device is CPU or not relation.num_edges:
        return None
    copies = [copy_on(relation, name, device_tier(device)) for name in names]
    if not _fits(device, copies, nbytes):
        return None
    if "offsets" in names:
        degrees_of(relation, device_tier(device))
    return copies


@contextmanager
def _workspace(device: Device, what: str) -> Iterator[DeviceWorkspace]:
    """The host waits at its end, since a graph may next be used on any stream."""
    with device_tier(device).workspace(what) as work:
        yield work
        work.accelerator.wait(work.accelerator.record())


def _new(length: int, dtype: NumpyDType, work: DeviceWorkspace) -> tuple[DeviceBlock, DeviceArray]:
    block = DeviceBlock.create(work.manager, (length,), dtype, room=length * dtype.itemsize)
    return block, work.load(block)


def _convert(values: DeviceArray, out: DeviceArray, work: DeviceWorkspace) -> None:
    work.accelerator.call("add", values, 0, out=out)
