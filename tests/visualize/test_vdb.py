import importlib.util
import sys

import numpy as np
import pytest

from tiga.visualize import export_vdb

POINTS = [[0, 0, 0], [0.01, -0.02, 0.02], [1, -0.5, 0.1], [3, 3, 3]]


@pytest.fixture
def openvdb():
    return pytest.importorskip("openvdb" if importlib.util.find_spec("openvdb") else "pyopenvdb")


def voxels(grid):
    return {tuple(each["min"]): each["value"] for each in grid.citerOnValues()}


def test_a_voxel_has_the_mean_of_its_finite_values(openvdb, tmp_path):
    (path := tmp_path / "cloud.vdb").write_text("old")
    assert export_vdb(str(path), POINTS, [1, 4, -7, np.nan]) == path
    grid = openvdb.read(str(path), "density")
    assert voxels(grid) == {(0, 0, 0): 2.5, (20, -10, 2): -7}
    assert grid.transform.indexToWorld((20, -10, 2)) == pytest.approx(POINTS[2])


def test_without_values_a_voxel_counts_its_points(openvdb, tmp_path):
    path = export_vdb(tmp_path / "cloud.vdb", np.array(POINTS)[:, :2], None, voxel_size=0.5)
    assert voxels(openvdb.read(str(path), "density")) == {(0, 0, 0): 2, (2, -1, 0): 1, (6, 6, 0): 1}


def test_no_finite_values_are_an_empty_grid(openvdb, tmp_path):
    path = export_vdb(tmp_path / "cloud.vdb", POINTS, [np.nan] * 4)
    assert voxels(openvdb.read(str(path), "density")) == {}


def test_without_openvdb(tmp_path, monkeypatch):
    for name in ("pyopenvdb", "openvdb"):
        monkeypatch.setitem(sys.modules, name, None)
    with pytest.raises(ModuleNotFoundError, match=r"pyopenvdb.*conda-forge"):
        export_vdb(tmp_path / "cloud.vdb", POINTS, None)


@pytest.mark.parametrize(
    ("size", "message"), [(0, "positive"), (np.nan, "finite"), (1e-12, "2.31")]
)
def test_a_bad_voxel_size(tmp_path, size, message):
    with pytest.raises(ValueError, match=message):
        export_vdb(tmp_path / "cloud.vdb", POINTS, None, voxel_size=size)
