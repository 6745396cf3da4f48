"""Tensor snapshots: a JSON header, then the raw values. `docs/format.md` gives the layout."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from tiga.dtypes import Array, NumpyDType, Shape, as_dtype
from tiga.storage.files.checksums import BLOCK_BYTES, BlockHasher, CheckedBytes
from tiga.storage.files.handles import Bytes, FileRows, NewFile, OpenFile, damaged, outwait, reopen
from tiga.storage.files.io import StrPath, as_bytes
from tiga.storage.formats.metadata import Metadata, canonical, sealed
from tiga.storage.formats.sinks import Put

MAGIC = b"GFSPILL1\n"
MAX_HEADER_BYTES = 65_536
MAX_BLOCKS = 2_048
_PREAMBLE = len(MAGIC) + 4
_ALIGNMENT = 4_096


class Snapshot(FileRows):
    """`version` is the saved value's own, not the format's."""

    def __init__(self, file: OpenFile) -> None:
        header, origin = _read_header(file)
        # Either key marks a header as ours, so that damage to one cannot switch the checks off.
        checked = "block_bytes" in header.values or "checksums" in header.values
        if checked:
            header.check_seal()
        else:
            outwait(file.modified)
        shape, dtype = header.shape("shape"), header.dtype("dtype")
        self.version = header.count("version")
        file.require_size(origin + math.prod(shape) * dtype.itemsize)
        data: Bytes = _checked_payload(file, header, origin) if checked else file
        recipe = (reopen, (Snapshot, file.path, file.stamp()))
        super().__init__(data, shape, dtype, recipe, 0 if checked else origin)


def open_snapshot(path: StrPath) -> Snapshot:
    """Reads only the header."""
    return Snapshot(OpenFile(Path(path).absolute()))


def _read_header(file: OpenFile) -> tuple[Metadata, int]:
    preamble = file.take(0, min(file.size, _PREAMBLE))
    if not preamble.startswith(MAGIC):
        raise ValueError(
            f"{file.path} is not a tensor snapshot, or is a damaged one: it does not begin with "
            f"{MAGIC!r}. Open .npy and Zarr with tg.open_array, and edge lists with tg.import_edges"
        )
    length = int.from_bytes(preamble[len(MAGIC) :], "little")
    if length > MAX_HEADER_BYTES:
        raise damaged(file.path, f"its header claims {length} bytes, over {MAX_HEADER_BYTES}")
    return Metadata.parse(file.take(_PREAMBLE, length), file.path), _PREAMBLE + length


def _checked_payload(file: OpenFile, header: Metadata, origin: int) -> CheckedBytes:
    block_bytes, texts = header.count("block_bytes", least=1), header.get("checksums", list)
    well_formed = all(isinstance(t, str) and re.fullmatch("[0-9a-f]{16}", t) for t in texts)
    if not well_formed or len(texts) != -(-(file.size - origin) // block_bytes):
        raise header.invalid("checksums")
    checksums = [int(text, 16) for text in texts]
    return CheckedBytes(file, block_bytes, lambda first, last: checksums[first:last], origin)


@contextmanager
def write_snapshot(path: Path, shape: Shape, dtype: NumpyDType, version: int) -> Iterator[Put]:
    nbytes = math.prod(shape) * dtype.itemsize
    block_bytes = BLOCK_BYTES
    while nbytes > block_bytes * MAX_BLOCKS:
        block_bytes *= 2

    def header(checksums: list[int]) -> bytes:
        values = {
            "shape": shape,
            "dtype": as_dtype(dtype).name,
            "version": version,
            "block_bytes": block_bytes,
            "checksums": [f"{checksum:016x}" for checksum in checksums],
        }
        text = canonical(sealed(values))
        text += b" " * (-(_PREAMBLE + len(text)) % _ALIGNMENT)
        return MAGIC + len(text).to_bytes(4, "little") + text

    placeholder = header([0] * -(-nbytes // block_bytes))
    hasher = BlockHasher(block_bytes)
    checksums: list[int] = []
    with NewFile(path) as file:

        def put(values: Array) -> None:
            file.write(as_bytes(values))
            checksums.extend(hasher.update(as_bytes(values)))

        file.write(placeholder)
        yield put
        file.write(header(checksums + hasher.finish()), offset=0)
