"""Long reads and writes in C, against the general ones and the xxhash library."""

import errno
import os
import resource

import numpy as np
import pytest
import xxhash

from tests.storage.processes import in_fork
from tiga.paging.file_io import io_in_c
from tiga.storage.files import checksums
from tiga.storage.files.checksums import BLOCK_BYTES, CheckedBytes
from tiga.storage.files.handles import OpenFile, opened
from tiga.storage.files.io import write_all

ORIGIN, SIZE = 40, 12 * BLOCK_BYTES + 777


@pytest.fixture
def stored(tmp_path):
    data = np.random.default_rng(0).bytes(SIZE)
    (path := tmp_path / "member").write_bytes(bytes(ORIGIN) + data)
    starts = range(0, SIZE, BLOCK_BYTES)
    sums = [xxhash.xxh3_64_intdigest(data[at : at + BLOCK_BYTES]) for at in starts]
    return CheckedBytes(OpenFile(path), BLOCK_BYTES, lambda a, b: sums[a:b], ORIGIN), data, path


def read(checked, begin, end):
    with io_in_c():
        checked.read(begin, memoryview(into := bytearray(end - begin)))
    return into


def test_it_reads_any_long_range_without_the_general_reader(stored, monkeypatch):
    checked, data, _ = stored
    monkeypatch.setattr(CheckedBytes, "_read_by_block", None)
    for begin in (0, 1, BLOCK_BYTES - 1, BLOCK_BYTES, 200_001):
        for end in (begin + 3 * BLOCK_BYTES, 7 * BLOCK_BYTES + 1, 12 * BLOCK_BYTES):
            assert read(checked, begin, end) == data[begin:end]


def test_the_general_reader_takes_what_is_left(stored, monkeypatch):
    checked, data, _ = stored
    monkeypatch.setattr(checksums, "_MOST_CHECKSUMS", 5)
    for begin, end in np.sort(np.random.default_rng(1).integers(SIZE, size=(40, 2))).tolist():
        assert read(checked, begin, end) == data[begin:end]
        assert read(checked, begin, SIZE) == data[begin:]


@pytest.mark.parametrize("size", [1024, 2048, 65_536])
@pytest.mark.parametrize("in_c", [True, False])
def test_smaller_blocks(stored, size, in_c, monkeypatch):
    _, data, path = stored
    sums = [xxhash.xxh3_64_intdigest(data[at : at + size]) for at in range(0, SIZE, size)]
    checked = CheckedBytes(OpenFile(path), size, lambda a, b: sums[a:b], ORIGIN)
    into = bytearray(10 * BLOCK_BYTES)
    with io_in_c(in_c):
        with monkeypatch.context() as patch:
            if in_c:
                patch.setattr(CheckedBytes, "_read_by_block", None)
            checked.read(77, memoryview(into))
        assert into == data[77:][: len(into)]
        sums[9] ^= 1
        with pytest.raises(ValueError, match=r"block 9 .* fails its checksum"):
            checked.read(77, memoryview(into))


@pytest.mark.parametrize("place", [3, 4 * BLOCK_BYTES + 5, 9 * BLOCK_BYTES - 1])
def test_it_finds_damage_also_in_the_parts_of_blocks_that_were_not_asked_for(stored, place):
    checked, data, path = stored
    with path.open("r+b") as file:
        file.seek(ORIGIN + place)
        file.write(bytes([data[place] ^ 1]))
    with pytest.raises(ValueError, match=f"block {place // BLOCK_BYTES} .* fails its checksum"):
        read(checked, 100, 8 * BLOCK_BYTES + 100)


def test_a_file_that_shrinks_is_truncated(stored):
    checked, _, path = stored
    with path.open("r+b") as file:
        file.truncate(5 * BLOCK_BYTES)
    with pytest.raises(ValueError, match="truncated"):
        read(checked, 0, SIZE)


def write(path, offset, data):
    with io_in_c(), opened(path, os.O_WRONLY | os.O_CREAT) as file:
        write_all(file, offset, memoryview(data), path, step=1000)


@pytest.mark.parametrize("offset", [0, 1, 999, 1000])
def test_a_long_write_is_all_in_c(offset, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "pwrite", None)
    write(tmp_path / "file", offset, data := np.random.default_rng(0).bytes(5432))
    assert (tmp_path / "file").read_bytes() == bytes(offset) + data


def test_a_write_that_fails_in_c_names_its_file(tmp_path):
    write(path := tmp_path / "file", 0, bytes(3000))  # it is compiled while that may write

    def past_the_limit():
        resource.setrlimit(resource.RLIMIT_FSIZE, (4500, 4500))
        with pytest.raises(OSError, match=str(path)) as error:
            write(path, 0, bytes(9000))
        assert (error.value.errno, path.stat().st_size) == (errno.EFBIG, 4500)

    assert in_fork(past_the_limit) == 0
