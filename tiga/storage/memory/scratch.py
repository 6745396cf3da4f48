"""Scratch files: private to a process, counted against the disk budget, gone when dropped.

Each process keeps its files in a folder of its own and holds a lock on it. The lock dies with
the process, so an unlocked folder is one that a killed job left, and the next job removes it.
"""

from __future__ import annotations

import errno
import fcntl
import itertools
import os
import shutil
import tempfile
import threading
import warnings
import weakref
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING

from tiga.dtypes import Array
from tiga.storage.files.direct import read_if_dropped
from tiga.storage.files.handles import opened
from tiga.storage.files.io import as_bytes, read_exactly, write_all

if TYPE_CHECKING:
    from tiga.storage.memory.ledger import Reservation

_PREFIX = "tiga-scratch-"


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache") / "tiga"


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # a container's user may have neither HOME nor an account
        return Path("/")


@cache
def is_in_ram(folder: Path) -> bool:
    import psutil

    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost is not None and innermost.fstype in ("tmpfs", "ramfs")


def default_root() -> Path:
    """`TIGA_SPILL_DIR`, or else the first of the usual temporary folders that is on a disk."""
    if chosen := os.environ.get("TIGA_SPILL_DIR"):
        return Path(chosen)
    usual = Path(tempfile.gettempdir())
    candidates = (usual, Path("/var/tmp"), _home())
    return next((f for f in candidates if os.access(f, os.W_OK) and not is_in_ram(f)), usual)


class ScratchFolder:
    """This process's folder under one root. It exists only while something is in it."""

    def __init__(self, root: Path) -> None:
        if is_in_ram(root):
            warnings.warn(
                f"{root} is held in RAM, so spilling to it frees no memory; "
                "point spill_dir or TIGA_SPILL_DIR at a disk",
                RuntimeWarning,
                stacklevel=2,
            )
        root.mkdir(parents=True, exist_ok=True)
        _remove_abandoned(root)
        while True:
            self.path = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=root.absolute()))
            with suppress(FileNotFoundError):
                lock = os.open(self.path, os.O_RDONLY)
                fcntl.flock(lock, fcntl.LOCK_EX)
                if self.path.exists():  # another job's sweep may have come before the lock
                    break
                os.close(lock)
        self._names = itertools.count()
        self._remove = weakref.finalize(self, _remove_folder, self.path, lock, os.getpid())

    def new_path(self) -> Path:
        """A name that stays valid for as long as this object lives."""
        return self.path / str(next(self._names))


_folders: weakref.WeakValueDictionary[tuple[int, Path], ScratchFolder] = (
    weakref.WeakValueDictionary()
)
_opening = threading.RLock()
os.register_at_fork(after_in_child=_opening._at_fork_reinit)  # type: ignore[attr-defined]


def scratch_folder(root: Path | None) -> ScratchFolder:
    key = (os.getpid(), root or default_root())
    with _opening:
        if (folder := _folders.get(key)) is None:
            folder = _folders[key] = ScratchFolder(key[1])
        return folder


def _remove_folder(path: Path, lock: int, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)
    os.close(lock)


def _remove_abandoned(root: Path) -> None:
    for path in root.glob(f"{_PREFIX}*"):
        # The folder may be in use, another user's, or just removed by another sweep.
        with suppress(OSError), opened(path, os.O_RDONLY | os.O_NOFOLLOW) as lock:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            shutil.rmtree(path)


class ScratchFile:
    """Bytes on disk. No descriptor stays open, so thousands of these can exist at once."""

    def __init__(self, root: Path | None, reservation: Reservation) -> None:
        self._reservation = reservation
        self._growing = threading.Lock()
        self.size = 0
        folder = scratch_folder(root)
        self.path = folder.new_path()
        self.close = weakref.finalize(
            self, _remove_file, self.path, os.getpid(), reservation, folder
        )

    def write(self, offset: int, values: Array) -> None:
        with self._growing:
            self._grow(offset + values.nbytes)
        self._write(offset, values)

    def append(self, values: Array) -> int:
        """Write at the end, and return where."""
        with self._growing:
            offset = self.size
            self._grow(offset + values.nbytes)
        self._write(offset, values)
        return offset

    def read(self, offset: int, out: Array) -> None:
        if out.size:
            with opened(self.path, os.O_RDONLY) as descriptor:
                done = read_if_dropped(descriptor, self.path, offset, out)
                read_exactly(descriptor, offset + done, as_bytes(out)[done:], self.path)

    def _grow(self, size: int) -> None:
        if size > self._reservation.nbytes:
            self._reservation.resize(size)
        self.size = max(self.size, size)

    def _write(self, offset: int, values: Array) -> None:
        try:
            with opened(self.path, os.O_WRONLY | os.O_CREAT) as descriptor:
                write_all(descriptor, offset, as_bytes(values), self.path)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.strerror = f"{error.strerror}; point spill_dir or TIGA_SPILL_DIR elsewhere"
            raise


def _remove_file(path: Path, owner: int, reservation: Reservation, _: ScratchFolder) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
    reservation.release()
