"""Signals, forks, pickles, threads, and homes that cannot be written."""

import multiprocessing
import os
import pickle
import pwd
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tiga as tg
from tests.robustness.programs import Gather
from tests.storage.processes import in_fork, python_output
from tests.storage.stores import write_store
from tiga.kernels.threads import run_tasks
from tiga.kernels.toolchain import load_library

NODES, DEGREE = 20_000, 16
X = np.arange(NODES, dtype=np.float64)
COLUMNS = np.random.default_rng(0).integers(0, NODES, NODES * DEGREE)
SUMS = X[COLUMNS].reshape(NODES, DEGREE).sum(1)
IDS = [f"n{row:05}" for row in range(NODES)]


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    path, offsets = tmp_path_factory.mktemp("store") / "g.gfg", np.arange(NODES + 1) * DEGREE
    return write_store(path, offsets, COLUMNS, fields={("src", "x"): X}, ids=IDS)


@pytest.fixture(autouse=True)
def several_threads(monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "2")


def sums(graph, x, program=None):
    return (program or Gather())(graph=graph, src={"x": x}, dst={}).to_numpy()


def ctrl_c():
    signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)


def assert_stops_and_cleans_up(work, folder):
    """`work` would take hours. The bound is generous, since the machine may be busy."""

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with tg.execution(memory={"ram": "8MiB"}, spill_dir=folder) as scope:
            started = time.monotonic()
            with pytest.raises(KeyboardInterrupt):
                threading.Timer(0.4, ctrl_c).start()
                work()
        assert time.monotonic() - started < 15
        assert scope.memory.ram.used == scope.memory.disk.used == 0
        assert not list(folder.iterdir())

    assert in_fork(child) == 0


def test_ctrl_c_stops_a_long_kernel(tmp_path):
    class Costly(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return (src.x.exp().tanh() ** 1.5).log()

    def work(size=1 << 18):
        x = tg.from_numpy(np.ones(size, np.float32))
        Costly()(graph=tg.Graph.dense(size), src={"x": x}, dst={}).save(tmp_path / "y.npy")

    work(64)  # so that it is the kernel that is interrupted, and not its compiler
    (tmp_path / "y.npy").unlink()
    assert_stops_and_cleans_up(work, tmp_path)


def test_ctrl_c_stops_a_long_import(tmp_path):
    endless = iter(lambda: (COLUMNS, COLUMNS), None)
    assert_stops_and_cleans_up(lambda: tg.import_edges(endless, tmp_path / "g.gfg"), tmp_path)


def test_ctrl_c_waits_for_tasks_that_still_use_the_callers_buffers():
    begun, finished = threading.Event(), []

    def task(index, thread):
        if thread == 0:
            begun.wait()
            return
        begun.set()
        for _ in range(2):
            time.sleep(0.1)  # by now the caller only waits
            ctrl_c()
        time.sleep(0.1)
        finished.append(index)

    def child():
        signal.signal(signal.SIGINT, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            run_tasks(task, 2, 2)
        assert finished

    assert in_fork(child) == 0


class Neighbourhoods:
    def __init__(self, graph, x):
        self.graph, self.x = graph, x

    def __len__(self):
        return 4

    def __getitem__(self, row):
        assert self.graph.rows_of([IDS[row]]).tolist() == [row]
        return sums(self.graph, self.x + row)[row]


@pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:.*fork")
def test_data_loader_workers_use_an_open_graph_and_a_spilled_tensor(store, tmp_path):
    from torch.utils.data import DataLoader

    with tg.execution(spill_dir=tmp_path):
        dataset = Neighbourhoods(tg.load(store), tg.from_numpy(X) * 1)
        expected = [dataset[row] for row in range(4)]  # which starts the parent's threads
        dataset.x.spill()
        loader = DataLoader(dataset, 4, num_workers=2, multiprocessing_context="fork", timeout=60)
        assert [batch.tolist() for batch in loader] == [expected]
        assert_array_equal(dataset.x.to_numpy(), X)
    assert expected == (SUMS[:4] + DEGREE * X[:4]).tolist()


def test_a_child_that_exits_normally_leaves_its_parents_files(store, tmp_path):
    """Unlike `os._exit`, this runs the finalizers. The cache is one that cannot be made."""
    source = """
        import os, sys
        import tiga as tg
        from tiga.kernels.toolchain import load_library

        os.environ["TIGA_CACHE_DIR"] = "/dev/null/kernels"
        with tg.execution(spill_dir=sys.argv[2]):
            x, turned = tg.tensor([1.0, 2.0]).spill(), tg.load(sys.argv[1]).transpose()
        if not os.fork():
            sys.exit()
        os.wait()
        answer = load_library("int f(void) { return 42; }").handle.f()
        print(x.tolist(), tg.load(turned.store.path).num_edges, answer)
    """
    assert python_output(source, store, tmp_path) == f"[1.0, 2.0] {len(COLUMNS)} 42\n"
    assert not list(tmp_path.iterdir())


def test_graphs_and_tensors_on_disk_pickle_by_reference(store, tmp_path):
    graph = tg.load(store)
    assert_array_equal(sums(graph, tg.from_numpy(X)), SUMS)  # what it derived stays behind
    saved = [tg.from_numpy(X).save(tmp_path / name) for name in ("x.npy", "x.zarr", "x.tga")]
    for x in [graph.fields("src")["x"], *map(tg.load, saved)]:
        data = pickle.dumps((graph, x))
        assert len(data) < 8000
        assert_array_equal(sums(*pickle.loads(data)), SUMS)
    source = """
        import pickle, sys
        graph, x = pickle.loads(bytes.fromhex(sys.argv[1]))
        print(graph.ids_of([7])[0], x.tolist()[7])
    """
    assert python_output(source, data.hex()) == "n00007 7.0\n"


def test_threads_call_one_kernel_under_one_budget(store, tmp_path):
    graph, program, together = tg.load(store), Gather(), threading.Barrier(4)
    scope = tg.execution(memory={"ram": "32MiB"}, eviction="lru", spill_dir=tmp_path)

    def call(factor):
        with scope.activated():
            together.wait(60)
            return sums(graph, tg.from_numpy(X * factor), program)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            assert_array_equal(list(pool.map(call, range(24))), np.outer(range(24), SUMS))
    finally:
        sys.setswitchinterval(interval)
    assert scope.memory.ram.used == 0


def answer():
    return load_library("int f(void) { return 42; }").handle.f()


@pytest.mark.filterwarnings("ignore:.*fork")
def test_processes_share_a_cold_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_CACHE_DIR", str(tmp_path))
    context = multiprocessing.get_context("fork")
    together = context.Barrier(4)
    children = [
        context.Process(target=lambda: (together.wait(60), os._exit(answer()))) for _ in range(4)
    ]
    for child in children:
        child.start()
    for child in children:
        child.join(60)
    assert [child.exitcode for child in children] == [42] * 4
    assert [path.suffix for path in tmp_path.iterdir()] == [".so"]


def test_a_cached_kernel_that_was_cut_short_is_compiled_again(tmp_path, monkeypatch):
    monkeypatch.setenv("TIGA_CACHE_DIR", str(tmp_path))
    assert in_fork(answer) == 0
    os.truncate(next(tmp_path.iterdir()), 5000)
    assert answer() == 42


@pytest.mark.parametrize("home", [0o555, 0o000, None], ids=["read-only", "closed", "none"])
def test_a_read_only_store_and_a_home_that_is_of_no_use(home, monkeypatch):
    def use():
        graph = tg.load(path)
        graph.store.verify()
        assert graph.transpose().paged_rows(0, 2) == ((0, 0, 1), (0,))
        assert graph.rows_of(["b"]).tolist() == [1]
        assert answer() == 42

    def use_without_rights():
        for name in ("HOME", "XDG_CACHE_HOME", "TIGA_CACHE_DIR", "TIGA_SPILL_DIR", "TMPDIR"):
            os.environ.pop(name, None)
        if home is None:
            monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
        else:
            os.environ["HOME"] = str(path.with_name("home"))
        if os.getuid() == 0:  # whom permissions do not bind
            os.setgroups([])
            os.setgid(65534)
            os.setuid(65534)
        assert not os.access(path, os.W_OK)
        use()

    with tempfile.TemporaryDirectory() as folder:  # other users cannot enter pytest's folders
        path = write_store(Path(folder, "g.gfg"), [0, 1, 1], [1], ids=["a", "b"])
        use()  # which imports all that it needs, from places that may be closed to the child
        path.with_name("home").mkdir(home or 0)
        for each in (*path.iterdir(), path, path.parent):
            each.chmod(0o555)
        assert in_fork(use_without_rights) == 0


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="there is no tmpfs at /dev/shm")
def test_spilling_to_a_real_tmpfs_warns():
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm") as folder,
        pytest.warns(RuntimeWarning, match="held in RAM"),
        tg.execution(spill_dir=folder),
    ):
        assert tg.tensor([1.0]).spill().tolist() == [1.0]
