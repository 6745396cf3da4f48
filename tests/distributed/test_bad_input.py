"""What goes wrong on one rank is a clear error on every rank. The ranks are threads."""

import socket
import sys
import threading
from types import SimpleNamespace

import numpy as np
import pytest
import torch

import tiga as tg
from tests.distributed.support import Sum, free_port, in_runtimes, on_ranks, outcomes
from tiga.distributed import transports
from tiga.distributed.transports.tcp import TcpTransport

pytestmark = pytest.mark.usefixtures("oracle")

from_provider = tg.DistributedRuntime.from_provider
ALONE = SimpleNamespace(rank=0, world_size=1, exchange=lambda sends, receives: None)
ONE = tg.DeviceMesh("cpu", 1)


def assert_all_raised(results, kind, *words):
    for error in results:
        assert isinstance(error, kind) and all(each in str(error) for each in words), repr(error)


def call(graph, rows=None, **options):
    begin, end = graph.owned_range() if rows is None else (0, rows)
    return Sum()(graph, {"x": tg.ones(end - begin, **options)}, {})


@pytest.mark.parametrize(
    "use",
    [
        lambda graph: call(graph, 4),
        lambda graph: graph.all_reduce(tg.ones(1)),
        lambda graph: graph.owned_range(),
        tg.algorithms.pagerank,
    ],
)
def test_a_placed_graph_outside_a_runtime(use):
    with pytest.raises(RuntimeError, match="needs an active DistributedRuntime"):
        use(tg.Graph.regular(4, 2).halo(ONE))


@pytest.mark.parametrize("sizes", [(3, 3), (2, 1)])
def test_a_mesh_that_is_not_the_world(sizes):
    def run(runtime, _):
        call(tg.Graph.regular(4, 2).halo(tg.DeviceMesh("cpu", sizes[runtime.transport.rank])), 2)

    assert_all_raised(in_runtimes(2, run), ValueError, f"has {sizes[1]} ranks", "world size is 2")


def test_a_rank_outside_the_mesh_has_no_rows_to_ask_for():
    results = in_runtimes(2, lambda *_: tg.Graph.regular(4, 2).halo(ONE).owned_range())
    assert_all_raised(results[1:], ValueError, "has 1 ranks", "world size is 2")


@pytest.mark.parametrize("stored", [(), (0, 1, 2), (2,)])
@pytest.mark.parametrize(
    ("other", "words"), [([1, 0, 0, 0], "rank 2 has (3, 3, 4)"), ([1, 0, 0], "other contents")]
)
def test_ranks_with_different_graphs(other, words, stored, tmp_path):
    def run(runtime, mesh):
        rank = runtime.transport.rank
        columns = np.array(other if rank == 2 else [1, 2, 0])
        graph = tg.Graph.from_csr(np.array([0, 1, 2, len(columns)]), columns, num_src=3)
        if rank in stored:
            tg.save(graph, tmp_path / f"{rank}.gfg")
            graph = tg.load(tmp_path / f"{rank}.gfg")
        call(graph.halo(mesh))

    assert_all_raised(in_runtimes(3, run), ValueError, "different graphs", words)


def test_one_changed_edge_among_many_is_found(tmp_path):
    offsets, columns = np.arange(20_001), np.arange(20_000)
    tg.save(tg.Graph.from_csr(offsets, columns), tmp_path / "g.gfg")
    columns[1000] = 0
    graphs = tg.Graph.from_csr(offsets, columns), tg.load(tmp_path / "g.gfg")
    results = in_runtimes(2, lambda runtime, mesh: call(graphs[runtime.transport.rank].halo(mesh)))
    assert_all_raised(results, ValueError, "different graphs", "other contents")


def test_one_graph_may_be_a_store_on_one_rank_and_in_memory_on_another(tmp_path):
    tg.save(tg.Graph.regular(4, 2), tmp_path / "g.gfg")
    graphs = tg.Graph.regular(4, 2), tg.load(tmp_path / "g.gfg")
    results = on_ranks(2, lambda runtime, mesh: call(graphs[runtime.transport.rank].halo(mesh)))
    assert [each.tolist() for each in results] == [[2, 2]] * 2


def test_ranks_that_read_different_fields_do_not_take_one_for_the_other():
    class Read(tg.MessagePassing):
        def edge(self, src, dst, edge, name):
            return src[name]

    def run(runtime, mesh):
        fields = {"a": tg.ones(1), "b": tg.zeros(1)}
        Read()(tg.Graph.dense(2).halo(mesh), fields, {}, name="ab"[runtime.transport.rank])

    assert_all_raised(in_runtimes(2, run), ValueError, "for 'a' in", "for 'b' in")


def test_the_order_of_the_fields_may_differ_between_ranks():
    class Difference(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.a - src.b

    def run(runtime, mesh):
        fields = {"a": tg.ones(1), "b": tg.zeros(1)}
        fields = dict(reversed(fields.items())) if runtime.transport.rank else fields
        return Difference()(tg.Graph.dense(2).halo(mesh), fields, {}).item()

    assert on_ranks(2, run) == [2, 2]


@pytest.mark.parametrize(
    ("on_rank_1", "kind", "words"),
    [
        (lambda graph: call(graph, 6), ValueError, r"shape \(6,\), but needs \(2,\).*owned_range"),
        (lambda graph: call(graph, dtype=tg.float64), ValueError, "rank 1: .*src.x of float64"),
        (lambda graph: Sum()(graph, {"x": [1, 2]}, {}), TypeError, "not list"),
        (lambda graph: graph.all_reduce(tg.ones(1)), ValueError, "ranks 0, 2: calling Sum"),
    ],
)
def test_one_ranks_bad_call_fails_on_all_and_leaves_the_runtime_usable(on_rank_1, kind, words):
    def run(runtime, mesh):
        graph = tg.Graph.regular(6, 2).halo(mesh)
        call(graph)
        with pytest.raises(kind, match=words):
            (on_rank_1 if runtime.transport.rank == 1 else call)(graph)
        return call(graph).tolist()

    assert on_ranks(3, run) == [[2, 2]] * 3


@pytest.mark.parametrize(
    ("columns", "options", "words"),
    [
        ([0, 7], {}, "col_idx has 7 at edge 1"),
        ([0, 0], {"depth": 0}, "needs depth 1"),
        ([0, 0], {"mesh": tg.DeviceMesh("cuda", 2)}, "the graph is on cpu"),
    ],
)
def test_a_graph_that_cannot_be_divided_so(columns, options, words):
    def run(runtime, mesh):
        graph = tg.Graph.from_csr(np.arange(3), np.array(columns), num_src=2)
        call(graph.halo(**{"mesh": mesh} | options))

    assert_all_raised(in_runtimes(2, run), ValueError, words)


def test_a_rank_that_leaves_early():
    def run(runtime, mesh):
        return runtime.transport.rank or call(tg.Graph.regular(4, 2).halo(mesh))

    assert_all_raised(in_runtimes(2, run)[:1], ConnectionError, "lost its connection to rank 1")


def test_a_rank_that_stalls_and_what_is_left_of_the_runtime():
    timed_out = threading.Event()

    def run(runtime, mesh):
        if runtime.transport.rank:
            return timed_out.wait(60)
        runtime.transport.timeout = 0.05
        with pytest.raises(TimeoutError, match=r"waited 0\.05 s for rank 1"):
            runtime.barrier()
        timed_out.set()
        runtime.barrier()

    assert_all_raised(in_runtimes(2, run)[:1], RuntimeError, "can no longer", "TimeoutError")


def test_misuse_within_one_process():
    graph, x = tg.Graph.regular(2, 1).halo(ONE), torch.ones(2, requires_grad=True)
    with tg.DistributedRuntime(ALONE) as runtime:
        result = Sum()(graph, {"x": x}, {})
        with pytest.raises(ValueError, match="'sum', 'min' or 'max'"):
            graph.all_reduce(x, "mean")
        with pytest.raises(TypeError, match="not list"):
            graph.all_reduce([1.0])
        with pytest.raises(TypeError, match="one process"):
            Sum().reference(graph, {"x": x}, {})
    with pytest.raises(RuntimeError, match="take their gradients, inside"):
        result.sum().backward()
    with pytest.raises(RuntimeError, match="has ended"), runtime:
        pass


def test_exchanges_that_do_not_fit_their_maps():
    ring = {"row_ptr": [0, 1, 2], "col_idx": [1, 0], "num_entities": 2, "world_size": 2}

    def run(runtime, _):
        transport = runtime.transport
        halos = tg.collective_halo_maps(**ring)
        mine, theirs = halos[transport.rank], halos[1 - transport.rank]
        for halo, data, size, words in [
            (theirs, b"a", 1, "but the transport is rank"),
            (mine, b"abc", 2, "has 3 bytes, but needs 2"),
            (mine, b"", 0, "element_bytes"),
            (tg.derive_halo_map(**ring, rank=transport.rank), b"a", 1, "peer_requests"),
            (mine, b"a" * (1 + transport.rank), 1 + transport.rank, "rank 1: .* 2 bytes"),
        ]:
            with pytest.raises(ValueError, match=words):
                tg.exchange_halo(halo, data, element_bytes=size, transport=transport)

    on_ranks(2, run)


@pytest.mark.parametrize(
    ("name", "options", "kind", "words"),
    [
        ("udp", {}, ValueError, "mpi, nccl, tcp, torch"),
        ("tcp", {"progress_threads": 0}, ValueError, "progress_threads"),
        ("tcp", {"rank": 1, "world_size": 1, "port": 1}, ValueError, "rank"),
        ("tcp", {"rank": 0, "world_size": 1, "port": 0}, ValueError, "port"),
        *(("torch", {"timeout": x}, ValueError, "finite") for x in (0, np.inf, np.nan, None)),
        ("torch", {}, RuntimeError, "torchrun"),
        ("nccl", {"communicator_id": bytes(128)}, ValueError, "torchrun"),
        ("nccl", {"library": "libnccl.so"}, ValueError, "Torch's NCCL"),
        ("nccl", {"device": "cpu"}, ValueError, "CUDA device"),
        ("nccl", {}, RuntimeError, "CUDA device"),
        ("mpi", {}, ModuleNotFoundError, "pip install mpi4py"),
    ],
)
def test_a_transport_that_cannot_start(name, options, kind, words, monkeypatch):
    monkeypatch.setitem(sys.modules, "mpi4py", None)
    monkeypatch.delenv("MASTER_ADDR", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(kind, match=words):
        from_provider(name, **options)


def test_a_package_adds_a_transport(tmp_path, monkeypatch):
    (metadata := tmp_path / "pigeons-1.dist-info").mkdir()
    (metadata / "METADATA").write_text("Name: pigeons\nVersion: 1\n")
    (metadata / "entry_points.txt").write_text("[tiga.transport]\npigeon = types:SimpleNamespace\n")
    monkeypatch.syspath_prepend(tmp_path)
    closed = []
    with from_provider("pigeon", **vars(ALONE), close=lambda: closed.append(True)):
        assert call(tg.Graph.regular(2, 3).halo(ONE)).tolist() == [3, 3]
    assert closed
    with pytest.raises(TypeError, match="rank, world_size and exchange"):
        tg.DistributedRuntime(transports.open_transport("pigeon", rank=0))


@pytest.mark.parametrize(("rank", "words"), [(0, "for rank 1"), (1, "did not reach rank 0")])
def test_tcp_without_its_peer(rank, words):
    with pytest.raises(TimeoutError, match=words):
        from_provider("tcp", rank=rank, world_size=2, port=free_port(), timeout=0.05)


def test_tcp_with_unequal_world_sizes():
    results = outcomes(2, lambda rank, tcp: TcpTransport(**tcp | {"world_size": 2 + rank}))
    assert_all_raised(results, ValueError, "same world_size")


@pytest.mark.skipif(sys.platform != "linux", reason="only 127.0.0.1 is loopback elsewhere")
def test_tcp_between_addresses():
    def run(rank, tcp):
        with from_provider("tcp", **tcp, host="127.0.0.2", bind=f"127.0.0.{2 + rank}") as runtime:
            return runtime.team.gathered([rank]).tolist()

    assert outcomes(3, run) == [[[0], [1], [2]]] * 3


def test_tcp_checks_lengths():
    def run(runtime, _):
        sent, into = np.zeros(3, np.uint8), np.zeros(4, np.uint8)
        runtime.transport.exchange(
            *(({0: sent}, {}) if runtime.transport.rank else ({}, {1: into}))
        )

    assert_all_raised(in_runtimes(2, run)[:1], ConnectionError, "not the 4 bytes")


def test_tcp_listens_on_loopback_and_passes_over_what_is_no_rank(monkeypatch):
    create_server, addresses, listening = socket.create_server, [], threading.Event()

    def noting(address, **options):
        server = create_server(address, **options)
        addresses.append(server.getsockname()[0])
        if options:  # a rank, and not the search for a free port
            listening.set()
        return server

    def run(rank, tcp):
        if rank:
            listening.wait(60)
            with socket.create_connection(("127.0.0.1", tcp["port"])) as stranger:
                stranger.sendall(b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n")
        for _ in range(3):  # and the port can be used again at once
            with from_provider("tcp", **tcp) as runtime:
                runtime.barrier()

    monkeypatch.setattr(socket, "create_server", noting)
    assert outcomes(2, run) == [None, None]
    assert set(addresses) == {"127.0.0.1"}
