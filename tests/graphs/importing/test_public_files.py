"""Files as their publishers wrote them, with the answers from the README beside them."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import scipy.io

from tests.graphs.importing.support import assert_has_edges, matrix_of

DATA = Path(__file__).resolve().parents[4] / "shared/data"

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="../shared/data is absent")


@pytest.mark.parametrize(
    ("file", "nodes", "counts"),
    [
        ("edgelists/wiki-Vote.txt", None, (7115, 103_689)),
        ("edgelists/foodweb-baydry.konect", None, (128, 2137)),
        ("graphalytics/example-directed.e", "graphalytics/example-directed.v", (10, 17)),
        ("graphalytics/sssp/undir-input.e", "graphalytics/sssp/undir-input.v", (12, 14)),
    ],
)
def test_edge_lists(file, nodes, counts, imported):
    store = imported(DATA / file, nodes=nodes and DATA / nodes)
    assert (store.num_dst, store.num_edges) == counts
    src, dst, *weights = np.loadtxt(DATA / file, comments=("#", "%"), unpack=True)
    assert_has_edges(store, src, dst, **dict(zip(["weight"], weights, strict=False)))


@pytest.mark.parametrize(
    ("name", "entries", "norm"),
    [
        ("1138_bus", 4054, 3.7993917872e7),
        ("west0067", 294, 783.57936918),
        ("jagmesh7", 7450, 145128.66222),
        ("lp_afiro", 102, 723.99715723),
    ],
)
def test_matrices(name, entries, norm, imported):
    path = DATA / f"matrices/{name}.mtx"
    matrix = matrix_of(imported(path))
    assert matrix.nnz == entries
    assert np.linalg.norm(matrix @ np.arange(1, matrix.shape[1] + 1)) == pytest.approx(norm, 1e-9)
    np.testing.assert_array_equal(matrix.toarray(), scipy.io.mmread(path).toarray())


@pytest.mark.parametrize(
    "options", [{}, {"index": False, "sep": ";", "decimal": ","}, {"sep": " "}]
)
def test_as_pandas_saves_them(options, imported, tmp_path):
    for file, counts in [
        ("wiki-Vote.txt", (7115, 103_689)),
        ("foodweb-baydry.konect", (128, 2137)),
    ]:
        rows = np.loadtxt(DATA / "edgelists" / file, comments=("#", "%"), unpack=True)
        frame = pd.DataFrame(dict(zip("xyz", [*rows[:2].astype(int), *rows[2:]], strict=False)))
        frame.to_csv(tmp_path / "e.csv", **options)
        store = imported(tmp_path / "e.csv")
        assert (store.num_dst, store.num_edges) == counts
        assert_has_edges(store, *rows[:2], **dict(zip(["weight"], rows[2:], strict=False)))
