"""The LMDB file that maps a string id to its row.

LMDB maps its file and believes what it finds there, so damage would be a crash. The file is
therefore held to its checksums before LMDB sees it. It is mapped only for one small batch at a
time, under a lock: touched pages do not pile up in the RSS, it is never open twice, and no
mapping crosses a fork.
"""

from __future__ import annotations

import operator
import os
import threading
from collections.abc import Iterable, Sequence
from itertools import compress
from pathlib import Path

import numpy as np

from tiga.storage.budgets import MiB
from tiga.storage.files.handles import Recipe
from tiga.storage.formats.gfg.manifest import ID_DICTIONARY
from tiga.storage.formats.gfg.members import Members
from tiga.storage.rows import spans

KEY_BYTES = 511
"""LMDB's longest key. Ids that agree this far share an entry, which holds the first one's row."""

_LOOKUPS_PER_MAPPING = 64  # the kernel maps 64 KiB or more around each page that is touched
_ROOM_FOR_A_BATCH = 64 * MiB

_mapping = threading.Lock()
os.register_at_fork(
    before=_mapping.acquire, after_in_parent=_mapping.release, after_in_child=_mapping.release
)


def write_dictionary(path: Path, batches: Iterable[list[bytes]]) -> None:
    """`batches` are the ids in ascending order, about a megabyte at a time."""
    row, previous = 0, b""
    _append(path, [])
    for ids in batches:
        rows = np.arange(row, row + len(ids), dtype="<u8").view("V8").tolist()
        if max(map(len, keys := ids)) < KEY_BYTES:
            _append(path, zip(keys, rows, strict=True))
        else:
            keys = [each[:KEY_BYTES] for each in ids]
            is_first = map(operator.ne, keys, [previous, *keys])
            _append(path, compress(zip(keys, rows, strict=True), is_first))
        row, previous = row + len(keys), keys[-1]


def _append(path: Path, entries: Iterable[tuple[bytes, bytes]]) -> None:
    import lmdb

    size = (path.stat().st_size if path.exists() else 0) + _ROOM_FOR_A_BATCH
    try:
        with (
            _mapping,
            lmdb.open(
                str(path), size, subdir=False, lock=False, sync=False, mode=0o666, lib_version=0
            ) as environment,
            environment.begin(write=True) as transaction,
        ):
            given, added = transaction.cursor().putmulti(entries, append=True)
    except lmdb.Error as error:
        raise OSError(f"could not write the id dictionary ({error}); is the disk full?") from error
    if added != given:  # LMDB drops keys that are out of order without a word
        raise ValueError("string ids must be given in ascending order of their bytes")


class Dictionary:
    def __init__(self, members: Members) -> None:
        self._members = members
        self._checked_at: object = None

    def first_rows(self, ids: Sequence[bytes]) -> list[int | None]:
        """For each id, the first row whose id agrees with it in `KEY_BYTES` bytes."""
        import lmdb

        file = self._members.files[ID_DICTIONARY]
        rows: list[int | None] = []
        for begin, end in spans(len(ids), _LOOKUPS_PER_MAPPING):
            if (stamp := file.stamp()) != self._checked_at:
                self._members.read_through(ID_DICTIONARY)
                self._checked_at = stamp
            # By descriptor, because the path may belong to a newer store by now.
            place = f"/dev/fd/{file.descriptor}"
            with (
                _mapping,
                lmdb.open(
                    place, file.size, subdir=False, readonly=True, lock=False, readahead=False
                ) as environment,
                environment.begin() as transaction,
            ):
                for each in ids[begin:end]:
                    value = transaction.get(each[:KEY_BYTES]) if each else None
                    rows.append(None if value is None else int.from_bytes(value, "little"))
        return rows

    def __reduce__(self) -> Recipe:
        return Dictionary, (self._members,)
