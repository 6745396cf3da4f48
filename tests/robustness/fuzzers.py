"""Fuzzers for the parsers that we wrote. `tools/fuzz` runs them for as long as you like.

Each takes a random generator and a folder, tries one input, and says whether it was
accepted. The only refusal allowed is a ValueError, and what is accepted has to be right.
"""

import gzip
import json
import random
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from unittest import mock

import numpy as np

import tiga as tg
from tests.graphs.importing.support import assert_scanner_agrees, edges_of, rows_read
from tests.storage.stores import FIXTURES
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.text.cells import Spelling
from tiga.graphs.importing.text.dialect import Dialect, Marked, Selection
from tiga.graphs.importing.text.scanner import Scanner
from tiga.storage.formats.metadata import sealed
from tiga.storage.formats.snapshots import MAGIC

NUMBERS = [0, 1, -1, 2, 3, 4, 7, 10**8, 2**31, 2**32, 2**63 - 1, 2**63, -(2**63), 2**64 + 1]
TOKENS = [
    *(bytes([each]) for each in b' \t,;"\r\n#%-+.eD0\0\x0b\x0c\x1c\xff\xc3[]{}:\\'),
    *(str(each).encode() for each in NUMBERS),
    *(b'""', b"\r\n", b"\xef\xbb\xbf", b"#N/A ", b"inf", b"nan", b"1e999", b"1e-999999999"),
    *(b"1,234", b"9" * 70, b"9" * 5000, b"source", b"target", b"weight", "é".encode()),
]
JSON_VALUES = [
    *NUMBERS,
    *(None, True, 1.5, float("nan"), [], {}, [[]], [4], [6], [4, 0], [4, 0, 2**58]),
    *([4] + [1] * 63, [4] + [1] * 64, [0, 2**58], "", ".", "..", "/", "\0", "\ud800", "x" * 300),
    *("fields", "manifest.json", "row_ptr.bin", "./col_idx.bin", "ids.lmdb", "col_idx.bin.xxh3"),
    *("int32", "int64", "bool", "float16", "complex64", "src", "edge", "integer", "string"),
    *("tiga.gfg.csr.v1", "tiga.gfg.csr.v2", "tiga.gfg.csr.v3"),
]


def mutated(rng, data):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3, 6])):
        at, length = rng.randrange(len(data) + 1), rng.choice([0, 0, 1, 1, 2, 9])
        elsewhere = rng.randrange(len(data) + 1)
        flipped = bytes(each ^ 1 << rng.randrange(8) for each in data[at : at + length])
        options = [rng.choice(TOKENS), flipped, data[elsewhere : elsewhere + 12], b""]
        data[at : at + length] = rng.choices(options, [4, 1, 1, 1])[0]
    return bytes(data[: rng.randrange(len(data) + 1)] if rng.random() < 0.05 else data)


def mutated_json(rng, text):
    """The new text, and whether a checksum still guards it."""
    document = json.loads(text)
    guarded = "checksum" in document
    if rng.random() < 0.3:
        return mutated(rng, text), guarded
    for _ in range(rng.choice([1, 1, 2, 3])):
        parent, key = rng.choice(list(_places(document)))
        if rng.random() < 0.15 and len(document) > 1:
            del parent[key]
        else:
            parent[key] = json.loads(json.dumps(rng.choice(JSON_VALUES)))
    if guarded and rng.random() < 0.8:  # as a faulty writer would, to get past the first check
        document, guarded = sealed(document), False
    return json.dumps(document).encode(), guarded and "block_bytes" in document


def _places(value):
    if isinstance(value, dict | list):
        for key in value if isinstance(value, dict) else range(len(value)):
            yield value, key
            yield from _places(value[key])


def _contents(path):
    store = tg.load(path).store
    store.verify()
    arrays = [store.offsets, store.columns, *(a for r in store.fields.values() for a in r.values())]
    ids = store.ids and store.ids.ids_of(np.arange(store.num_dst)).tolist()
    return [(each.shape, each.dtype, each.whole().tobytes()) for each in arrays], ids


def manifest(rng, folder):
    original = rng.choice(sorted(FIXTURES.glob("*.gfg")))
    file = shutil.copytree(original, folder / "g.gfg") / "manifest.json"
    text, guarded = mutated_json(rng, file.read_bytes())
    file.write_bytes(text)
    try:
        found = _contents(file.parent)
    except ValueError as error:
        assert "g.gfg" in str(error)
        return False
    assert not guarded or found == _contents(original)
    return True


def snapshot(rng, folder):
    original = rng.choice(sorted(FIXTURES.glob("*.tga")))
    data, start = original.read_bytes(), len(MAGIC) + 4
    end = start + int.from_bytes(data[len(MAGIC) : start], "little")
    text, guarded = mutated_json(rng, data[start:end].rstrip())
    preamble = MAGIC + len(text).to_bytes(4, "little")
    preamble = mutated(rng, preamble) if rng.random() < 0.1 else preamble
    payload = b"" if rng.random() < 0.1 else data[end:]
    (path := folder / "x.tga").write_bytes(preamble + text + payload)
    try:
        found = tg.load(path).to_numpy()
    except ValueError as error:
        assert "x.tga" in str(error)
        return False
    assert payload == found.tobytes()
    if guarded:
        np.testing.assert_array_equal(found, tg.load(original).to_numpy(), strict=True)
    return True


def _read(path, request, block_bytes=None):
    """The edges in a file, or None if it is refused. No store: it could have 2^62 rows."""
    try:
        return rows_read(path, request, block_bytes)
    except ValueError as error:
        assert path.name in str(error)
        return None


def _read_both_ways(rng, path, text, **options):
    """Neither the scanner nor the block boundaries may make a difference."""
    path.write_bytes(gzip.compress(text) if path.suffix == ".gz" else text)
    request = Request(np.dtype(rng.choice(["f8", "f8", "f4", "i8", "i4"])), **options)
    edges = _read(path, request, rng.randrange(8, 200))
    with mock.patch.object(Scanner, "scan", return_value=None):
        assert _read(path, request) == edges
    return edges


def matrix_market(rng, folder):
    layout = rng.choice(["coordinate", "coordinate", "array"])
    field, width = rng.choice([("real", 1), ("integer", 1), ("complex", 2), ("pattern", 0)])
    symmetry, entries = rng.choice(
        [("general", 9), ("symmetric", 6), ("hermitian", 6), ("skew-symmetric", 3)]
    )
    lines = [f"3 3 {entries}" if layout == "coordinate" else "3 3", "% note"]
    for _ in range(entries):
        indices = rng.choices("123", k=2 * (layout == "coordinate"))
        lines.append(" ".join(indices + rng.choices(["1", "-2", "3.0", "4D1"], k=width)))
    banner = f"%%MatrixMarket matrix {layout} {field} {symmetry}\n".encode()
    body = "\n".join(lines).encode()
    text = mutated(rng, banner + body) if rng.random() < 0.2 else banner + mutated(rng, body)
    edges = _read_both_ways(rng, folder / "a.mtx", text)
    assert all(int(src) >= 0 and int(dst) >= 0 for src, dst, _ in edges or ())
    return edges is not None


def _rows(rng, delimiter, width, count):
    names = rng.choice([["1", "22", "12345678", "-3", str(2**63 - 1)], ["a", "é", "007", '"b c"']])
    weights = ["1", "-25", "3e2"] if rng.random() < 0.5 else ["0.5", ".25e-3", "1" * 25 + ".5"]
    rows = (rng.choices(names, k=2) + rng.choices(weights, k=2) for _ in range(count))
    ending = rng.choice(["\n", "\r\n"])
    return "".join(delimiter.join(row[:width]) + ending for row in rows).encode()


def edge_list(rng, folder):
    delimiter, width = rng.choice(" \t,;"), rng.choice([2, 3, 4])
    top = rng.choice(["", "", "Title\n"]) + delimiter.join(["src", "dst", "weight", "x"][:width])
    head = rng.choice([b"", top.encode() + b"\n"]) + _rows(rng, delimiter, width, 3)
    rest = _rows(rng, delimiter, width, 6)
    text = mutated(rng, head + rest) if rng.random() < 0.7 else head * 34 + mutated(rng, rest)
    path = folder / rng.choice(["edges.txt", "edges.gz"])
    header = rng.choice([None, None, True, False])
    edges = _read_both_ways(rng, path, text, header=header)
    # Only the whole import tells that `3e2` is 300, and that a `nan` among numbers is no id.
    is_plain = edges and not any(
        re.search(r"[.,eE]|^nan$|#N/A", "\n".join(e[:2]), re.M) for e in edges
    )
    if is_plain and all(len(edge) > 1 for edge in edges) and rng.random() < 0.1:
        with mock.patch("os.fsync"):
            graph = tg.import_edges(path, folder / "g.gfg", header=header, progress=False)
        stored = sorted((str(src), str(dst)) for src, dst, *_ in edges_of(graph.store))
        assert stored == sorted(edge[:2] for edge in edges)
    return edges is not None


def scanner(rng, folder):
    delimiter, width = rng.choice(" \t,;\n"), rng.choice([2, 2, 3, 4])
    width = 1 if delimiter == "\n" else width
    ids, numbers = tuple(range(width)[:2]), tuple(range(width)[2 : rng.choice([3, 4])])
    mark = rng.choice([b".", b".", b","])
    dialect = Dialect(delimiter.encode(), width, Spelling(mark), marked=rng.choice(list(Marked)))
    cells = tuple(range(width)[len(ids + numbers) : rng.choice([3, 4])])
    selection = Selection(ids, numbers, cells, rng.random() < 0.3, rng.random() < 0.3)
    block = mutated(rng, _rows(rng, delimiter, width, rng.randrange(1, 6))) + b"\n"
    if scanned := Scanner(dialect, selection, rng.choice([len(block)] * 5 + [1])).scan(block):
        assert_scanner_agrees(dialect, selection, block, scanned)
    return bool(scanned)


FUZZERS = {each.__name__: each for each in (manifest, snapshot, matrix_market, edge_list, scanner)}


def fuzz(name, seeds):
    """The numbers of inputs tried and accepted. A failure has a note on how to repeat it."""
    tried = accepted = 0
    with tempfile.TemporaryDirectory(prefix="tiga-fuzz-") as folder:
        for seed in seeds:
            try:
                accepted += FUZZERS[name](random.Random(seed), Path(folder))
            except Exception as error:
                error.add_note(f"To repeat it: tools/fuzz {name} --seed {seed} --inputs 1")
                raise
            tried += 1
            with suppress(FileNotFoundError):
                shutil.rmtree(Path(folder, "g.gfg"))
    return tried, accepted
