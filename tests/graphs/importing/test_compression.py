"""A compressed file is read whole, or refused. It is never cut short."""

import bz2
import gzip
import io
import lzma
import zipfile

import numpy as np
import pytest

from tests.graphs.importing.support import edges_of, rows_read
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.text.compression import zstd

CHECKED = {zstd.CompressionParameter.checksum_flag: 1}
COMPRESSORS = {
    ".gz": gzip.compress,
    ".bz2": bz2.compress,
    ".xz": lzma.compress,
    ".zst": lambda data: zstd.compress(data, options=CHECKED),
}
PARTS = [b"0 1\n1 2", b"", b"3\n4 5\n"]
ROWS = [("0", "1"), ("1", "23"), ("4", "5")]


def zipped(**members):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, data in members.items():
            archive.writestr(name, data)
    return buffer.getvalue()


@pytest.fixture
def read(saved):
    def run(data, suffix):
        try:
            return rows_read(saved(data, "e" + suffix), Request(np.dtype(float)))
        except ValueError as error:
            assert "e" + suffix in str(error)
            return None

    return run


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_every_stream_is_read_and_any_damage_is_noticed(suffix, read):
    first, *rest = map(COMPRESSORS[suffix], PARTS)
    whole = first + b"".join(rest)
    assert read(whole, suffix) == ROWS
    assert read(whole + b"6 7\n", suffix) is None
    assert read(b"".join(PARTS), suffix) is None
    for at in range(len(whole) - len(rest[-1]) + 1, len(whole)):
        assert read(whole[:at], suffix) is None, at
        flipped = whole[:at] + bytes([whole[at] ^ 16]) + whole[at + 1 :]
        assert read(flipped, suffix) in (None, ROWS), at  # a header's date, say, may change


@pytest.mark.parametrize("suffix", COMPRESSORS)
def test_streams_longer_than_a_read(suffix, imported, saved):
    edges = np.random.default_rng(0).integers(0, 10**9, (12_000, 2))
    text = "".join(f"{src} {dst}\n" for src, dst in edges).encode()
    packed = b"".join(map(COMPRESSORS[suffix], (text[:999], text[999:])))
    store = imported(saved(packed, "e.txt" + suffix), memory="1MiB")
    assert sorted(edges_of(store)) == sorted(map(tuple, edges.tolist()))


def test_only_xz_has_padding(read):
    assert read(bytes(70_000).join(map(lzma.compress, PARTS)) + bytes(8), ".xz") == ROWS
    assert read(bz2.compress(PARTS[0]) + bytes(40), ".bz2") is None


def test_a_zip_of_one_file(read, imported, saved):
    archive = zipped(**{"d/": "", "d/e.txt": b"".join(PARTS), "__MACOSX/d/._e.txt": "x"})
    assert read(archive, ".zip") == ROWS
    assert read(archive[:-9], ".zip") is None
    assert read(archive.replace(b"d/e.txt3", b"d/e.txt4"), ".zip") is None
    with pytest.raises(ValueError, match=r"holds 2 files \('a', 'b'\)"):
        imported(saved(zipped(a="1 2", b="3 4"), "e.zip"))
