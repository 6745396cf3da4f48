"""Degrees and locality of a relation, each from one streaming pass and then remembered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import numpy as np

from tiga.dtypes import CPU, Array, Device, float64
from tiga.graphs.arguments import elements
from tiga.kernels.threads import run_tasks, thread_count
from tiga.kernels.toolchain import routine
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology import tile_cache
from tiga.paging.topology.degrees import DegreeCounter
from tiga.paging.topology.device_copies import copy_on
from tiga.paging.topology.device_sorting import in_degrees_on, out_degrees_on
from tiga.paging.topology.pages import degree_chunks
from tiga.paging.topology.relations import INT64, Checked, Derived, Relation
from tiga.storage import shares
from tiga.storage.device.memory import device_tier
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import Appender, RowSource, spans
from tiga.storage.strided import page_bytes
from tiga.tensors.creation import adopt, from_source
from tiga.tensors.tensor import Tensor

_COUNTING = Path(__file__).with_name("counting.c")
_EDGES_PER_THREAD = 1 << 15
_degree_counts, _span_ratios = Derived[dict[int, int]](), Derived[float]()


def degree_counts(relation: Relation) -> dict[int, int]:
    """How many rows have each degree that occurs."""

    def count() -> dict[int, int]:
        counts: Counter[int] = Counter()
        with closing(degree_chunks(relation)) as chunks:
            for degrees in chunks:
                values, rows = np.unique(degrees, return_counts=True)
                counts.update(dict(zip(values.tolist(), rows.tolist(), strict=True)))
        return dict(sorted(counts.items()))

    return dict(_degree_counts.of(relation, count))


def in_degrees(relation: Relation, device: Device = CPU) -> RowSource:
    if counted := in_degrees_on(device, relation):
        return counted
    block = Block.create(current_scope().memory, (relation.num_dst,), INT64)
    append = Appender(block)
    with closing(degree_chunks(relation)) as chunks:
        for degrees in chunks:
            append(degrees)
    return block


def out_degrees(relation: Relation, device: Device = CPU) -> RowSource:
    """The host counts from the graph's tiles, or in place if the counts fit, or by sorting."""
    if relation.mirror:
        return in_degrees(relation.mirror(), device)
    if counted := out_degrees_on(device, relation):
        return counted
    memory, columns = current_scope().memory, relation.columns
    block = Block.create(
        memory, (relation.num_src,), INT64, room=shares.DEGREE_COUNTS(memory.available())
    )
    with memory.workspace("counting out-degrees") as work:
        counts = work.pin(block)
        if tiles := tile_cache.existing(relation):
            tiles.count_sources(relation.num_src, block, work)
            return block
        step = max(1, min(columns.size, page_bytes(memory) // columns.dtype.itemsize))
        buffer = work.array(step, columns.dtype)
        work.reserve(columns.read_scratch)

        def sources() -> Iterator[Array]:
            for begin, end in spans(columns.size, step):
                relation.check_columns(page := columns.rows(begin, end, buffer), begin)
                yield page

        if counts is not None:
            counts[...] = 0
            for page in sources():
                _count(page, counts)
            return block
        sorter = work.enter_context(
            Sorter(memory, shares.SORT(memory.available()), [], work.what, columns.size)
        )
        for page in sources():
            sorter.add(page)
        counter = DegreeCounter(relation.num_src, Appender(block))
        for (keys,) in sorter.sorted():
            counter.add(keys)
        counter.finish()
    return block


def out_weights(relation: Relation, weights: Tensor) -> Tensor:
    """Added up in place if the sums fit in memory, and by sorting the sources if not."""
    memory, weights = current_scope().memory, adopt(weights, "weights")
    if weights.shape != (shape := (relation.num_edges,)):
        raise ValueError(f"weights has shape {weights.shape}, but needs {shape}: one for each edge")
    columns: RowSource = Checked(relation, "columns", relation.columns.dtype)
    if weights.device is not CPU:
        columns = copy_on(relation, "columns", device_tier(weights.device))
    fits = 8 * relation.num_src <= shares.DEGREE_COUNTS(memory.available())
    if weights.requires_grad or weights.device is not CPU or not fits:
        sources = from_source(columns, device=weights.device)
        return weights.astype(float64).segment_sum(sources, relation.num_src)
    rows = elements(weights, "weights")
    block = Block.create(memory, (relation.num_src,), float64.dtype, room=8 * relation.num_src)
    with memory.workspace("adding up the weights") as work:
        sums = work.pin(block)
        assert sums is not None
        sums[...] = 0
        step = max(1, page_bytes(memory) // 32)
        work.reserve(columns.read_scratch + rows.read_scratch + 32 * step)
        weigh = routine(_COUNTING, f"weigh_{columns.dtype}")
        for begin, end in spans(relation.num_edges, step):
            page = rows.rows(begin, end).astype(np.float64, copy=False)
            weigh(columns.rows(begin, end), end - begin, page, sums)
    return from_source(block, device=weights.device)


def _count(columns: Array, counts: Array) -> None:
    parts = np.array_split(columns, max(1, min(thread_count(), len(columns) // _EDGES_PER_THREAD)))
    count = routine(_COUNTING, f"count_{columns.dtype}")
    run_tasks(lambda part, _: count(parts[part], len(parts[part]), counts), len(parts), len(parts))


def span_ratio(relation: Relation, samples: int) -> float:
    """The mean of |source - destination| over evenly spread rows, over the larger node count."""

    def measure() -> float:
        rows = np.unique(
            np.linspace(0, relation.num_dst - 1, min(samples, relation.num_dst)).astype(int)
        )
        step, distance, edges = max(1, page_bytes(current_scope().memory) // 32), 0.0, 0
        for row in rows.tolist():
            relation.check_offsets(bounds := relation.offsets.rows(row, row + 2), row)
            first, last = bounds.tolist()
            for begin, end in spans(last - first, step):
                columns = relation.columns.rows(first + begin, first + end)
                relation.check_columns(columns, first + begin)
                distance += float(np.abs(columns - float(row)).sum())
            edges += last - first
        return distance / max(edges * max(relation.num_src, relation.num_dst), 1)

    return _span_ratios.of(relation, measure, samples)
