"""A rank's part of a graph, and the plan by which the ranks exchange the rows that they share."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.ops.indexing import Segment, gather
from tiga.compiler.ops.views import slice_
from tiga.distributed.collectives import Route, all_to_all
from tiga.distributed.operations import append_ghosts, halo_exchange
from tiga.distributed.placement import GraphPlacement, owned_ranges
from tiga.distributed.renumbering import renumbered
from tiga.distributed.runtime import DistributedRuntime
from tiga.distributed.team import Team, digest
from tiga.dtypes import Array
from tiga.paging.execution.records import leaf
from tiga.paging.topology.relations import Derived, Relation, index_dtype
from tiga.storage.files.checksums import new_hash
from tiga.storage.formats.gfg import Store
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource, spans

_HASHED_AT_ONCE = 1 << 13


@dataclass(frozen=True, eq=False)
class Shard:
    relation: Relation  # the owned rows; its sources are the owned ones, then the ghosts by id
    owned_sources: int
    route: Route
    requested: RowSource  # the owned sources that are ghosts elsewhere, rank by rank

    def with_ghosts(self, owned: Node, name: str, runtime: DistributedRuntime) -> Node:
        """A value for each of the relation's sources, from each rank's `owned` ones."""
        route = replace(self.route, name=f"{name!r} in {self.route.name}")
        ghosts = halo_exchange(gather(owned, self._index()), route, runtime)
        return append_ghosts([owned, ghosts], 0)

    def from_ghosts(self, values: Node, combine: Segment, runtime: DistributedRuntime) -> Node:
        """For each owned source, the `values` that other ranks have for it, combined."""
        ghosts = slice_(values, 0, range(self.owned_sources, self.relation.num_src))
        returned = halo_exchange(ghosts, self.route.reversed(), runtime)
        return combine(returned, self._index(), self.owned_sources)

    def _index(self) -> Node:
        return leaf(self.requested)


_shards = Derived[Shard]()


def shard_of(
    relation: Relation, store: Store | None, placement: GraphPlacement, team: Team
) -> Shard:
    """This rank's shard. All ranks plan theirs together, once."""
    key = placement, team.rank, team.size
    return _shards.of(relation, lambda: _plan(relation, store, placement, team), key)


def _plan(relation: Relation, store: Store | None, placement: GraphPlacement, team: Team) -> Shard:
    doing, memory = f"dividing a graph by {placement}", current_scope().memory
    with team.together(doing):
        placement.check_world(team.size)
    with team.collective(doing):
        all_are_sealed = bool(team.gathered([int(bool(store and store.seals))]).all())
    with team.together(doing):
        fingerprint = _fingerprint(relation, store, all_are_sealed)
        owned = owned_ranges(relation, placement, team.rank)
    counts = relation.num_src, relation.num_dst, relation.num_edges
    with team.collective(doing):
        facts = team.gathered([*counts, fingerprint, owned["src"].start])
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


def _fingerprint(relation: Relation, store: Store | None, all_are_sealed: bool) -> int:
    """Of the store's checksums if every rank has some, and else of all the edges."""
    if all_are_sealed and store and store.seals:
        return digest(repr(sorted(store.seals.items())).encode())
    state = new_hash()
    for source in (relation.offsets, relation.columns):
        for begin, end in spans(source.size, _HASHED_AT_ONCE):
            state.update(source.rows(begin, end).astype(np.int64, copy=False).data)
    return digest(state.digest())


def _check_same_graph(identities: Array) -> None:
    """Each rank's row has its counts and then its fingerprint."""
    if not len(others := np.flatnonzero((identities != identities[0]).any(1))):
        return
    first, other = (tuple(identities[rank, :-1].tolist()) for rank in (0, others[0]))
    cause = (
        f"those of ranks 0 and {others[0]} have the same size but other contents"
        if first == other
        else f"rank 0 has (sources, destinations, edges) = {first} and rank {others[0]} has {other}"
    )
    raise ValueError(f"the ranks have different graphs: {cause}; give all the same whole graph")
