import matplotlib
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tiga as tg
from tiga.visualize import colormaps, heatmap

RED, GREEN, BLUE = np.eye(3).tolist()
RAMP = {"low": (0.2, 0.4, 1.0), "high": (0.6, 0.4, 0.0)}


def colors(values, clip=False, **options):
    return heatmap(tg.tensor([values], dtype=tg.float64), **options).to_numpy(clip=clip)[0]


def test_the_names():
    assert colormaps() == ("viridis", "magma", "plasma", "inferno", "jet", "coolwarm", "gray")


@pytest.mark.parametrize("name", [None, *colormaps()])
def test_a_named_map_joins_eight_samples_of_matplotlibs_and_clamps(name):
    stops, values = np.linspace(0, 1, 8), np.r_[np.linspace(-0.5, 1.5, 57), -np.inf, np.inf]
    samples = matplotlib.colormaps[name or "viridis"](stops)[:, :3]
    expected = np.column_stack([np.interp(values, stops, channel) for channel in samples.T])
    assert_allclose(colors(values, cmap=name), expected, atol=2e-3 if name == "gray" else 1e-6)


def test_listed_colours_and_stops_override_low_and_high(backend):
    evenly = colors([10, 15, 20, 30, 99], vmin=10, vmax=30, cmap=[RED, GREEN, BLUE], **RAMP)
    assert_allclose(evenly, [RED, [0.5, 0.5, 0], GREEN, BLUE, BLUE], atol=1e-12)
    placed = colors([0, 0.3, 0.7, 1], cmap=[(0.2, RED), (0.4, GREEN), (0.8, BLUE)])
    assert_allclose(placed, [RED, [0.5, 0.5, 0], [0, 0.25, 0.75], BLUE], atol=1e-12)


def test_a_ramp_goes_on_past_its_ends_until_it_is_clipped():
    assert_allclose(colors([0.5, 2], **RAMP), [[0.4, 0.4, 0.5], [1, 0.4, -1]])
    assert_allclose(colors([3], clip=True, **RAMP), [[1, 0.4, 0]])


def test_the_missing_end_of_a_ramp_is_that_of_viridis():
    first, last = colors([0, 1])
    assert_allclose(colors([0, 1], low=RED), [RED, last])
    assert_allclose(colors([0, 1], high=RED), [first, RED], atol=1e-12)


@pytest.mark.parametrize(
    ("values", "vmin", "vmax", "expected"),
    [
        ([2, 3, 6, np.inf, -np.inf, np.nan], None, None, [0, 0.25, 1, 1, 0, np.nan]),
        ([2, 4], 0, None, [0.5, 1]),
        ([2, 4], None, 6, [0, 0.5]),
        ([2, 4], 9, None, [0, 0]),
        ([2, 4], None, -9, [1, 1]),
        ([5, 5], None, None, [1, 1]),
        ([0, 0], None, None, [0, 0]),
        ([np.nan, np.inf], None, None, [np.nan, 1]),
    ],
)
def test_limits_come_from_the_finite_values(values, vmin, vmax, expected):
    assert_allclose(colors(values, vmin=vmin, vmax=vmax, cmap="gray")[:, 0], expected, atol=1e-12)


def test_nan_is_black_once_clipped():
    assert_array_equal(colors([np.nan], clip=True), [[0, 0, 0]])


def test_the_gradient_is_the_slope_of_the_map():
    values = tg.tensor([[-1, 0.5, 1.5, 3]], dtype=tg.float64, requires_grad=True)

    def slopes(**options):
        red = heatmap(values, vmax=2, **options).pixels[..., 0]
        return tg.autograd.grad(red.sum(), values).to_numpy()[0]

    assert_allclose(slopes(**RAMP), [0.2] * 4)
    assert_allclose(slopes(cmap=[GREEN, RED, BLUE]), [0, 1, -1, 0])


@pytest.mark.parametrize("cmap", ["magma", np.random.default_rng(0).random((100, 3))])
def test_it_is_lazy_and_one_kernel(cmap):
    raster = heatmap(tg.tensor([[0.0, 0.5, 1.0], [0.2, 0.4, 0.6]]), cmap=cmap)
    assert (raster.width, raster.height, raster.pixels.dtype) == (3, 2, tg.float32)
    assert raster.execution is None
    assert raster.realize() is raster
    assert raster.execution["steps"] == ("kernel",)
    assert raster.generated_code() == raster.generated_code("c") == raster.pixels.generated_code()
    assert raster.generated_code("ptx") is None


def test_it_streams_from_disk_to_disk(tmp_path):
    values = np.random.default_rng(0).random((700, 900), np.float32)
    np.save(tmp_path / "values.npy", values)
    with tg.execution(memory={"ram": "1MiB"}) as scope:
        raster = heatmap(tg.open_array(tmp_path / "values.npy"), cmap="gray")
        raster.pixels.save(tmp_path / "pixels.npy")
        assert scope.memory_report()["peak_bytes"]["ram"] < values.nbytes / 2
    assert_allclose(np.load(tmp_path / "pixels.npy")[..., 1], values, atol=1e-6)


def test_half_precision_and_views():
    values = tg.tensor([[0, 0.25], [0.5, 1]], dtype=tg.float16).T
    assert_allclose(heatmap(values, cmap="gray").to_numpy()[..., 0], [[0, 0.5], [0.25, 1]], 1e-6)


@pytest.mark.parametrize(
    ("values", "error", "message"),
    [
        (np.zeros((2, 2)), TypeError, "tg.from_torch"),
        (tg.zeros((2, 2), dtype=tg.int64), TypeError, "floats"),
        (tg.zeros((2, 2), dtype=tg.complex64), TypeError, "floats"),
        (tg.zeros(2), ValueError, "matrix"),
        (tg.zeros((0, 2)), ValueError, "matrix"),
    ],
)
def test_bad_values(values, error, message):
    with pytest.raises(error, match=message):
        heatmap(values)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"vmin": 1}, "less than vmax"),
        ({"vmax": np.nan}, "vmax must be a finite"),
        ({"low": (0, 0)}, "low must have shape"),
        ({"high": (0, 0, 255)}, r"high\[2\] is 255"),
        ({"cmap": "rainbow"}, "choose from viridis"),
        ({"cmap": [RED]}, "at least two"),
        ({"cmap": RED}, "at least two"),
        ({"cmap": [RED, (1, BLUE)]}, "at least two"),
        ({"cmap": [RED, (0, 2, 0)]}, "colours must be within"),
        ({"cmap": [(0.5, RED), (0.5, BLUE)]}, "strictly increasing"),
        ({"cmap": [(0, RED), (2, BLUE)]}, "positions must be within"),
    ],
)
def test_bad_colours(options, message):
    with pytest.raises(ValueError, match=message):
        colors([0], **options)
