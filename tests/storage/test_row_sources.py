"""What every row source promises."""

import pickle
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

from tests.storage.processes import in_fork
from tests.storage.stores import write_foreign_snapshot, write_old_store, write_store
from tiga.storage.budgets import KiB
from tiga.storage.formats.arrays import array_writer, open_array
from tiga.storage.formats.gfg import Store
from tiga.storage.formats.snapshots import open_snapshot
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.rows import Formula, InMemory, Window

# Several checksum blocks, none of which ends with a row.
VALUES = np.arange(1201 * 7 * 5, dtype=np.float64).reshape(1201, 7, 5)
NO_EDGES = (np.zeros(len(VALUES) + 1, int), [])


def block(folder, **options):
    manager = BufferManager({}, spill_dir=folder)
    result = Block.create(manager, VALUES.shape, VALUES.dtype, **options)
    result.write(0, VALUES)
    return result


def field(write, folder):
    path = write(folder / "g.gfg", *NO_EDGES, fields={("dst", "x"): VALUES})
    return Store(path).fields["dst"]["x"]


def written(path):
    with array_writer(path, VALUES.shape, VALUES.dtype) as sink:
        sink.write(0, VALUES)
    return path


def npy(folder, values):
    np.save(folder / "x.npy", values)
    return open_array(folder / "x.npy")[0]


def zarr_array(folder, dtype="f8", **options):
    zarr.create_array(folder / "x.zarr", data=VALUES.astype(dtype), **options)
    return open_array(folder / "x.zarr")[0]


IN_PROCESS = {
    "contiguous": lambda _: InMemory(VALUES),
    "strided": lambda _: InMemory(np.asfortranarray(VALUES[::-1])[::-1]),
    "byte-swapped": lambda _: InMemory(VALUES.astype(">f8")),
    "window": lambda _: Window(InMemory(np.arange(-9.0, VALUES.size + 9)), VALUES.shape, 9),
    "formula": lambda _: Formula(VALUES.size, VALUES.dtype, lambda at: at).reshape(VALUES.shape),
    "block in RAM": block,
    "block on disk": lambda folder: block(folder, room=0),
}
IN_FILES = {
    "gfg v2": lambda folder: field(write_old_store, folder),
    "gfg v3": lambda folder: field(write_store, folder),
    "snapshot": lambda folder: open_snapshot(written(folder / "x")),
    "foreign snapshot": lambda folder: open_snapshot(write_foreign_snapshot(folder / "x", VALUES)),
    "npy": lambda folder: npy(folder, VALUES),
    "npy big-endian": lambda folder: npy(folder, VALUES.astype(">f8")),
    "npy Fortran": lambda folder: npy(folder, VALUES.T),
    "zarr of ours": lambda folder: open_array(written(folder / "x.zarr"))[0],
    "zarr v2": lambda folder: zarr_array(
        folder, ">f8", chunks=(700, 4, 5), zarr_format=2, order="F"
    ),
    "zarr v3": lambda folder: zarr_array(folder, chunks=(500, 7, 3)),
    "zarr sharded": lambda folder: zarr_array(folder, chunks=(400, 4, 5), shards=(800, 8, 5)),
}
SOURCES = IN_PROCESS | IN_FILES


@pytest.fixture(scope="module", params=SOURCES)
def source(request, tmp_path_factory):
    return SOURCES[request.param](tmp_path_factory.mktemp("source"))


def check_run(source, start, count):
    out = np.full(count + 2, -1.0)
    source.read(start, out[1:-1])
    assert_array_equal(out, np.concatenate([[-1], VALUES.reshape(-1)[start : start + count], [-1]]))


def test_describes_itself(source):
    assert (source.shape, source.dtype, source.nbytes) == (VALUES.shape, "=f8", VALUES.nbytes)
    assert (source.row_size, source.row_bytes) == (35, 280)
    assert_array_equal(source.whole(), VALUES, strict=True)


def test_reads_any_run_of_elements_and_nothing_more(source):
    edges = [(0, 0), (0, 1), (VALUES.size, 0), (VALUES.size - 1, 1), (16_384, 16_384), (16_383, 2)]
    bounds = np.sort(np.random.default_rng(0).integers(VALUES.size, size=(8, 2))).tolist()
    for start, count in edges + [(begin, end - begin) for begin, end in bounds]:
        check_run(source, start, count)


def test_rows_go_to_the_front_of_a_buffer(source):
    buffer = np.empty(1000)
    rows = source.rows(490, 510, buffer)
    assert_array_equal(rows, VALUES[490:510])
    assert np.shares_memory(rows, buffer[:1])


@pytest.mark.parametrize("bounds", [(-1, 2), (3, 2), (0, len(VALUES) + 1)])
def test_rows_outside_are_refused(source, bounds):
    with pytest.raises(IndexError):
        source.rows(*bounds)


def test_pages_at_any_row_width(source):
    assert_array_equal(source.reshape((5, 8407)).rows(1, 3), VALUES.reshape(5, -1)[1:3])


def test_pins_exactly_when_resident(source):
    with source.pin() as array:
        assert (array is not None) == source.resident
        if array is not None:
            assert array.flags.c_contiguous
            assert_array_equal(array, VALUES)


def test_allocates_no_more_than_it_declares(source):
    out = np.empty(30_000)
    source.read(11, out)
    tracemalloc.start()
    try:
        source.read(11, out)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak <= source.read_scratch + 100 * KiB


def test_threads_read_at_once(source):
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda start: check_run(source, start, 3000), range(0, 39_000, 3000)))


def test_a_forked_child_reads_and_leaves_it_readable(source):
    check_run(source, 5, 20_000)
    assert in_fork(lambda: check_run(source, 100, 30_000)) == 0
    check_run(source, 20_005, 20_000)


@pytest.mark.parametrize("kind", IN_FILES)
def test_files_pickle_by_reference(kind, tmp_path):
    data = pickle.dumps(IN_FILES[kind](tmp_path))
    assert len(data) < 8 * KiB
    assert_array_equal(pickle.loads(data).whole(), VALUES)
