"""Small stores and snapshots for tests, in our formats and in those of other programs."""

import json
from pathlib import Path

import numpy as np

from tiga.graphs.persistence import add_transpose
from tiga.storage.formats.gfg import StoreWriter, Texts

FIXTURES = Path(__file__).parents[1] / "fixtures"
OFFSETS = np.array([0, 2, 2, 5, 6])
COLUMNS = np.array([1, 3, 0, 1, 2, 0])
FIELDS = {
    ("src", "x"): np.arange(8, dtype=np.float32).reshape(4, 2),
    ("dst", "seen"): np.array([True, False, False, True]),
    ("edge", "weight"): np.array([0.5, 1.5, 2.5, 3.5, 4.5, 5.5]),
}
INTEGER_IDS = [-(2**63), -7, 40, 2**63 - 1]
STRING_IDS = ["007", "7", "https://example.org/" + "x" * 600, "żółw"]
UNSIGNED_IDS = [0, 7, 2**63, 2**64 - 1]
V4_FIELDS = FIELDS | {
    ("node", "features"): np.arange(2400, dtype=np.float32).reshape(4, 600),
    ("edge", "kind"): np.array([2, 0, -1, 1, 1, 2], np.int32),
    ("edge", "when"): np.arange(6) * 86_400_000_000,
}
KINDS = ["", "knows", "żyje"]
EDGE_ORDER = [3, 5, 0, 1, 4, 2]
ACCOUNT = {"lines": [["direction", "from a to b"]], "loops": 1}


def write_v4_store(path, ids):
    """With all that v4 added."""
    with StoreWriter(path) as writer:
        is_text = isinstance(ids[0], str)
        writer.add_ids(Texts.of([x.encode() for x in ids]) if is_text else np.array(ids, "u8"))
        for (role, name), values in V4_FIELDS.items():
            writer.field(role, name, values.shape[1:], values.dtype).append(values)
        for kind in KINDS:
            writer.add_categories("edge", "kind", Texts.of([kind.encode()]))
        writer.times.add(("edge", "when"))
        writer.account, writer.symmetric = ACCOUNT, False
        writer.begin(4, 4)
        writer.add_degrees(np.diff(OFFSETS))
        writer.add_columns(COLUMNS)
        writer.csr.begin_order(6).append(np.array(EDGE_ORDER))
        add_transpose(writer)
    return path


def write_store(path, offsets=OFFSETS, columns=COLUMNS, *, fields=None, ids=None, **options):
    num_dst = len(offsets) - 1
    num_src = options.pop("num_src", num_dst)
    with StoreWriter(path, **options) as writer:
        if ids is not None and isinstance(ids[0], str):
            writer.add_ids(Texts.of([each.encode() for each in ids]))
        elif ids is not None:
            writer.add_ids(np.array(ids))
        for (role, name), values in (fields or {}).items():
            writer.field(role, name, values.shape[1:], values.dtype).append(values)
        writer.begin(num_src, num_dst)
        writer.add_degrees(np.diff(offsets))
        writer.add_columns(np.asarray(columns))
    return path


def write_named_nodes(path, ids):
    return write_store(path, np.zeros(len(ids) + 1, int), [], ids=ids)


def write_old_store(path, offsets=OFFSETS, columns=COLUMNS, *, fields=None, index_dtype="int64"):
    path.mkdir()
    np.asarray(offsets, index_dtype).tofile(path / "row_ptr.bin")
    np.asarray(columns, index_dtype).tofile(path / "col_idx.bin")
    manifest = {
        "format": "tiga.gfg.csr.v2" if fields else "tiga.gfg.csr.v1",
        "num_src": len(offsets) - 1,
        "num_dst": len(offsets) - 1,
        "num_edges": len(columns),
        "index_dtype": index_dtype,
    }
    for (role, name), values in (fields or {}).items():
        file = f"fields/{role}.{name}.bin"
        (path / "fields").mkdir(exist_ok=True)
        values.tofile(path / file)
        entry = {"role": role, "name": name, "shape": values.shape, "dtype": values.dtype.name}
        manifest.setdefault("fields", []).append(entry | {"file": file})
    (path / "manifest.json").write_text(json.dumps(manifest))
    return path


def write_foreign_snapshot(path, values, **header):
    text = json.dumps({"shape": values.shape, "dtype": values.dtype.name, "version": 0} | header)
    preamble = b"GFSPILL1\n" + len(text).to_bytes(4, "little")
    path.write_bytes(preamble + text.encode() + values.tobytes())
    return path


def edit_manifest(store, **changes):
    manifest = store / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()) | changes))


def flip_bit(path, offset, bit=0):
    with path.open("r+b") as file:
        file.seek(offset)
        byte = file.read(1)[0]
        file.seek(offset)
        file.write(bytes([byte ^ 1 << bit]))
