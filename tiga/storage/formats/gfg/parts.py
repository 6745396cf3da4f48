"""Which files in a folder are the store's own, and so are replaced by an overwrite."""

from __future__ import annotations

from pathlib import Path, PurePosixPath

from tiga.storage.files.atomic import IsPart
from tiga.storage.files.checksums import BLOCK_BYTES
from tiga.storage.files.handles import OpenFile
from tiga.storage.formats.gfg.manifest import COLUMNS, FAMILY, MANIFEST, OFFSETS, read_manifest
from tiga.storage.formats.gfg.members import CHECKSUMS_SUFFIX


def parts_of_store(path: Path) -> IsPart | None:
    """None unless `path` is an empty folder or a store, be it a damaged one."""
    if not _is_store(path):
        return None
    try:
        listed = read_manifest(OpenFile(path / MANIFEST)).member_sizes()
        members = {str(PurePosixPath(name)) for name, _ in listed}
    except (ValueError, FileNotFoundError):  # then a member is known by its checksums
        tables = (path.glob(f"*.{suffix}{CHECKSUMS_SUFFIX}") for suffix in ("bin", "lmdb"))
        members = {OFFSETS, COLUMNS, *(table.stem for found in tables for table in found)}
    return lambda name: name == MANIFEST or name.removesuffix(CHECKSUMS_SUFFIX) in members


def _is_store(path: Path) -> bool:
    if not path.is_dir():
        return False
    if (path / MANIFEST).is_file():
        manifest = OpenFile(path / MANIFEST)
        if f'"{FAMILY}'.encode() in manifest.take(0, min(manifest.size, BLOCK_BYTES)):
            return True
    has_index = (path / OFFSETS).is_file() and (path / COLUMNS).is_file()
    return (path.suffix == ".gfg" and has_index) or not any(path.iterdir())
