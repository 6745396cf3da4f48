"""Temporary folders that go with their process, however it ends, and never before.

The owner holds a lock on its folder, which dies with it. But a lock on a folder is known only to
the kernel that took it: NFS does not tell its server. So the folder's name says which mount of
which running system made it, and only there does a free lock mean that it is abandoned.
"""

from __future__ import annotations

import atexit
import fcntl
import hashlib
import os
import shutil
import sys
import threading
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from functools import cache
from pathlib import Path

from tiga.storage.files.handles import opened

_LOCAL_FILE_SYSTEMS = ("apfs", "btrfs", "ext3", "ext4", "f2fs", "hfs", "overlay", "xfs", "zfs")
_IMPORTED_BY = os.getpid()

Remove = Callable[[Path], None]

# A folder is listed before it is made and until it is gone, so Ctrl-C cannot make us forget it.
_owned: dict[Path, tuple[int, Remove, ExitStack]] = {}


class TemporaryFolder:
    """A new folder in `parent`, which `remove` deletes on `close` or when this is dropped."""

    def __init__(self, parent: Path, prefix: str, remove: Remove = shutil.rmtree) -> None:
        while True:
            self.path = parent / f"{prefix}{_host()}-{_mount(parent)}-{os.urandom(6).hex()}"
            self._held = held = ExitStack()
            self.close = weakref.finalize(self, _release, self.path)
            _owned[self.path] = os.getpid(), remove, held
            self.path.mkdir(0o700)
            with suppress(FileNotFoundError):
                lock = held.enter_context(opened(self.path, os.O_RDONLY))
                with suppress(OSError):  # where there are no locks, no sweep gets one either
                    fcntl.flock(lock, fcntl.LOCK_EX)
                if self.path.exists():  # another job's sweep may have come before the lock
                    break
            self.close()

    def guard_against_sudden_exit(self) -> None:
        """In a worker, which ends by `os._exit` or SIGTERM, leave a shell to delete the folder."""
        workers = sys.modules.get("multiprocessing.process")
        if workers and workers.parent_process():
            _release_when_worker_returns(os.getpid())
        elif os.getpid() == _IMPORTED_BY:
            return
        import subprocess

        command = ["/bin/sh", "-c", 'read _; exec rm -rf -- "$0"', str(self.path)]
        with suppress(OSError):  # without a shell, it is left to the next job's sweep
            shell = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.DEVNULL, start_new_session=True
            )
            self._held.enter_context(shell)
            self._held.callback(shell.kill)


def _release(path: Path) -> None:
    if path in _owned and _owned[path][0] == os.getpid():  # a forked child leaves its parent's
        _, remove, held = _owned[path]
        with held, suppress(OSError):  # what stays is for the exit, or the next job's sweep
            remove(path)
        if not os.path.lexists(path):
            _owned.pop(path, None)


@atexit.register
def _release_all() -> None:
    for path in list(_owned):
        _release(path)


@cache
def _release_when_worker_returns(process: int) -> None:
    """The shell comes a moment late for a parent that has just joined the worker."""
    from multiprocessing.util import Finalize

    def release() -> None:
        others = (t for t in threading.enumerate() if t is not threading.current_thread())
        if all(thread.daemon or thread.name.startswith("tiga") for thread in others):
            _release_all()

    Finalize(None, release, exitpriority=-100)  # after its queues have sent their last values


def remove_abandoned(parent: Path, prefix: str, remove: Remove = shutil.rmtree) -> None:
    for path in parent.glob(f"{prefix}*-*-*"):
        host, mount, *_ = path.name.removeprefix(prefix).split("-")
        # The folder may be in use, another user's, or just removed by another sweep.
        with suppress(OSError), opened(path, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW) as lock:
            is_from_here = mount == _mount(parent) or (host == _host() and _predates_boot(path))
            if is_from_here and os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(path)


def _predates_boot(path: Path) -> bool:
    """Only on a local disk, since clones of one machine may share a network's."""
    import psutil

    is_local = file_system(path.parent) in _LOCAL_FILE_SYSTEMS
    return is_local and path.stat().st_mtime < psutil.boot_time()


@cache
def file_system(folder: Path) -> str | None:
    """The type of the file system that holds `folder`, such as "ext4"."""
    import psutil

    folder = folder.resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    innermost = max(reversed(mounts), key=lambda mount: len(mount.mountpoint), default=None)
    return innermost.fstype if innermost else None


def _host() -> str:
    return _digest(os.uname().nodename)


def _mount(folder: Path) -> str:
    """Two mounts of one share have separate locks. A local disk has one set, wherever it is."""
    is_local = file_system(folder) in _LOCAL_FILE_SYSTEMS
    return _digest(_boot() if is_local else f"{_boot()} {folder.stat().st_dev}")


@cache
def _boot() -> str:
    """Containers on one machine have the same, as they have the same locks."""
    with suppress(OSError):
        return Path("/proc/sys/kernel/random/boot_id").read_text()
    import psutil

    return f"{_host()} {psutil.boot_time()}"


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:12]
