import gzip

import numpy as np
import pytest
import scipy.io
import scipy.sparse

from tests.graphs.importing.support import edges_of, matrix_of
from tiga.dtypes import float32

REAL = "%%MatrixMarket matrix coordinate real general\n"


@pytest.mark.parametrize("layout", [scipy.sparse.coo_array, np.asarray], ids=["sparse", "dense"])
@pytest.mark.parametrize(
    ("field", "symmetry"),
    [
        *((f, s) for f in ("real", "integer") for s in ("general", "symmetric", "skew-symmetric")),
        *(("complex", s) for s in ("general", "symmetric", "skew-symmetric", "hermitian")),
    ],
)
def test_equals_scipy(field, symmetry, layout, imported, tmp_path):
    rng = np.random.default_rng(0)
    a, b = rng.integers(-3, 4, (2, 60, 60))
    a = {"real": a / 7, "integer": a, "complex": a / 7 + 1j * b}[field]
    mirrored = {"symmetric": a.T, "skew-symmetric": -a.T, "hermitian": a.conj().T}
    a = a + mirrored[symmetry] if symmetry in mirrored else a[:, :41]
    scipy.io.mmwrite(path := tmp_path / "a.mtx", layout(a), field=field, symmetry=symmetry)
    np.testing.assert_array_equal(matrix_of(imported(path, memory="1MiB")).toarray(), a)
    np.testing.assert_array_equal(matrix_of(imported(path, reverse=True)).toarray(), a.T)


def test_is_read_as_people_save_it(imported, saved):
    text = (
        "\ufeff%%matrixmarket MATRIX Coordinate Real Symmetric\r\n% note\r\n\r\n 4  4\t3\r\n"
        "% note\r\n2 1 1.5D+1\r\n\r\n3 3 0\r\n3\t1\t-.5"
    )
    store = imported(saved(gzip.compress(text.encode()), "no-suffix.gz"))
    assert edges_of(store) == [(1, 0, 15), (2, 0, -0.5), (0, 1, 15), (2, 2, 0), (0, 2, -0.5)]
    assert store.num_dst == 4


def test_a_pattern_has_weights_of_one(imported, saved):
    text = "%%MatrixMarket matrix coordinate pattern symmetric\n2 2 1\n2 1\n"
    assert edges_of(imported(saved(text))) == [(1, 0, 1), (0, 1, 1)]


def test_complex_weights_follow_the_precision_asked_for(imported, saved):
    text = "%%MatrixMarket matrix coordinate complex general\n2 3 0\n"
    store = imported(saved(text), weight_dtype=float32)
    assert (store.num_dst, store.num_src, store.num_edges) == (2, 3, 0)
    assert store.fields["edge"]["weight"].dtype == np.complex64


def test_sources_past_int32_may_come_late(imported, saved):
    edges = [(k, k % 3, k / 2) for k in range(40_000)] + [(2**40 - 1, 1, 7), (5, 1, 8)]
    entries = "".join(f"{dst + 1} {src + 1} {weight}\n" for src, dst, weight in edges)
    store = imported(saved(f"{REAL}3 {2**40} {len(edges)}\n{entries}"), memory="1MiB")
    assert edges_of(store) == sorted(edges, key=lambda edge: edge[1])


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("1 2\n", {}, "line 1: .* not a Matrix Market banner"),
        ("%%MatrixMarket matrix coordinate real odd\n", {}, "line 1: .* banner"),
        (REAL, {}, "the size should be here"),
        (REAL + "%\n2 -2 1\n", {}, "line 3: the size should be here"),
        (REAL.replace("general", "symmetric") + "2 3 0\n", {}, "line 2: .* is square"),
        (REAL + "2 2 2\n1 1 1\n", {}, "has 1 entries, and its header declares 2"),
        (REAL + "2 2 1\n1 1 1\n\n2 2 1\n", {}, "line 5: the header declares 1 entries"),
        (REAL + "2 2 1\n0 1 1\n", {}, r"line 3: entry \(0, 1\) is outside"),
        (REAL + "3 2 1\n1 3 1\n", {}, r"line 3: entry \(1, 3\) is outside"),
        (REAL + "2 2 1\n1.5 1 1\n", {}, "line 3: '1.5' is not a row number"),
        (REAL + "2 2 1\n1 1\n", {}, "line 3: .* has 2 fields"),
        (REAL + f"{10**17} 2 0\n", {}, "rows need .* of offsets"),
        (REAL + "2 3 0\n", {"undirected": True}, "is 2 by 3"),
        (REAL + "2 2 0\n", {"columns": (0, 1)}, "columns applies to"),
    ],
)
def test_refuses(text, options, message, imported, saved):
    with pytest.raises(ValueError, match=rf"a\.mtx.*{message}"):
        imported(saved(text, "a.mtx"), **options)
