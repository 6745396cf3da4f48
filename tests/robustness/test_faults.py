"""Every read, write, sync and rename of every job that writes, failed in turn in every way."""

import errno
import gc
import gzip
import itertools
import os
import resource
import shutil
import signal
from unittest import mock

import numpy as np
import pytest
import zarr

import tiga as tg
from tests.robustness.faults import ERRORS, fault_at, intercepted, kill, short
from tests.storage.processes import in_fork, python_output
from tests.storage.stores import COLUMNS, FIELDS, STRING_IDS, write_store
from tiga.paging.sorting.external import Sorter

VALUES = np.arange(40_000.0)
ON_DISK = VALUES[:6] + 1
JOBS = {}


class Site:
    """The inputs of a job, some live tensors, and a folder for its result."""

    def __init__(self, folder):
        self.folder, self.out, self.scratch = folder, folder / "out", folder / "scratch"
        self.out.mkdir()
        self.scratch.mkdir()
        self.scope = tg.execution(
            memory={"ram": "1MiB"}, spill_dir=self.scratch, eviction="lru", prefetch_depth=1
        )
        self.graph = tg.load(write_store(folder / "in.gfg", fields=FIELDS, ids=STRING_IDS))
        self.stored = tg.load(tg.from_numpy(ON_DISK).save(folder / "in.tga"))
        self.live = None

    def renew(self):
        with self.scope:
            self.live = (tg.from_numpy(VALUES) * 2).realize()

    def assert_live_tensors_are_readable(self):
        np.testing.assert_array_equal(self.live.to_numpy(), VALUES * 2)
        np.testing.assert_array_equal(self.stored.to_numpy(), ON_DISK)

    def reserved(self):
        return self.scope.memory.ram.used + self.scope.memory.disk.used


def job(prepare):
    """`prepare(site)` returns the job. Its result is the files in `out`, and what it returns."""
    JOBS[prepare.__name__] = prepare
    return prepare


@job
def import_in_runs(site):
    np.savetxt(source := site.folder / "edges.txt", np.arange(160).reshape(-1, 2) * 7 % 50, "%d")

    def run():
        with mock.patch.object(Sorter, "_rows_within", return_value=64):
            tg.import_edges(source, site.out / "g.gfg", memory="1MiB")

    return run


@job
def import_strings_over_a_store(site):
    write_store(site.out / "g.gfg")
    (source := site.folder / "edges.txt.gz").write_bytes(gzip.compress(b"a b 1\nb c 2\n"))

    def run():
        tg.import_edges(source, site.out / "g.gfg", memory="1MiB", overwrite=True)

    return run


@job
def save_graph(site):
    graph = tg.Graph.regular(3, 2)
    return lambda: tg.save(graph, site.out / "g.gfg", fields={"edge": {"w": site.stored + 1}})


@job
def save_graph_over_itself(site):
    graph = tg.load(write_store(path := site.out / "g.gfg", ids=[1, 2, 3, 5]))
    return lambda: tg.save(graph, path, fields={"edge": {"w": COLUMNS}}, overwrite=True)


def saving_a_tensor(name):
    def prepare(site):
        tg.ones(3).save(path := site.out / name)
        source = tg.open_array(tg.from_numpy(VALUES).save(site.folder / "in.npy"))

        def run():
            (source + 1).save(path, overwrite=True)

        return run

    return prepare


JOBS |= {f"save_{name}": saving_a_tensor(name) for name in ("x.npy", "x.zarr", "x.tga")}


@job
def spill_and_restore(site):
    return lambda: site.live.spill().to_numpy().tobytes()


@job
def evict(site):
    def run():
        held = [(tg.from_numpy(VALUES) + step).realize() for step in range(5)]
        return [each.to_numpy().tobytes() for each in held]

    return run


@job
def transpose(site):
    def run():
        graph = site.graph.transpose()
        weights = graph.fields("edge")["weight"].tolist()
        return graph.paged_rows(0, 4), weights, graph.rows_of(STRING_IDS).tolist()

    return run


def files_in(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


class Trial:
    """A job that can be run again and again from the same start."""

    def __init__(self, folder, prepare):
        self.site = site = Site(folder)
        self._job = prepare(site)
        self.old = files_in(site.out)
        self.reset()
        with fault_at(None, None):
            self.result = self.run()
        self.new = files_in(site.out)
        assert self.result is not None or self.new != self.old

    def reset(self):
        self.site.renew()
        if files_in(self.site.out) != self.old:
            shutil.rmtree(self.site.out)
            self.site.out.mkdir()
            for name, data in self.old.items():
                (self.site.out / name).parent.mkdir(parents=True, exist_ok=True)
                (self.site.out / name).write_bytes(data)

    def run(self):
        with self.site.scope:
            return self._job()

    def steps(self):
        for step in itertools.count():
            self.reset()
            yield step

    def assert_whole_and_tidy(self):
        assert files_in(self.site.out) in (self.old, self.new)
        assert not list(self.site.out.glob(".*"))
        self.site.live = None
        assert not files_in(self.site.scratch)


@pytest.fixture(params=JOBS)
def trial(request, tmp_path):
    trial = Trial(tmp_path, JOBS[request.param])
    gc.disable()  # what a failed job held must come back at once, not at some later collection
    yield trial
    gc.enable()


@pytest.mark.parametrize("name", ERRORS)
def test_an_error_at_any_step(trial, name):
    site = trial.site
    for step in trial.steps():
        with fault_at(step, ERRORS[name]) as struck:
            try:
                result = trial.run()
            except OSError as error:
                assert error.errno == getattr(errno, name)
                assert error.filename
            else:
                assert not struck, "the error was swallowed"
                assert result == trial.result
                break
        site.assert_live_tensors_are_readable()
        trial.assert_whole_and_tidy()
        assert site.reserved() == 0, (step, struck)
    assert step


def test_a_short_transfer_at_any_step(trial):
    for step in trial.steps():
        with fault_at(step, short) as struck:
            assert trial.run() == trial.result
        assert files_in(trial.site.out) == trial.new
        if not struck:
            break


def kill_at_every_step(trial):
    def doomed():
        with fault_at(step, kill):
            trial.run()

    for step in trial.steps():  # noqa: B007
        if (code := in_fork(doomed)) == 0:
            break
        assert code == -signal.SIGKILL
        with fault_at(None, None), trial.site.scope:  # the next job, which sweeps both places
            tg.ones(1).spill().save(trial.site.out / "next.npy").unlink()
        trial.assert_whole_and_tidy()
    assert step


def test_a_kill_at_any_step(tmp_path):
    """In a new process, which is far quicker to fork than one that has run other tests."""
    source = """
        import pathlib, sys
        from tests.robustness.test_faults import JOBS, Trial, kill_at_every_step

        for name, prepare in JOBS.items():
            print(name, file=sys.stderr)
            (folder := pathlib.Path(sys.argv[1], name)).mkdir()
            kill_at_every_step(Trial(folder, prepare))
    """
    python_output(source, tmp_path)
    assert {folder.name for folder in tmp_path.iterdir()} == set(JOBS)


@pytest.mark.parametrize("name", [name for name in JOBS if name.startswith(("import", "save"))])
def test_everything_is_synced_before_the_rename_and_the_folder_after(tmp_path, name):
    trial, events = Trial(tmp_path, JOBS[name]), []

    def record(kind, file, perform):
        if kind != "read":
            events.append((kind, os.stat(file).st_ino))  # noqa: PTH116
        return perform()

    trial.reset()
    with intercepted(record):
        trial.run()
    (target,) = trial.site.out.iterdir()
    assert events[-3:] == [
        ("sync", target.stat().st_ino),
        ("rename", target.stat().st_ino),
        ("sync", trial.site.out.stat().st_ino),
    ]
    for inner in (target, *target.rglob("*")):
        assert [kind for kind, inode in events[:-2] if inode == inner.stat().st_ino][-1] == "sync"


def test_the_system_refuses_lmdbs_writes_at_any_page(tmp_path):
    """LMDB writes its file itself, so here the limit is the operating system's own."""
    path, ids = write_store(tmp_path / "g.gfg"), np.array([f"n{i}" for i in range(1000)])
    old, refusals = files_in(tmp_path), []
    tg.import_edges([(ids, ids)], tmp_path / "sample.gfg", relabel=True)
    size = (tmp_path / "sample.gfg" / "ids.lmdb").stat().st_size
    shutil.rmtree(tmp_path / "sample.gfg")

    def attempt():
        resource.setrlimit(resource.RLIMIT_FSIZE, (limit, limit))
        with pytest.raises(OSError) as caught:
            tg.import_edges([(ids, ids)], path, relabel=True, overwrite=True)
        assert "id dictionary" in str(caught.value) or limit < size // 2

    for limit in range(1024, size, 3072):
        refusals.append(in_fork(attempt))
        assert files_in(tmp_path) == old, limit
    assert set(refusals) == {0}


def test_an_error_in_zarrs_own_reads_is_not_a_missing_chunk(tmp_path, monkeypatch):
    source = tg.open_array(zarr.create_array(tmp_path / "in.zarr", data=VALUES, chunks=(8000,)))
    get = zarr.storage.LocalStore.get
    for chunk in range(5):

        async def failing(store, key, *arguments, chunk=chunk, **options):
            if key == f"c/{chunk}":
                raise OSError(errno.EIO, "Input/output error")
            return await get(store, key, *arguments, **options)

        monkeypatch.setattr(zarr.storage.LocalStore, "get", failing)
        with tg.execution() as scope, pytest.raises(OSError, match="Input/output"):
            (source + 1).save(tmp_path / "out.npy")
        assert scope.memory.ram.used == 0
        assert list(tmp_path.iterdir()) == [tmp_path / "in.zarr"]
