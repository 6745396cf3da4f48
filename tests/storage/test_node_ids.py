import os
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.storage.processes import in_fork, python_output
from tests.storage.stores import INTEGER_IDS, STRING_IDS, flip_bit, write_named_nodes
from tiga.storage.budgets import MiB
from tiga.storage.formats.gfg import Store
from tiga.storage.formats.gfg.ids import StringIds
from tiga.storage.memory.scope import execution

COUNT = 70_000
MANY = {
    "integer": np.arange(COUNT) * 2**45 - 2**60,
    "string": np.array(sorted(f"né{n}" + "\0" * (n % 3) for n in range(COUNT)), object),
}


@pytest.fixture(scope="module", params=MANY)
def many(request, tmp_path_factory):
    ids = MANY[request.param]
    return Store(write_named_nodes(tmp_path_factory.mktemp("ids") / "g", ids)), ids


def test_both_ways_in_any_order_and_shape(many):
    store, ids = many
    rows = np.random.default_rng(0).integers(COUNT, size=(2, 35_000))
    assert_array_equal(store.ids.ids_of(rows), ids[rows], strict=True)
    assert_array_equal(store.ids.rows_of(ids[rows]), rows, strict=True)
    assert store.ids.ids_of(COUNT - 1) == ids[-1]
    assert store.ids.rows_of(ids[-1]) == COUNT - 1


def test_scattered_rows_are_read_together(many):
    store, _ = many
    with execution() as scope:
        store.ids.ids_of(np.random.default_rng(0).permutation(COUNT)[:5000])
    assert scope.traffic.bytes_read < 2 * store.bytes_on_disk


@pytest.mark.parametrize("row", [-1, COUNT, 1.5, "1", 2**70, True])
def test_bad_rows(many, row):
    with pytest.raises(IndexError):
        many[0].ids.ids_of([row])


@pytest.mark.parametrize("unknown", [1, 2**62, -(2**62), 2**64, 0.5, "", "né", "\udc80", None])
def test_unknown_ids(many, unknown):
    store, ids = many
    with pytest.raises(KeyError, match="has no node"):
        store.ids.rows_of([ids[0], unknown])


def test_threads_forks_and_second_opens_share_a_store(many):
    store, ids = many

    def look_up(first):
        rows = np.arange(first, COUNT, 150)
        assert_array_equal(Store(store.path).ids.rows_of(ids[rows]), rows)
        assert_array_equal(store.ids.rows_of(ids[rows]), rows)

    with ThreadPoolExecutor(3) as pool:
        running = pool.map(look_up, range(6))
        assert in_fork(lambda: look_up(7)) == 0
        list(running)


def test_large_integers_never_pass_through_floats(tmp_path):
    ids = Store(write_named_nodes(tmp_path / "g", INTEGER_IDS)).ids
    assert ids.rows_of(np.array([2**63 - 1], np.uint64)) == [3]
    for unknown in ([2**63 - 2], np.array([2**63], np.uint64), np.array([2.0**63])):
        with pytest.raises(KeyError):
            ids.rows_of(unknown)


def test_string_ids_are_found_without_a_dictionary(tmp_path):
    names = MANY["string"][:3000]
    ids = StringIds(Store(write_named_nodes(tmp_path / "g", names)).ids.texts, "the graph")
    ids.verify()
    assert_array_equal(ids.rows_of(names[::-7]), np.arange(3000)[::-7])
    for unknown in ("", "né1\0\0", "z"):
        with pytest.raises(KeyError, match="has no node"):
            ids.rows_of([names[0], unknown])


def test_ids_longer_than_an_lmdb_key(tmp_path):
    prefix = "u" * 511
    names = ["a", prefix[:-1], prefix, *(f"{prefix}{n:02}" for n in range(0, 40, 2)), "z" * 65_536]
    store = Store(write_named_nodes(tmp_path / "g", names))
    store.verify()
    assert store.ids.rows_of(names).tolist() == list(range(len(names)))
    for unknown in (prefix + "03", prefix + "99", "z" * 511, "z" * 70_000):
        with pytest.raises(KeyError):
            store.ids.rows_of([unknown])


@pytest.mark.parametrize(
    "harm", [lambda file: os.truncate(file, 8192), lambda file: flip_bit(file, 8204)]
)
def test_a_dictionary_harmed_while_open_is_an_error_and_not_a_crash(tmp_path, harm):
    path = write_named_nodes(tmp_path / "g", STRING_IDS)
    os.utime(path / "ids.lmdb", (0, 0))  # the harm must not fall in the same tick of the clock
    ids = Store(path).ids
    assert ids.rows_of(["7"]) == [1]
    harm(path / "ids.lmdb")
    with pytest.raises(ValueError, match=r"ids\.lmdb"):
        ids.rows_of(["7"])


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak RSS from /proc")
def test_a_large_dictionary_is_written_and_read_in_little_memory(tmp_path):
    source = """
        import shutil, sys
        import numpy as np
        from tiga.storage.formats.gfg import Store, StoreWriter, Texts
        from tiga.storage.memory.scope import execution

        def peak_after(count):
            with StoreWriter(sys.argv[1]) as writer:
                writer.begin(count, count)
                for first in range(0, count, 1000):
                    writer.add_ids(Texts.of([b"%0300d" % n for n in range(first, first + 1000)]))
                    writer.add_degrees(np.zeros(1000, int))
            store = Store(sys.argv[1])
            for first in range(0, count, 1000):
                store.ids.ids_of(np.arange(first, first + 1000))
            store.ids.rows_of(store.ids.ids_of(np.arange(0, count, 100)))
            shutil.rmtree(store.path)
            return execution().memory_report()["peak_rss_bytes"]

        baseline = peak_after(1000)
        print(peak_after(200_000) - baseline)
    """
    assert int(python_output(source, tmp_path / "g")) < 16 * MiB  # the dictionary has 60 MiB
