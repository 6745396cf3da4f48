import io
import sys

import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

import tiga as tg
from tiga.visualize import Raster, heatmap

RED, GREEN, BLUE = np.eye(3).tolist()


@pytest.fixture
def flag():
    return Raster(tg.tensor([[RED, GREEN, BLUE], [[2, -1, 0.5]] * 3]))


def test_a_raster_made_by_hand(flag):
    flat = Raster(flag.pixels.reshape(6, 3), width=3, height=2)
    assert_array_equal(flat.to_numpy(), flag.to_numpy())
    assert repr(flat) == "Raster(width=3, height=2)"
    assert repr(Raster(tg.zeros((512 * 512, 3)))) == "Raster(width=512, height=512)"
    with pytest.raises(ValueError, match="must have shape"):
        Raster(flag.pixels, width=2, height=3)
    with pytest.raises(ValueError, match="width must be a positive integer"):
        Raster(flag.pixels, width=0)


def test_a_file_and_a_notebook_get_the_same_picture(flag, tmp_path):
    path = tmp_path / "new folder" / "flag.PNG"
    heatmap(tg.tensor([[0.0]])).save(path)
    assert flag.save(str(path)) == path
    expected = [(255 * np.eye(3)).tolist(), [[255, 0, 128]] * 3]
    for source in (path, io.BytesIO(flag._repr_png_())):
        with Image.open(source) as image:
            assert (image.format, np.asarray(image).tolist()) == ("PNG", expected)
    assert flag.save(tmp_path / "flag.jpg").read_bytes()[6:10] == b"JFIF"


@pytest.mark.parametrize("name", ["flag", "flag.txt", "flag.psd"])
def test_a_suffix_that_pillow_cannot_write(flag, tmp_path, name):
    with pytest.raises(ValueError, match="image suffix"):
        flag.save(tmp_path / name)


def test_show_passes_its_options_on(flag, monkeypatch):
    monkeypatch.setitem(matplotlib.rcParams, "backend", "agg")
    from matplotlib import pyplot

    shown = []
    monkeypatch.setattr(pyplot, "show", lambda: shown.extend(pyplot.gca().images))
    assert flag.show(interpolation="bicubic") is None
    pyplot.close()
    assert shown[0].get_interpolation() == "bicubic"
    assert_array_equal(shown[0].get_array(), flag.to_numpy())


def test_a_missing_package_names_the_extra(flag, monkeypatch, tmp_path):
    for package in ("PIL", "matplotlib"):
        monkeypatch.setitem(sys.modules, package, None)
    for use in (
        flag.show,
        lambda: flag.save(tmp_path / "flag.png"),
        lambda: tg.visualize.save_video([flag], tmp_path / "flag.gif"),
    ):
        with pytest.raises(ModuleNotFoundError, match=r"pip install (pillow|matplotlib)$"):
            use()
    assert not list(tmp_path.iterdir())


def test_the_compilers_view_is_that_of_the_pixels():
    raster = heatmap(tg.tensor([[0.0, 1.0]]))
    assert "gf_tensor" in raster.mlir()
    assert raster.mlir() == raster.mlir(verify=True) == raster.pixels.mlir()


def test_a_prepared_picture_follows_its_input():
    values = np.zeros((2, 2), np.float32)
    again = heatmap(tg.from_numpy(values), cmap="gray").prepare()
    values += 0.5
    assert_allclose(again().to_numpy(), np.full((2, 2, 3), 0.5), atol=1e-6)
