import subprocess
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image, ImageSequence

import tiga as tg
from tiga.visualize import Raster, save_video

COLORS = np.array([[1, 0, 0], [1, 0, 0], [0, 1, 0], [0.2, 0.4, 1], [0.2, 0.4, 1], [0.2, 0.4, 1]])
FRAMES = np.broadcast_to(COLORS[:, None, None], (6, 17, 31, 3))


@pytest.fixture(params=["gif", "mp4"])
def path(request, tmp_path, need_program):
    if request.param == "mp4":
        need_program("ffmpeg")
    (path := tmp_path / f"-a: $film%d.{request.param}").write_text("old")
    return path


def decoded_gif(path):
    with Image.open(path) as gif:
        assert gif.info["loop"] == 0
        frames = [
            (np.array(f.convert("RGB")), f.info["duration"]) for f in ImageSequence.Iterator(gif)
        ]
    return zip(*frames, strict=True)


def test_a_gif_has_every_frame_even_if_it_repeats(tmp_path):
    frames = FRAMES.copy()
    frames[:, 2, 5] = 0
    path = save_video([Raster(tg.from_numpy(frames[0])), *frames[1:]], str(tmp_path / "film.GIF"))
    images, delays = decoded_gif(path)
    assert_array_equal(images, 255 * frames)
    assert delays == (30, 40, 30) * 2


@pytest.mark.parametrize(("fps", "delay"), [(10, 100), (0.5, 2000), (1000, 20), (1e-6, 655350)])
def test_the_rate_of_a_gif(tmp_path, fps, delay):
    _, delays = decoded_gif(save_video(FRAMES[:2], tmp_path / "film.gif", fps=fps))
    assert delays == (delay, delay)


@pytest.mark.parametrize(("options", "rate"), [({}, b"30 fps"), ({"fps": 12.5}, b"12.50 fps")])
def test_an_mp4_has_every_frame_padded_to_even_sides(tmp_path, need_program, options, rate):
    command = [need_program("ffmpeg"), "-i", path := tmp_path / "film.mp4"]
    assert save_video(FRAMES, path, **options) == path
    command += ["-f", "rawvideo", "-pix_fmt", "rgb24", "-"]
    run = subprocess.run(command, capture_output=True, check=True)
    images = np.frombuffer(run.stdout, np.uint8).reshape(6, 18, 32, 3)
    assert_allclose(images[:, 6, 9] / 255, COLORS, atol=0.04)
    assert rate in run.stderr


def test_frames_are_not_kept(path):
    made = []

    def frames():
        for frame in FRAMES:
            assert sum(each() is not None for each in made) <= 1
            made.append(weakref.ref(copy := frame.copy()))
            yield copy

    assert save_video(frames(), path) == path
    assert len(made) == 6
    assert path.stat().st_size > 100


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "empty"),
        ([FRAMES[0], FRAMES[0, 1:]], r"same size, but frames\[1\] has shape \(16, 31, 3\)"),
        ([FRAMES[0, ..., 0]], r"\(H, W, 3\)"),
        ([255 * FRAMES[0]], r"within \[0, 1\]"),
        ([np.nan * FRAMES[0]], "nan"),
    ],
)
def test_bad_frames_leave_the_old_file(path, frames, message):
    with pytest.raises(ValueError, match=message):
        save_video(iter(frames), path)
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


@pytest.mark.parametrize("fps", [0, -1, True, np.nan, np.inf, "30"])
def test_a_bad_rate(tmp_path, fps):
    with pytest.raises(ValueError, match="fps"):
        save_video(FRAMES, tmp_path / "film.gif", fps=fps)


def test_another_suffix(tmp_path):
    with pytest.raises(ValueError, match=r"\.gif or \.mp4"):
        save_video(FRAMES, tmp_path / "film.avi")


def test_an_ffmpeg_that_is_missing_or_fails(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    (path := tmp_path / "film.mp4").write_text("old")
    with pytest.raises(RuntimeError, match="needs ffmpeg"):
        save_video(FRAMES, path)
    (tmp_path / "ffmpeg").write_text("#!/bin/sh\necho no encoder >&2; exit 3")
    (tmp_path / "ffmpeg").chmod(0o755)
    with pytest.raises(RuntimeError, match="status 3: no encoder"):
        save_video(np.zeros((9, 99, 99, 3)), path)
    assert path.read_text() == "old"
