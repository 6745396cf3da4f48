"""Scratch that the page cache has dropped is read past it."""

import errno
import os
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tiga.storage.files import direct
from tiga.storage.files.handles import opened
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.pool import fresh_bytes

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="O_DIRECT is Linux's")

DATA = np.random.default_rng(0).integers(256, size=(2 << 20) + 100, dtype=np.uint8)


@pytest.fixture
def file(tmp_path):
    file = BufferManager({}, spill_dir=tmp_path).scratch_file("a test")
    file.write(0, DATA)
    return file


def drop(file):
    with opened(file.path, os.O_RDONLY) as descriptor:
        os.fdatasync(descriptor)
        os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
    if is_cached(file):
        pytest.skip("this file system keeps its files in RAM")


def is_cached(file):
    with opened(file.path, os.O_RDONLY) as descriptor:
        return direct.is_cached(descriptor, 1 << 19)


@pytest.mark.parametrize(
    ("begin", "end", "refills"), [(4096, 1 << 20, False), (0, len(DATA), False), (8, 1 << 20, True)]
)
def test_aligned_reads_leave_the_cache_empty(file, begin, end, refills):
    assert is_cached(file)
    drop(file)
    file.read(begin, out := fresh_bytes(end - begin))
    assert_array_equal(out, DATA[begin:end])
    assert is_cached(file) == refills


def test_a_file_system_may_decline(file, monkeypatch):
    def refuse(path, flags):
        raise OSError(errno.EINVAL, "Invalid argument")

    drop(file)
    monkeypatch.setattr(direct, "opened", refuse)
    file.read(0, out := fresh_bytes(len(DATA)))
    assert_array_equal(out, DATA)
