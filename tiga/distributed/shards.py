"""A rank's part of a graph, and the plan by which the ranks exchange the rows that they share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from tiga.compiler.ir import Node, leaf
from tiga.compiler.ops.indexing import Segment, gather
from tiga.compiler.ops.views import slice_
from tiga.distributed.collectives import Route, all_to_all
from tiga.distributed.operations import append_ghosts, halo_exchange
from tiga.distributed.placement import GraphPlacement, owned_ranges
from tiga.distributed.renumbering import renumbered
from tiga.distributed.runtime import DistributedRuntime
from tiga.distributed.team import Team, digest
from tiga.dtypes import Array
from tiga.paging.relations import Relation, index_dtype
from tiga.storage.blocks import Block, Spool
from tiga.storage.gfg import Store
from tiga.storage.rows import RowSource, spans
from tiga.storage.scope import current_scope

_SAMPLES, _SAMPLE = 16, 1 << 9
_SEALED, _SAMPLED, _HASHED = range(3)


@dataclass(frozen=True, eq=False)
class Shard:
    relation: Relation  # the owned rows; its sources are the owned ones, then the ghosts by id
    owned_sources: int
    route: Route
    requested: RowSource  # the owned sources that are ghosts elsewhere, rank by rank

    def with_ghosts(self, owned: Node, runtime: DistributedRuntime) -> Node:
        """A value for each of the relation's sources, from each rank's `owned` ones."""
        ghosts = halo_exchange(gather(owned, self._index()), self.route, runtime)
        return append_ghosts([owned, ghosts], 0)

    def from_ghosts(self, values: Node, combine: Segment, runtime: DistributedRuntime) -> Node:
        """For each owned source, the `values` that other ranks have for it, combined."""
        ghosts = slice_(values, 0, range(self.owned_sources, self.relation.num_src))
        returned = halo_exchange(ghosts, self.route.reversed(), runtime)
        return combine(returned, self._index(), self.owned_sources)

    def _index(self) -> Node:
        return leaf(self.requested.shape, self.requested.dtype, self.requested)


def shard_of(
    relation: Relation, store: Store | None, placement: GraphPlacement, team: Team
) -> Shard:
    """This rank's shard. All ranks plan theirs together, once."""
    if (key := ("shard", placement, team.rank, team.size)) not in relation.derived:
        relation.derived[key] = _plan(relation, store, placement, team)
    shard: Shard = relation.derived[key]
    return shard


def _plan(relation: Relation, store: Store | None, placement: GraphPlacement, team: Team) -> Shard:
    doing, memory = f"dividing a graph by {placement}", current_scope().memory
    with team.together(doing):
        placement.check_world(team.size)
        identity = _identity(relation, store)
        owned = owned_ranges(relation, placement, team.rank)
    with team.collective(doing):
        facts = team.gathered([*identity, owned["src"].start])
    _check_same_graph(facts[:, :-1])

    sharers = np.array(placement.sharers(team.rank))
    starts, receives = facts[sharers, -1], np.zeros(team.size, np.int64)
    requests = Spool(memory, dtype := index_dtype(relation.num_src))

    def request(ghosts: Array) -> None:
        if placement.halo_depth == 0:
            raise ValueError("the graph has edges between ranks, so its halo needs depth 1, not 0")
        owners = starts.searchsorted(ghosts, "right") - 1
        receives[sharers] += np.bincount(owners, minlength=len(sharers))
        requests.append(ghosts - starts[owners])

    with team.together(doing):
        local = renumbered(relation, owned, request)
    with team.collective(doing):
        sends = team.swapped(receives)
    name = f"the halo of graph {digest(facts.tobytes()) & 0xFFFFFFFF:08x}"
    route = Route(name, tuple(sends.tolist()), tuple(receives.tolist()))
    requested = Block.create(memory, (sum(route.sends),), dtype)
    all_to_all(team, route.reversed(), requests.finish(), requested)
    return Shard(local, len(owned["src"]), route, requested)


def _identity(relation: Relation, store: Store | None) -> list[int]:
    """The counts, how the contents were summed up, and their digest. Files are not read through."""
    counts = [relation.num_src, relation.num_dst, relation.num_edges]
    if store and store.seals:
        return [*counts, _SEALED, digest(repr(sorted(store.seals.items())).encode())]
    import xxhash

    state, is_sampled = xxhash.xxh3_64(), bool(store or relation.mirror)
    for source in (relation.offsets, relation.columns):
        step = max(source.size // _SAMPLES, _SAMPLE) if is_sampled else 1 << 13
        for begin, end in spans(source.size, step):
            page = source.rows(begin, min(begin + _SAMPLE, end) if is_sampled else end)
            state.update(page.astype(np.int64, copy=False).data)
    return [*counts, _SAMPLED if is_sampled else _HASHED, digest(state.digest())]


def _check_same_graph(identities: Array) -> None:
    first_of_kind: dict[int, int] = {}
    for rank, (*counts, kind, contents) in enumerate(identities.tolist()):
        other = first_of_kind.setdefault(kind, rank)
        if counts != identities[0, :3].tolist():
            cause = (
                f"rank 0 has (sources, destinations, edges) = {tuple(identities[0, :3].tolist())} "
                f"and rank {rank} has {tuple(counts)}"
            )
        elif contents != identities[other, -1]:
            cause = f"those of ranks {other} and {rank} have the same size but other contents"
        else:
            continue
        raise ValueError(f"the ranks have different graphs: {cause}; give all the same whole graph")
