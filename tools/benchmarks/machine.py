"""What the hardware can move: the limit that each row is held against."""

import mmap
import os
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

GiB = 1 << 30


def _rate(work, parts, nbytes):
    with ThreadPoolExecutor(len(parts)) as pool:
        started = time.perf_counter()
        list(pool.map(work, parts))
        return nbytes / (time.perf_counter() - started)


def memory_bandwidth(threads):
    """Bytes a second, reading in order on all threads."""
    parts = np.array_split(np.ones(GiB // 4, np.int32), threads)
    return max(_rate(np.max, parts, GiB) for _ in range(5))


def disk_bandwidth(folder, shrink):
    """Bytes a second, reading past the page cache with a few large requests in flight."""
    path, step, readers = folder / "bandwidth", 8 << 20, 4
    size = max(2 * GiB >> shrink, readers * step)
    with path.open("wb") as file:
        for _ in range(size // step):
            file.write(np.random.default_rng(0).bytes(1 << 16) * (step >> 16))
        file.flush()
        os.fsync(file.fileno())
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECT)

    def read(reader):
        buffer = mmap.mmap(-1, step)
        for offset in range(reader * step, size, readers * step):
            os.preadv(descriptor, [buffer], offset)

    try:
        return max(_rate(read, range(readers), size) for _ in range(2))
    finally:
        os.close(descriptor)
        path.unlink()
