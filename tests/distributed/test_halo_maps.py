"""Meshes, partitions and halo maps, none of which needs another rank."""

import itertools
from dataclasses import replace

import numpy as np
import pytest

import tiga as tg
from tiga.distributed import placement

MESH = tg.DeviceMesh("cpu", 2)
RING = {"row_ptr": [0, 1, 2], "col_idx": [1, 0], "num_entities": 2, "world_size": 2}


def random_csr(seed):
    random = np.random.default_rng(seed)
    nodes = int(random.integers(30))
    offsets = np.concatenate([[0], (random.integers(3, size=nodes) ** 3).cumsum()])
    return offsets, random.integers(max(nodes, 1), size=offsets[-1]), int(random.integers(1, 7))


@pytest.mark.parametrize("seed", range(12))
def test_maps_follow_their_definition(seed):
    offsets, columns, world_size = random_csr(seed)
    csr = {"row_ptr": offsets.tolist(), "col_idx": columns.tolist()}
    sizes = {"num_entities": len(offsets) - 1, "world_size": world_size}
    halos = tg.collective_halo_maps(**csr, **sizes)
    shares = [set(x.tolist()) for x in np.array_split(np.arange(len(offsets) - 1), world_size)]
    reads = [
        {c for row in rows for c in columns[offsets[row] : offsets[row + 1]]} for rows in shares
    ]

    def by_peer(sets, rank):
        return tuple((p, tuple(sorted(ids))) for p, ids in enumerate(sets) if ids and p != rank)

    for rank, (halo, mine, read) in enumerate(zip(halos, shares, reads, strict=True)):
        assert set(range(halo.owned_begin, halo.owned_end)) == mine
        assert (halo.owned_entities, halo.ghost_ids) == (len(mine), tuple(sorted(read - mine)))
        assert halo.bytes_for(4, 3) == 12 * halo.ghost_entities == 12 * len(read - mine)
        assert halo.receive_from == by_peer([read & theirs for theirs in shares], rank)
        assert halo.send_to == by_peer([theirs & mine for theirs in reads], rank)
        requests = [list(theirs & mine) for theirs in reads]
        assert tg.derive_halo_map(**csr, **sizes, rank=rank, peer_requests=requests) == halo
        assert tg.derive_halo_map(**csr, **sizes, rank=rank) == replace(halo, send_to=())


@pytest.mark.parametrize("seed", range(12))
def test_a_division_by_edges_is_within_one_row_of_even(seed, monkeypatch):
    monkeypatch.setattr(placement, "_LAST_READ", seed % 4)
    offsets, columns, parts = random_csr(seed)
    graph = tg.Graph.from_csr(offsets, columns, num_src=len(offsets) - 1)
    placed = graph.halo(tg.DeviceMesh("cpu", parts), partition=tg.ByDestination(balance="edges"))
    ranges = [placed.owned_range(rank) for rank in range(parts)]
    assert (ranges[0][0], ranges[-1][1]) == (0, graph.num_dst)
    assert all(before[1] == after[0] for before, after in itertools.pairwise(ranges))
    for rank, (begin, end) in enumerate(ranges):
        assert placed.owned_range(rank, "edge") == (offsets[begin], offsets[end])
        assert abs(offsets[end] - offsets[begin] - len(columns) / parts) < 8 + 1


def test_placing_is_declarative():
    graph = tg.Graph.regular(7, 2)
    placed = graph.halo(tg.DeviceMesh("cuda", 3))
    assert isinstance(placed, tg.Graph) and placed.is_distributed and not graph.is_distributed
    assert placed.placement == tg.GraphPlacement(
        tg.DeviceMesh("cuda", (3,)), tg.ByDestination(), "auto"
    )
    assert (placed.schema, placed.num_edges) == (graph.schema, 14)
    assert [placed.owned_range(rank) for rank in range(3)] == [(0, 3), (3, 5), (5, 7)]
    assert placed.halo(MESH).owned_range(1) == (4, 7)
    assert "shape=(3,)" in placed.explain()


@pytest.mark.parametrize(
    ("make", "error", "words"),
    [
        (lambda: tg.DeviceMesh("cpu", 0), ValueError, "positive integer"),
        (lambda: tg.DeviceMesh("cpu", (2, 1.5)), ValueError, "positive integer"),
        (lambda: tg.DeviceMesh("cpu", ()), ValueError, "at least one axis"),
        (lambda: tg.DeviceMesh("", 2), ValueError, "device_type"),
        (lambda: tg.DeviceMesh("cpu", (2, 2), names=("a",)), ValueError, "each axis"),
        (lambda: tg.DeviceMesh("cpu", (2, 2), names=("a", "a")), ValueError, "each axis"),
        (lambda: tg.DeviceMesh("cpu", (2, 2), names="ab"), ValueError, "each axis"),
        (lambda: tg.ByDestination(-1), ValueError, "mesh_axis"),
        (lambda: tg.ByDestination(balance="rows"), ValueError, "'entities'"),
        (lambda: tg.GraphPlacement(MESH, tg.ByDestination(1), 1), ValueError, "no axis 1"),
        (lambda: tg.GraphPlacement(MESH, tg.ByDestination("x"), 1), ValueError, "no axis 'x'"),
        (lambda: tg.Graph.regular(2, 1).halo(2), TypeError, "tg.DeviceMesh"),
        (lambda: tg.Graph.regular(2, 1).halo(MESH, partition="edges"), TypeError, "ByDestination"),
        (lambda: tg.Graph.regular(2, 1).halo(MESH, depth=-1), ValueError, "depth"),
        (lambda: tg.Graph.regular(2, 1).halo(MESH).owned_range(2), ValueError, "from 0 to 1"),
        (lambda: tg.Graph.regular(2, 1).halo(MESH).owned_range(0, "row"), ValueError, "role"),
        (lambda: tg.derive_halo_map(**RING, rank=2), ValueError, "from 0 to 1"),
        (lambda: tg.derive_halo_map(**RING, rank=0, peer_requests=[[]]), ValueError, "each of 2"),
        (lambda: tg.derive_halo_map(**RING, rank=0, peer_requests=[[], [1]]), ValueError, "owns"),
        (lambda: tg.collective_halo_maps(**RING | {"col_idx": [1, 2]}), ValueError, "outside"),
        (lambda: tg.collective_halo_maps(**RING | {"col_idx": [1, 0.5]}), TypeError, "integers"),
        (lambda: tg.collective_halo_maps(**RING | {"row_ptr": [0, 3, 2]}), ValueError, "decreases"),
        (lambda: tg.collective_halo_maps(**RING | {"num_entities": 3}), ValueError, "one more"),
        (lambda: tg.collective_halo_maps(**RING)[0].bytes_for(0), ValueError, "itemsize"),
        (lambda: tg.HaloMap(0, 2, 0, 1, (1,), (), ()), ValueError, "receive_from"),
        (lambda: tg.HaloMap(0, 2, 0, 1, (1,), ((0, (1,)),), ()), ValueError, "cannot exchange"),
        (lambda: tg.HaloBuffer((1,), b"a", 1).value_bytes(0), KeyError, "not a ghost"),
    ],
)
def test_bad_arguments(make, error, words):
    with pytest.raises(error, match=words):
        make()
