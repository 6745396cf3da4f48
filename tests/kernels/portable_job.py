"""Runs each loop nest and each shipped C file against NumPy, with whatever compiler is set.

Given a folder, it also leaves there every source that it compiled.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import xxhash
from numpy.testing import assert_allclose

import tiga as tg
from tiga.kernels import toolchain
from tiga.paging import file_io
from tiga.paging.caching.row_cache import RowCache
from tiga.storage.files.checksums import BLOCK_BYTES

SOURCES, ROWS = 6000, 200


class Attend(tg.MessagePassing):
    reducer = tg.online_softmax()

    def edge(self, src, dst, edge):
        return self.reducer((src.x * dst.q).sum(-1), src.x)


class Layer(tg.MessagePassing):
    reducer = tg.max()

    def edge(self, src, dst, edge, weight):
        return (src.x * dst.q) @ weight


def check_products(src, dst, x, q):
    """The weight's gradient is right only if the backward pass finds the edges that were chosen."""
    matrix = np.random.default_rng(1).standard_normal((19, 150), np.float32)
    weight, graph = (
        tg.tensor(matrix, requires_grad=True),
        tg.Graph.from_coo(src, dst, num_src=SOURCES),
    )
    result = Layer()(graph, {"x": x}, {"q": q}, weight=weight)
    expected = np.full((ROWS, 150), -np.inf)
    np.maximum.at(expected, dst, (x[src] * q[dst]).astype(float) @ matrix)
    assert_allclose(result, expected, 1e-4, 1e-5)
    gradient = tg.autograd.grad(result.sum(), weight).to_numpy()
    assert_allclose((gradient * matrix).sum(0), expected.sum(0), 1e-4, 1e-2)


def attention(counts, x, q):
    weights = counts * np.exp(q.astype(float) @ x.T)
    return weights @ x / weights.sum(1, keepdims=True)


def run(folder):
    random = np.random.default_rng(0)
    x, q = (random.random((rows, 19), np.float32) for rows in (SOURCES, ROWS))
    src, dst = random.integers(SOURCES, size=20_000), random.integers(ROWS, size=20_000)
    dst[:1000] = 3
    counts = np.zeros((ROWS, SOURCES))
    np.add.at(counts, (dst, src), 1)
    np.savetxt(folder / "edges.txt", np.c_[src, dst], "%d")
    imported = tg.import_edges(folder / "edges.txt", folder / "g.gfg", relabel=False)
    assert_allclose(imported.out_degree(), counts.sum(0)[: imported.num_src])
    assert not tg.algorithms.connected_components(imported).to_numpy()[src].any()

    np.save(folder / "x.npy", x)
    sparse, attend = tg.Graph.from_coo(src, dst, num_src=SOURCES), Attend()
    for layout, graph, weights, budget in (
        ("csr", sparse, counts, "8MiB"),
        ("tile", sparse, counts, "400KiB"),
        ("band", tg.Graph.dense(SOURCES, ROWS), 1, "8MiB"),
    ):
        with tg.execution(memory={"ram": budget}):
            result = attend(graph, {"x": tg.open_array(folder / "x.npy")}, {"q": q})
            assert_allclose(result, attention(weights, x, q), 2e-5)
        assert attend.last_variant.lowering == layout

    check_products(src, dst, x, q)

    data = np.frombuffer(random.bytes(3 * BLOCK_BYTES), np.uint8)
    sums = np.array([xxhash.xxh3_64_intdigest(each) for each in np.split(data, 3)], np.uint64)
    data.tofile(folder / "blocks")
    with (folder / "blocks").open("rb") as file:
        assert file_io._call(
            "read_checked", file.fileno(), BLOCK_BYTES, 0, 0, np.empty_like(data), len(data), sums
        )

    tg.save(tg.Graph.regular(SOURCES, 1), folder / "x.gfg", fields={"node": {"x": x}})
    stored = tg.load(folder / "x.gfg").store.fields["node"]["x"]
    assert np.array_equal(RowCache(stored, 1 << 16).take(src), x[src])

    t = tg.from_numpy(x)
    mixed = (t.log().tanh().astype(tg.float16).astype(tg.float32) + 1j * t.sigmoid()).exp().abs()
    assert_allclose(mixed.sum(), np.exp(np.tanh(np.log(x)).astype("f2").astype(float)).sum(), 1e-5)


def keep_sources(folder):
    compile_ = toolchain._compile

    def keeping(source, command, built):
        Path(folder, f"{built.stem}.c").write_text(source)
        compile_(source, command, built)

    toolchain._compile = keeping


if __name__ == "__main__":
    for kept in sys.argv[1:]:
        keep_sources(kept)
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(scratch))
