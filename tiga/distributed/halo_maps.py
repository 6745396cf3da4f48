"""Halos spelled out id by id, for programs that exchange bytes of their own."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from tiga.distributed.placement import check_rank, even_share, is_count
from tiga.distributed.team import Team
from tiga.distributed.transports import NeighborTransport
from tiga.dtypes import Array
from tiga.paging.topology.relations import Relation
from tiga.storage.rows import InMemory
from tiga.storage.settings import positive_integer

Ids = tuple[int, ...]
IdsByPeer = tuple[tuple[int, Ids], ...]
Bytes = bytes | bytearray | memoryview


@dataclass(frozen=True)
class HaloMap:
    """The entities that a rank owns, the ghosts that it needs, and who exchanges which."""

    rank: int
    world_size: int
    owned_begin: int
    owned_end: int
    ghost_ids: Ids
    receive_from: IdsByPeer
    send_to: IdsByPeer

    def __post_init__(self) -> None:
        check_rank(self.rank, self.world_size)
        if not 0 <= self.owned_begin <= self.owned_end:
            raise ValueError(f"{self.owned_begin} to {self.owned_end} is no range of entities")
        for lists in (self.receive_from, self.send_to):
            peers = [peer for peer, _ in lists]
            if len(set(peers) & set(range(self.world_size)) - {self.rank}) != len(peers):
                raise ValueError(f"rank {self.rank} cannot exchange with the ranks {peers}")
        if sorted(each for _, ids in self.receive_from for each in ids) != list(self.ghost_ids):
            raise ValueError("ghost_ids must be the ids of receive_from, in ascending order")
        for peer, ids in self.send_to:
            if ids and not self.owned_begin <= min(ids) <= max(ids) < self.owned_end:
                raise ValueError(
                    f"rank {peer} requests ids from {min(ids)} to {max(ids)}, but rank {self.rank} "
                    f"owns only [{self.owned_begin}, {self.owned_end})"
                )

    @property
    def owned_entities(self) -> int:
        """How many entities the rank owns."""
        return self.owned_end - self.owned_begin

    @property
    def ghost_entities(self) -> int:
        """How many entities of other ranks it needs."""
        return len(self.ghost_ids)

    def bytes_for(self, itemsize: int, trailing_elements: int = 1) -> int:
        """The bytes that the rank receives in one exchange of a field."""
        return (
            self.ghost_entities
            * positive_integer(itemsize, "itemsize")
            * positive_integer(trailing_elements, "trailing_elements")
        )


@dataclass(frozen=True)
class HaloBuffer:
    """The values of a rank's ghosts: `element_bytes` of `data` for each of `ids`, in order."""

    ids: Ids
    data: bytes
    element_bytes: int

    @cached_property
    def _places(self) -> dict[int, int]:
        return {entity: place * self.element_bytes for place, entity in enumerate(self.ids)}

    def value_bytes(self, entity: int) -> bytes:
        """The value of one ghost. Any other entity is a KeyError."""
        if entity not in self._places:
            raise KeyError(f"entity {entity} is not a ghost of this rank")
        return self.data[self._places[entity] : self._places[entity] + self.element_bytes]


def derive_halo_map(
    row_ptr: Sequence[int],
    col_idx: Sequence[int],
    *,
    num_entities: int,
    world_size: int,
    rank: int,
    peer_requests: Sequence[Sequence[int]] | None = None,
) -> HaloMap:
    """The ghosts of `rank`, from its rows. `peer_requests[p]` has what rank `p` wants of it."""
    check_rank(rank, world_size)
    offsets, columns = _checked_csr(row_ptr, col_idx, num_entities)
    halo = _receiving(offsets, columns, rank, world_size)
    if peer_requests is None:
        return halo
    if len(peer_requests) != world_size:
        raise ValueError(
            f"peer_requests needs a list for each of {world_size} ranks, not {len(peer_requests)}"
        )
    requests = (np.unique(_integers(ids, "peer_requests")).tolist() for ids in peer_requests)
    send_to = [(peer, tuple(ids)) for peer, ids in enumerate(requests) if ids and peer != rank]
    return replace(halo, send_to=tuple(send_to))


def collective_halo_maps(
    row_ptr: Sequence[int], col_idx: Sequence[int], *, num_entities: int, world_size: int
) -> tuple[HaloMap, ...]:
    """The maps of all ranks, in which each sends what the others receive."""
    ranks = range(positive_integer(world_size, "world_size"))
    offsets, columns = _checked_csr(row_ptr, col_idx, num_entities)
    halos = [_receiving(offsets, columns, rank, world_size) for rank in ranks]
    send_to: list[list[tuple[int, Ids]]] = [[] for _ in ranks]
    for halo in halos:
        for owner, ids in halo.receive_from:
            send_to[owner].append((halo.rank, ids))
    return tuple(replace(halo, send_to=tuple(send_to[halo.rank])) for halo in halos)


def exchange_halo(
    halo: HaloMap, owned_data: Bytes, *, element_bytes: int, transport: NeighborTransport
) -> HaloBuffer:
    """Send the other ranks what they need of `owned_data`, and return this one's ghosts."""
    team = Team(transport)
    rows = owned_rows(team, halo, owned_data, element_bytes)
    return exchange_packed(team, halo, pack(halo, rows), element_bytes)


def owned_rows(team: Team, halo: HaloMap, owned_data: Bytes, element_bytes: int) -> Array:
    """`owned_data` with a row for each entity, if the arguments of an exchange fit together."""
    if not isinstance(halo, HaloMap):
        raise TypeError(f"halo must be a tg.HaloMap, not {type(halo).__name__}")
    if (halo.rank, halo.world_size) != (team.rank, team.size):
        raise ValueError(
            f"the halo map is for rank {halo.rank} of {halo.world_size}, "
            f"but the transport is rank {team.rank} of {team.size}"
        )
    shape = halo.owned_entities, positive_integer(element_bytes, "element_bytes")
    data = np.frombuffer(owned_data, np.uint8)
    if data.size != shape[0] * shape[1]:
        raise ValueError(
            f"owned_data has {data.size} bytes, but needs {element_bytes} for each of the "
            f"{halo.owned_entities} entities that rank {halo.rank} owns"
        )
    return data.reshape(shape)


def pack(halo: HaloMap, rows: Array) -> dict[int, Array]:
    return {peer: rows[np.array(ids, np.int64) - halo.owned_begin] for peer, ids in halo.send_to}


def exchange_packed(
    team: Team, halo: HaloMap, sends: dict[int, Array], element_bytes: int
) -> HaloBuffer:
    receives = {p: np.empty((len(ids), element_bytes), np.uint8) for p, ids in halo.receive_from}
    _check_lists_match(team, halo)
    with team.collective(f"exchanging a halo of {element_bytes} bytes for each entity"):
        team.exchange(sends, receives)
    ghosts = np.array(halo.ghost_ids, np.int64)
    data = np.empty((len(ghosts), element_bytes), np.uint8)
    for peer, ids in halo.receive_from:
        data[ghosts.searchsorted(ids)] = receives[peer]
    return HaloBuffer(halo.ghost_ids, data.tobytes(), element_bytes)


def _check_lists_match(team: Team, halo: HaloMap) -> None:
    def hashes(lists: IdsByPeer) -> Array:  # those of integers are the same in every process
        by_peer = dict(lists)
        return np.array([hash(tuple(by_peer.get(peer, ()))) for peer in range(team.size)])

    with team.collective("comparing halo maps"):
        offered = team.swapped(hashes(halo.send_to))
    with team.together("comparing halo maps"):
        if len(peers := np.flatnonzero(offered != hashes(halo.receive_from))):
            raise ValueError(
                f"rank {peers[0]} does not send the ids that rank {halo.rank} receives from it; "
                "make the maps with collective_halo_maps, or pass peer_requests"
            )


def _receiving(offsets: Array, columns: Array, rank: int, world_size: int) -> HaloMap:
    shares = [even_share(len(offsets) - 1, part, world_size) for part in range(world_size)]
    owned = shares[rank]
    sources = columns[offsets[owned.start] : offsets[owned.stop]]
    ghosts = np.unique(sources[(sources < owned.start) | (sources >= owned.stop)])
    by_owner = np.split(ghosts, ghosts.searchsorted([share.start for share in shares[1:]]))
    receive_from = tuple((p, tuple(ids.tolist())) for p, ids in enumerate(by_owner) if len(ids))
    return HaloMap(
        rank, world_size, owned.start, owned.stop, tuple(ghosts.tolist()), receive_from, ()
    )


def _checked_csr(
    row_ptr: Sequence[int], col_idx: Sequence[int], num_entities: int
) -> tuple[Array, Array]:
    offsets, columns = _integers(row_ptr, "row_ptr"), _integers(col_idx, "col_idx")
    if not is_count(num_entities) or len(offsets) != num_entities + 1:
        raise ValueError(
            f"num_entities is {num_entities!r}, but row_ptr has {len(offsets)} entries; "
            "it needs one more than there are entities"
        )
    relation = Relation(num_entities, InMemory(offsets), InMemory(columns))
    relation.check_offsets(offsets, 0)
    relation.check_columns(columns, 0)
    return offsets, columns


def _integers(values: Sequence[int], name: str) -> Array:
    array = np.asarray(values)
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iu"):
        raise TypeError(f"{name} must be a sequence of integers")
    return array.astype(np.int64)
