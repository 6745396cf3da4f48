"""`Graph.sample_neighbors`."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

import numpy as np

from tiga.borrowed import fingerprint
from tiga.compiler.ops.lookups import BoundsError
from tiga.dtypes import Array
from tiga.graphs import arguments
from tiga.graphs.attributes import Attributes
from tiga.graphs.sampling.caches import Caches
from tiga.graphs.sampling.sampler import KEYS, Sampler, checked_fanout
from tiga.graphs.sampling.weights import WeightTree
from tiga.kernels.threads import run_spans, thread_count
from tiga.paging.topology.relations import INT64, Derived, Relation
from tiga.storage import shares
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import spans
from tiga.tensors.operands import is_torch

_ROW_BYTES = 96  # of the temporaries of a row
_MOST_ROWS = 1 << 13  # of one task
_MOST_DRAWS = 1 << 20  # of one task, so that it ends soon after Ctrl-C

_trees = Derived[tuple[Hashable, WeightTree]]()
_caches = Derived[tuple[object, Caches]]()


def sample_neighbors(
    relation: Relation,
    attributes: Attributes,
    rows: Any,
    fanout: Any,
    replace: bool,
    weight: Any,
    seed: Any,
) -> tuple[Array, Array, Array]:
    """The results are the caller's own, outside the budget."""
    rows, fanout = _checked_rows(rows, relation.num_dst), checked_fanout(fanout, "fanout")
    key = np.random.default_rng(None if seed is None else arguments.count(seed, "seed"))
    tree = None if weight is None else _tree(relation, attributes, weight)
    sampler, scope = Sampler(relation, replace, tree), current_scope()
    nbytes = sum(each.nbytes for each in sampler.arrays)
    with Job(scope, nbytes, "sampling"), scope.memory.workspace("sampling") as work:
        caches = _caches_for(sampler, work)
        offsets, positions = _draws(sampler, caches, rows, fanout, int(key.integers(KEYS)), work)
        sources = scope.memory.lend(positions.shape, INT64)
        room = shares.SAMPLES(scope.memory.available())
        step = max(min(room // 8, len(positions)), 1)
        work.reserve(8 * step)
        for begin, end in spans(len(positions), step):
            sources[begin:end] = sampler.sources(caches, positions[begin:end])
    return offsets, sources, positions


def _caches_for(sampler: Sampler, work: Workspace) -> Caches:
    """The relation keeps them for the next call, until the budget needs their memory."""
    purpose = work.manager, [(each, each.resident) for each in sampler.arrays]
    known = _caches.get(sampler.relation)
    if known is None or known[0] != purpose:
        _caches.put(sampler.relation, known := (purpose, Caches(sampler.arrays, work)))
    known[1].pin(work, thread_count())
    return known[1]


def _draws(
    sampler: Sampler, caches: Caches, rows: Array, fanout: int, key: int, work: Workspace
) -> tuple[Array, Array]:
    """Count each row's draws, then make them."""
    threads, room = min(thread_count(), caches.readers), shares.SAMPLES(work.manager.available())
    step = min(room // (threads * _ROW_BYTES), _MOST_ROWS, _MOST_DRAWS // max(fanout, 1))
    step = max(min(step, len(rows)), 1)
    offsets = np.zeros(len(rows) + 1, INT64)

    def ranges(begin: int, end: int) -> Array:
        return sampler.ranges(caches, rows[begin:end].astype(INT64), fanout)

    def count(begin: int, end: int) -> None:
        offsets[begin + 1 : end + 1] = sampler.counts(ranges(begin, end), fanout)

    def draw(begin: int, end: int) -> None:
        keys = np.arange(key + begin, key + end)
        sampler.draw(caches, ranges(begin, end), keys, fanout, offsets[begin : end + 1], draws)

    with work.manager.reserve(threads * step * _ROW_BYTES, work.what):
        run_spans(count, len(rows), step, threads)
        if (total := offsets.sum(dtype=np.float64)) > KEYS // 8:
            raise MemoryError(f"the sample would have {total:.3g} edges; lower the fanout")
        draws = work.manager.lend((int(offsets.cumsum(out=offsets)[-1]),), INT64)
        run_spans(draw, len(rows), step, threads)
    return offsets, sampler.positions(caches, offsets, draws)


def _checked_rows(given: Any, count: int) -> Array:
    rows = np.asarray(given.cpu() if is_torch(given) else given)
    if rows.size and rows.dtype.kind not in "iu":
        advice = "np.flatnonzero(mask)" if rows.dtype == bool else "graph.rows_of(ids) for ids"
        raise TypeError(f"rows must be integers, not {rows.dtype}; pass {advice}")
    if rows.ndim != 1:
        raise ValueError(f"rows must have one axis, but has shape {rows.shape}")
    for row in (rows.min(), rows.max()) if rows.size else ():
        if not 0 <= row < count:
            raise BoundsError(f"rows has {row}, outside the graph's {count} rows")
    return rows


def _tree(relation: Relation, attributes: Attributes, weight: Any) -> WeightTree:
    """The relation keeps the latest. A field cannot change, but any other array is compared."""
    weights = arguments.edge_weights(relation, attributes, weight)
    is_field = any(weights is each for each in attributes.fields["edge"].values())
    identity = weights if is_field else (weights.dtype, fingerprint(weights))
    known = _trees.get(relation)
    if known is None or known[0] != identity:
        name = f"the weight {weight!r}" if isinstance(weight, str) else "weight"
        _trees.put(relation, known := (identity, WeightTree(weights, name)))
    return known[1]
