import itertools
import os
import subprocess
import sys
from functools import partial

import numpy as np
import pytest

from tests.graphs.importing.support import assert_has_edges, bytes_of, edges_of
from tests.storage.processes import in_fork
from tiga.graphs.importing import import_edges
from tiga.graphs.importing.numbering import dictionary
from tiga.storage.budgets import MiB
from tiga.storage.formats.gfg import Store
from tiga.storage.memory.scope import execution

INT64 = np.iinfo(np.int64)

IDS = {
    "dense": lambda rng, n: rng.integers(-n, n, n),
    "dense at the top of int64": lambda rng, n: INT64.max - rng.integers(0, n, n),
    "dense at the bottom of int64": lambda rng, n: INT64.min + rng.integers(0, n, n),
    "sparse": lambda rng, n: rng.integers(INT64.min, INT64.max, 2 * n),
    "clustered": lambda rng, n: rng.integers(0, n, n // 4) + rng.choice([-(2**63), 2**62], n // 4),
    "strings": lambda rng, n: np.array([f"é{k:x}" for k in rng.integers(0, 4 * n, n)], object),
    "common prefixes": lambda rng, n: np.array(
        ["p" * (k % 40) + "\0" * (k % 3) + str(k % 997) for k in range(n // 4)], object
    ),
}


@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
@pytest.mark.parametrize("kind", IDS)
def test_relabelling_numbers_ids_in_ascending_order(kind, memory, imported):
    """The small budget takes the dictionary through many epochs and two levels of merging."""
    rng = np.random.default_rng(0)
    src, dst = rng.choice(IDS[kind](rng, 60_000), (2, 80_000))
    position = np.arange(len(src))
    store = imported([(src, dst, {"position": position})], relabel=True, memory=memory)
    ids = store.ids.ids_of(np.arange(store.num_dst))
    assert ids.tolist() == sorted({*src.tolist(), *dst.tolist()})
    assert_has_edges(store, src, dst, position=position)


def test_the_longest_ids_under_a_small_budget(imported):
    ids = np.array([f"{k:65536}" for k in range(60)], object)
    store = imported([(ids, ids[::-1])], relabel=True, memory="2MiB")
    assert_has_edges(store, ids, ids[::-1])


@pytest.mark.parametrize("relabel", [False, True])
def test_direction(relabel, imported, saved):
    path = saved("0 1 5\n2 1 6\n1 1 7\n0 1 8\n1 2 9\n")
    turned = [(1, 0, 5), (1, 0, 8), (1, 1, 7), (2, 1, 9), (1, 2, 6)]
    assert edges_of(imported(path, relabel=relabel, reverse=True)) == turned
    assert edges_of(imported(path, relabel=relabel, undirected=True)) == [
        *[(1, 0, 5), (1, 0, 8)],
        *[(0, 1, 5), (2, 1, 6), (1, 1, 7), (0, 1, 8), (2, 1, 9)],
        *[(1, 2, 6), (1, 2, 9)],
    ]


def test_counts_without_relabelling(imported, saved):
    def counts(source, **options):
        store = imported(source, relabel=False, **options)
        return store.num_src, store.num_dst, store.num_edges

    assert counts(saved("7 2\n")) == (8, 8, 1)
    assert counts(saved("7 2\n"), num_nodes=100_000) == (100_000, 100_000, 1)
    assert counts(saved("7 2\n"), nodes=saved("11\n", "nodes.txt")) == (12, 12, 1)
    assert counts([]) == (0, 0, 0)
    assert counts([], num_nodes=3) == (3, 3, 0)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"num_nodes": 5}, ValueError, "needs relabel=False"),
        ({"num_nodes": -1}, ValueError, "cannot be -1"),
        ({"columns": "ab"}, ValueError, r"columns is \(src, dst\)"),
        ({"weight_dtype": "uint16"}, TypeError, "not supported"),
        ({"memory": "64KiB"}, MemoryError, "needs 1 MiB of RAM"),
        ({"nodes": "absent.txt"}, FileNotFoundError, r"absent\.txt"),
    ],
)
def test_bad_options_are_refused_before_the_edges_are_read(
    options, error, message, imported, saved
):
    with pytest.raises(error, match=message):
        imported(saved("1 2\n" * 1100 + "not read\x00\n"), **options)


def test_an_existing_store_is_replaced_only_on_request(saved, tmp_path):
    path = tmp_path / "g.gfg"
    import_edges(saved("1 2\n"), path)
    with pytest.raises(FileExistsError):
        import_edges(saved("3 4\n"), path)
    assert import_edges(saved("3 4\n5 6\n"), path, overwrite=True).num_edges == 2
    assert edges_of(Store(path)) == [(3, 4), (5, 6)]


def test_progress(imported, saved, capsys):
    imported(saved("a b\n"))
    assert capsys.readouterr().err == ""
    imported(saved("a b\n"), progress=True)
    assert "reading edges.txt" in capsys.readouterr().err


@pytest.mark.parametrize("relabel", [False, True])
@pytest.mark.parametrize("failure", [ValueError, KeyboardInterrupt, MemoryError])
def test_a_failed_import_leaves_only_the_old_store(failure, relabel, tmp_path):
    path, scratch = tmp_path / "g.gfg", tmp_path / "scratch"
    import_edges([([0], [1])], path)
    old = bytes_of(Store(path))

    def chunks():
        yield from np.random.default_rng(0).integers(0, 1000, (10, 2, 10_000))
        assert any(scratch.glob("*/*"))
        if failure is KeyboardInterrupt:
            raise failure
        if failure is ValueError:
            yield [0], []

    disk = 1_190_000 if failure is MemoryError else 100 * MiB  # full when the last run is written
    with execution(memory={"ram": MiB, "nvme": disk}, spill_dir=scratch) as scope:
        with pytest.raises(failure) as caught:
            import_edges(chunks(), path, relabel=relabel, overwrite=True)
        assert caught.traceback  # which still holds every frame of the import
        assert not any(scope.memory_report()["live_bytes"].values())
    assert sorted(tmp_path.iterdir()) == [path, scratch]
    assert not any(scratch.iterdir())
    assert bytes_of(Store(path)) == old


IMPORT_AND_REPORT = """
import sys
from tiga.graphs.importing import import_edges
from tiga.storage.memory.scope import execution

with execution(memory={"ram": "64MiB"}) as scope:
    import_edges(sys.argv[1], sys.argv[1] + ".gfg")
print(scope.memory_report()["peak_rss_bytes"])
"""


def test_a_dictionary_larger_than_the_budget_keeps_the_rss_rule(tmp_path):
    def peak_rss(count):
        path = tmp_path / f"{count}.txt"
        with path.open("w") as file:
            for k in range(count):
                file.write(
                    f"https://example.org/{k * 7919 % count:040} user-{k * 31 % count:045}\n"
                )
        command = [sys.executable, "-c", IMPORT_AND_REPORT, path]
        peak = int(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)
        assert Store(f"{path}.gfg").num_dst == 2 * count
        return peak

    assert peak_rss(700_001) - peak_rss(10) <= 1.1 * 64 * MiB  # 73 MiB of distinct ids


def test_a_kill_while_appending_leaves_the_old_store_or_the_new(saved, tmp_path):
    """The process dies before each call that makes something last, in turn."""
    path, more = tmp_path / "g.gfg", saved("b c\n")
    states = [[("a", "b")], [("a", "b"), ("b", "c")]]

    def append_until(calls):
        def dying(call):
            return lambda *a, **k: os._exit(9) if next(count) == calls else call(*a, **k)

        count = itertools.count()
        os.fsync = dying(lambda _: None)
        os.rename, os.replace, os.unlink = map(dying, (os.rename, os.replace, os.unlink))
        with execution(spill_dir=tmp_path / "scratch"):
            import_edges([path, more], path, overwrite=True)

    seen = []
    for calls in itertools.count(0, 3):
        if not seen or seen[-1]:
            import_edges([(["a"], ["b"])], path, relabel=True, overwrite=True)
        status = in_fork(partial(append_until, calls))
        seen.append(states.index(edges_of(Store(path))))
        if not status:
            break
    assert seen == sorted(seen) and (seen[0], seen[-1]) == (0, 1)


@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
def test_loops_and_duplicates_are_counted(memory, imported):
    rng = np.random.default_rng(0)
    src, dst = rng.integers(0, 3000, 60_000), rng.zipf(1.5, 60_000) % 3000
    account = imported([(src, dst)], memory=memory).account
    assert account["loops"] == (src == dst).sum()
    assert account["duplicates"] == len(src) - len(np.unique(src * 3000 + dst))


def test_buckets_of_ids_on_several_threads(imported, monkeypatch):
    monkeypatch.setenv("TIGA_NUM_THREADS", "3")
    for name, value in {
        "_IDS_IN_A_BUCKET": 5000,
        "_SHORTEST_SEGMENT": 100,
        "_BUDGET_PER_THREAD": 1,
    }.items():
        monkeypatch.setattr(dictionary, name, value)
    rng = np.random.default_rng(0)
    src, dst = rng.choice(IDS["strings"](rng, 40_000), (2, 30_000))
    assert_has_edges(imported([(src, dst)], relabel=True, memory="2MiB"), src, dst)
