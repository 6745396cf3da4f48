"""Making the n-th read, write, sync or rename of a job go wrong."""

import errno
import io
import itertools
import os
from contextlib import contextmanager
from pathlib import Path

import pytest

from tests.storage.processes import die
from tiga.storage.files import atomic


@contextmanager
def intercepted(handle):
    """Send each step through `handle(kind, file, perform)`; `perform(part)` does a part of it."""
    pwrite, preadv, rename, open_path = os.pwrite, os.preadv, atomic.rename, Path.open

    def share(data, part):
        return memoryview(data)[: max(int(len(data) * part), 1)]

    def write(file, data, at):
        return handle("write", file, lambda part=1: pwrite(file, share(data, part), at))

    def read(file, into, at):
        return handle("read", file, lambda part=1: preadv(file, [share(into[0], part)], at))

    def sync(file):  # not carried out: only a power cut could tell, and it is slow
        return handle("sync", file, lambda part=1: None)

    def move(source, *rest):
        return handle("rename", source, lambda part=1: rename(source, *rest) if part == 1 else None)

    class EdgeFile(io.FileIO):
        def readinto(self, into):
            fill = super().readinto
            return handle("read", self.fileno(), lambda part=1: fill(share(into, part)))

    def open_edges(path, *arguments, **options):
        if ".txt" in path.suffixes:
            return io.BufferedReader(EdgeFile(path))
        return open_path(path, *arguments, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "pwrite", write)
        patch.setattr(os, "preadv", read)
        patch.setattr(os, "fsync", sync)
        patch.setattr(atomic, "rename", move)
        patch.setattr(Path, "open", open_edges)
        yield


def failing(code):
    def fail(kind, file, perform):
        perform(0.5)  # a failed write may leave a part of its data behind
        raise OSError(code, os.strerror(code), *([str(file)] if kind == "rename" else []))

    return fail


def short(kind, file, perform):
    return perform(0.5 if kind in ("read", "write") else 1)


def kill(kind, file, perform):
    perform(0.5)
    die()


ERRORS = {"ENOSPC": failing(errno.ENOSPC), "EIO": failing(errno.EIO)}


@contextmanager
def fault_at(step, fault):
    """Gives a list that gets the kind of the step if the job comes that far."""
    steps, struck = itertools.count(), []

    def handle(kind, file, perform):
        if next(steps) != step:
            return perform()
        struck.append(kind)
        return fault(kind, file, perform)

    with intercepted(handle):
        yield struck
