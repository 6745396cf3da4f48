"""Scratch files: private to a process, counted against the disk budget, gone when dropped.

Each process keeps its files in a temporary folder of its own.
"""

from __future__ import annotations

import errno
import itertools
import os
import shutil
import tempfile
import threading
import time
import warnings
import weakref
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from tiga.dtypes import Array
from tiga.storage.budgets import KiB
from tiga.storage.files.direct import aligned_front, is_cached, read_directly
from tiga.storage.files.handles import opened
from tiga.storage.files.io import as_bytes, read_exactly, write_all
from tiga.storage.files.temporary import TemporaryFolder, file_system, remove_abandoned

if TYPE_CHECKING:
    from tiga.storage.memory.ledger import Reservation

_PREFIX = "tiga-scratch-"
# Linux caches a longer write in huge pages. A virtual machine hands those back to its host when
# they are free, and touching them again makes the write five times as slow.
_LONGEST_WRITE = 256 * KiB
_TRUSTED_SECONDS = 0.2  # that a file stays cached: asking costs as much as reading a megabyte


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or _home() / ".cache") / "tiga"


def _home() -> Path:
    try:
        return Path.home()
    except RuntimeError:  # a container's user may have neither HOME nor an account
        return Path("/")


def is_in_ram(folder: Path) -> bool:
    return file_system(folder) in ("tmpfs", "ramfs")


def default_root() -> Path:
    """`TIGA_SPILL_DIR`, or else the first of the usual temporary folders that is on a disk."""
    if chosen := os.environ.get("TIGA_SPILL_DIR"):
        return Path(chosen)
    usual = Path(tempfile.gettempdir())
    candidates = (usual, Path("/var/tmp"), _home())
    return next((f for f in candidates if os.access(f, os.W_OK) and not is_in_ram(f)), usual)


def free_bytes(root: Path | None) -> int:
    """That scratch under `root` could take, even if that is not made yet."""
    root = (root or default_root()).absolute()
    nearest = next(x for x in (root, *root.parents) if os.access(x, os.F_OK))
    return shutil.disk_usage(nearest).free if os.access(nearest, os.W_OK) else 0


class ScratchFolder(TemporaryFolder):
    """This process's folder under one root. It exists only while something is in it."""

    def __init__(self, root: Path) -> None:
        if is_in_ram(root):
            warnings.warn(
                f"{root} is held in RAM, so spilling to it frees no memory; "
                "point spill_dir or TIGA_SPILL_DIR at a disk",
                RuntimeWarning,
                stacklevel=2,
            )
        try:
            root.mkdir(parents=True, exist_ok=True)
        except (FileExistsError, NotADirectoryError):
            cause = "a file is in its place; point spill_dir or TIGA_SPILL_DIR at a folder"
            raise NotADirectoryError(f"cannot spill to {root}: {cause}") from None
        remove_abandoned(root, _PREFIX)
        super().__init__(root.absolute(), _PREFIX)
        self.guard_against_sudden_exit()
        self._names = itertools.count()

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


class ScratchFile:
    """Bytes on disk. No descriptor stays open, so thousands of these can exist at once."""

    def __init__(self, root: Path | None, reservation: Reservation) -> None:
        self._root, self._reservation = root, reservation
        self._growing = threading.Lock()
        self.size, self._is_cached_until = 0, 0.0
        self._own(scratch_folder(root))

    def _own(self, folder: ScratchFolder, original: Path | None = None) -> None:
        path = folder.new_path()
        if original and original.exists():
            shutil.copyfile(original, path)
        self.path, self._owner = path, os.getpid()
        self.close = weakref.finalize(
            self, _remove_file, path, self._owner, self._reservation, folder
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
        if not out.size:
            return
        into, done = as_bytes(out), 0
        if (count := aligned_front(offset, out)) and not self.is_cached(offset + count // 2):
            done = read_directly(self.path, offset, into[:count])
        with opened(self.path, os.O_RDONLY) as descriptor:
            read_exactly(descriptor, offset + done, into[done:], self.path)

    def is_cached(self, offset: int) -> bool:
        """Whether reading that byte would probably not wait for the disk."""
        if (now := time.monotonic()) > self._is_cached_until:
            with opened(self.path, os.O_RDONLY) as descriptor:
                if not is_cached(descriptor, offset):
                    return False
            self._is_cached_until = now + _TRUSTED_SECONDS
        return True

    def read_pieces(self, offsets: Sequence[int], sizes: Sequence[int], out: Array) -> None:
        """Fill `out` with them, end to end."""
        if out.size:
            with opened(self.path, os.O_RDONLY) as descriptor:
                rest = as_bytes(out)
                for offset, size in zip(offsets, sizes, strict=True):
                    if size:
                        read_exactly(descriptor, offset, rest[:size], self.path)
                        rest = rest[size:]

    def _grow(self, size: int) -> None:
        if self._owner != os.getpid():  # a forked child writes to a copy, as it does in RAM
            self._own(scratch_folder(self._root), self.path)
        if size > self._reservation.nbytes:
            self._reservation.resize(size)
        self.size = max(self.size, size)

    def _write(self, offset: int, values: Array) -> None:
        try:
            with opened(self.path, os.O_WRONLY | os.O_CREAT) as descriptor:
                write_all(descriptor, offset, as_bytes(values), self.path, _LONGEST_WRITE)
        except OSError as error:
            if error.errno in (errno.ENOSPC, errno.EDQUOT):
                error.strerror = f"{error.strerror}; point spill_dir or TIGA_SPILL_DIR elsewhere"
            raise


def _remove_file(path: Path, owner: int, reservation: Reservation, _: ScratchFolder) -> None:
    if os.getpid() == owner:
        path.unlink(missing_ok=True)
    reservation.release()
