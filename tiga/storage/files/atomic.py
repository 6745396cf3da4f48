"""Files and folders that appear whole or not at all, whatever fails and whenever.

The new contents are built in a hidden folder beside the target, synced, and renamed into place.
A folder that is replaced may also hold files of the user's. They are linked into the new one
before the rename, so they are at their paths at every moment.
"""

from __future__ import annotations

import ctypes
import errno
import os
import shutil
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import Literal

from tiga.storage.files.handles import opened
from tiga.storage.files.io import StrPath, named
from tiga.storage.files.temporary import TemporaryFolder, remove_abandoned

_PREFIX = ".tiga-partial-"
_NEW, _PREVIOUS = "new", "previous"
_LONGEST_PAUSE = 60  # seconds between the two renames of a writer that is alive
_UNSUPPORTED = (errno.EINVAL, errno.ENOSYS, errno.ENOTSUP)

RenameMode = Literal["replace", "create", "exchange"]
IsPart = Callable[[str], bool]
"""Whether a path inside a folder, relative to it, is a part of the store or array there."""


@contextmanager
def staged(
    path: StrPath, *, overwrite: bool, kind: str, parts_of: Callable[[Path], IsPart | None]
) -> Iterator[Path]:
    """A place to build a file or a folder, which moves to `path` if the block ends cleanly.

    `overwrite` replaces only a `kind`, for which `parts_of` is not None, and only those parts.
    """
    target = Path(os.path.realpath(path))
    owner = os.getpid()

    def check_target() -> None:
        if target.exists() and parts_of(target) is None:
            raise FileExistsError(
                f"{path} exists and is not {kind}, so it is not overwritten; "
                "choose another path, or remove it yourself"
            )
        if target.exists() and not overwrite:
            raise FileExistsError(
                f"{path} already exists; choose another path, or replace it with overwrite=True"
            )

    _make_folders(target.parent)
    _tidy(target.parent)
    check_target()
    staging = TemporaryFolder(target.parent, _PREFIX, _remove_staging)
    try:
        new = staging.path / _NEW
        yield new
        if os.getpid() != owner:
            raise RuntimeError(f"only the process that began to write {path} can finish it")
        _copy_permissions(target, new)
        _sync_tree(new)
        while True:
            check_target()
            kept = _users_files(target, parts_of)
            _link_all(kept, target, new)
            with suppress(FileExistsError):  # another writer came first: look again
                old = _publish(new, target, overwrite)
                break
        _link_all(_users_files(old, parts_of) - kept, old, target)  # those of the last moment
        _sync(target.parent)
    finally:
        staging.close()


def staged_file(path: StrPath, *, overwrite: bool) -> AbstractContextManager[Path]:
    def parts_of(target: Path) -> IsPart | None:
        return (lambda _: True) if target.is_file() else None

    return staged(path, overwrite=overwrite, kind="a file", parts_of=parts_of)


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


def _publish(new: Path, target: Path, overwrite: bool) -> Path:
    """Returns where the old folder is now, if there was one."""
    if overwrite and new.is_file():
        rename(new, target, "replace")
        return new
    old, replacing = new, overwrite and target.exists()
    try:
        rename(new, target, "exchange" if replacing else "create")
    except OSError as error:
        if error.errno not in _UNSUPPORTED:
            raise
        # NFS and the like have only the plain rename. The old folder steps aside for a moment,
        # to where `_put_back` finds it if we get no further.
        if replacing:
            old = new.with_name(_PREVIOUS) / target.name
            old.parent.mkdir()
            rename(target, old, "replace")
        rename(new, target, "replace")
    return old


def _users_files(folder: Path, parts_of: Callable[[Path], IsPart | None]) -> set[str]:
    """The files, links and empty folders in `folder` that are not its parts."""
    while folder.is_dir():
        with suppress(FileNotFoundError):
            before, is_part = folder.stat(), parts_of(folder)
            names = {name for name in _leaves(folder) if not is_part(name)} if is_part else set()
            if os.path.samestat(before, folder.stat()):  # or another writer has replaced it
                return names
    return set()


def _leaves(folder: StrPath, prefix: str = "") -> Iterator[str]:
    is_empty = True
    with os.scandir(folder) as entries:
        for entry in entries:
            is_empty = False
            if entry.is_dir(follow_symlinks=False):
                yield from _leaves(entry, f"{prefix}{entry.name}/")
            elif not entry.name.startswith(".nfs"):  # a deleted file that is still open
                yield prefix + entry.name
    if is_empty and prefix:
        yield prefix.removesuffix("/")


def _link_all(names: set[str], old: Path, new: Path) -> None:
    folders = {folder for name in names for folder in Path(name).parents}
    for name in names:
        source, link = old / name, new / name
        try:
            link.parent.mkdir(parents=True, exist_ok=True)
            if source.is_dir() and not source.is_symlink():
                link.mkdir(exist_ok=True)
            else:
                _link(source, link)
        except (FileExistsError, NotADirectoryError):
            raise FileExistsError(
                f"{source} was not written by Tiga, which now needs its name; move it elsewhere"
            ) from None
    for folder in folders:
        _copy_permissions(old / folder, new / folder)
        _sync(new / folder)


def _link(source: Path, link: Path) -> None:
    try:
        os.link(source, link, follow_symlinks=False)
    except OSError as error:
        # FAT has no links, and Linux makes none to another user's file.
        if error.errno not in (errno.EPERM, *_UNSUPPORTED) or os.path.lexists(link):
            raise
        shutil.copy2(source, link, follow_symlinks=False)
        if not link.is_symlink():
            _sync(link)


def _copy_permissions(old: Path, new: Path) -> None:
    """What was private stays private."""
    with suppress(OSError):  # there is no old one, or the file system has no modes
        new.chmod(old.stat().st_mode & 0o7077 | new.stat().st_mode & 0o700)


def _tidy(parent: Path) -> None:
    remove_abandoned(parent, _PREFIX, _remove_staging)
    for aside in parent.glob(f"{_PREFIX}*/{_PREVIOUS}"):  # of a host that may never come back
        with suppress(OSError):
            status = aside.stat()
            if status.st_uid == os.geteuid() and time.time() > status.st_mtime + _LONGEST_PAUSE:
                _put_back(aside.parent)


def _put_back(staging: Path) -> None:
    if (staging / _NEW).exists():
        for old in staging.glob(f"{_PREVIOUS}/*"):
            rename(old, staging.with_name(old.name), "replace")


def _remove_staging(staging: Path) -> None:
    _put_back(staging)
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
