"""Files and folders that appear whole or not at all, whatever fails and whenever.

The new contents are built in a hidden folder beside the target, synced, and renamed into place.
The writer holds a lock on that folder. The lock dies with the process, so an unlocked folder is
one that a killed writer left, and the next writer removes it.
"""

from __future__ import annotations

import ctypes
import errno
import fcntl
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from tiga.storage.files.handles import opened
from tiga.storage.files.io import StrPath, named

_PREFIX = ".tiga-partial-"
_PREVIOUS = "previous"
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

RenameMode = Literal["replace", "create", "exchange"]


@contextmanager
def staged(
    path: StrPath, *, overwrite: bool, kind: str, is_same_kind: Callable[[Path], bool]
) -> Iterator[Path]:
    """A place to build a file or a folder, which moves to `path` if the block ends cleanly.

    `overwrite` replaces only what `is_same_kind` recognizes. `kind` names that in errors.
    """
    target = Path(os.path.realpath(path))
    owner = os.getpid()

    def check_target() -> None:
        if target.exists() and not is_same_kind(target):
            raise FileExistsError(
                f"{path} exists and is not {kind}, so it is not overwritten; "
                "choose another path, or remove it yourself"
            )
        if target.exists() and not overwrite:
            raise FileExistsError(
                f"{path} already exists; choose another path, or replace it with overwrite=True"
            )

    _make_folders(target.parent)
    _remove_abandoned(target.parent)
    check_target()
    with _staging_folder(target.parent) as staging:
        new = staging / "new"
        yield new
        if os.getpid() != owner:
            raise RuntimeError(f"only the process that began to write {path} can finish it")
        _sync_tree(new)
        while True:
            check_target()
            with suppress(FileExistsError):  # another writer came first: look again
                _publish(new, target, overwrite)
                break
        _sync(target.parent)


def staged_file(path: StrPath, *, overwrite: bool) -> AbstractContextManager[Path]:
    return staged(path, overwrite=overwrite, kind="a file", is_same_kind=Path.is_file)


def rename(source: Path, target: Path, mode: RenameMode) -> None:
    """The only rename. `"create"` refuses an existing target; `"exchange"` swaps the two."""
    if mode == "replace":
        source.replace(target)
        return
    libc = ctypes.CDLL(None, use_errno=True)
    old, new = os.fsencode(source), os.fsencode(target)
    if sys.platform == "darwin":
        failed = libc.renamex_np(old, new, {"exchange": 2, "create": 4}[mode])
    elif hasattr(libc, "renameat2"):
        here = -100  # AT_FDCWD
        failed = libc.renameat2(here, old, here, new, {"create": 1, "exchange": 2}[mode])
    else:
        raise OSError(errno.ENOSYS, "the C library has no renameat2")
    if failed:
        code = ctypes.get_errno()
        raise OSError(code, os.strerror(code), str(target))


def _publish(new: Path, target: Path, overwrite: bool) -> None:
    if overwrite and new.is_file():
        rename(new, target, "replace")
        return
    replacing = overwrite and target.exists()
    try:
        rename(new, target, "exchange" if replacing else "create")
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # NFS and the like have only the plain rename. The old folder steps aside for a moment,
        # to where `_remove_staging` finds it and puts it back if we get no further.
        if replacing:
            aside = new.with_name(_PREVIOUS)
            aside.mkdir()
            rename(target, aside / target.name, "replace")
        rename(new, target, "replace")


@contextmanager
def _staging_folder(parent: Path) -> Iterator[Path]:
    owner = os.getpid()
    while True:
        staging = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=parent))
        with suppress(FileNotFoundError):
            lock = os.open(staging, os.O_RDONLY)
            fcntl.flock(lock, fcntl.LOCK_EX)
            if staging.exists():  # another writer's sweep may have come before the lock
                break
            os.close(lock)
    try:
        yield staging
    finally:
        if os.getpid() == owner:
            with suppress(OSError):  # what stays is for the next writer's sweep
                _remove_staging(staging)
        os.close(lock)


def _remove_abandoned(parent: Path) -> None:
    for staging in parent.glob(f"{_PREFIX}*"):
        # The folder may be in use, another user's, or just removed by another sweep.
        with suppress(OSError), opened(staging, os.O_RDONLY | os.O_NOFOLLOW) as lock:
            if os.fstat(lock).st_uid == os.geteuid():
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                _remove_staging(staging)


def _remove_staging(staging: Path) -> None:
    for old in staging.glob(f"{_PREVIOUS}/*"):
        if not (home := staging.with_name(old.name)).exists():
            rename(old, home, "replace")
    shutil.rmtree(staging)


def _make_folders(folder: Path) -> None:
    if not folder.exists():
        _make_folders(folder.parent)
        folder.mkdir(exist_ok=True)
        _sync(folder.parent)


def _sync_tree(path: Path) -> None:
    """Contents first, then the folder that names them."""
    if path.is_dir():
        with os.scandir(path) as entries:
            for entry in entries:
                _sync_tree(Path(entry))
    _sync(path)


def _sync(path: Path) -> None:
    with opened(path, os.O_RDONLY) as descriptor:
        try:
            os.fsync(descriptor)
        except OSError as error:
            if error.errno not in _UNSUPPORTED or not path.is_dir():  # some cannot sync a folder
                raise named(error, path) from None
