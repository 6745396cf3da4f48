"""Frames to a GIF or an MP4, one at a time."""

from __future__ import annotations

import itertools
import shutil
import subprocess
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

from tiga.dtypes import Array, Shape
from tiga.extras import require
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.io import StrPath
from tiga.visualize import arguments
from tiga.visualize.raster import Raster, eight_bit

_GIF_DELAYS = 2, 65535  # in hundredths of a second; browsers play anything shorter slowly


def save_video(frames: Iterable[Raster | Array], path: StrPath, *, fps: float = 30) -> Path:
    """Write rasters, or (H, W, 3) arrays in [0, 1], to a `.gif` or an `.mp4`, replacing any there.

    Frames are taken one at a time, so a generator can make a long film. MP4 needs `ffmpeg`.
    """
    rate = arguments.positive(fps, "fps")
    write = {".gif": _write_gif, ".mp4": _write_mp4}.get(Path(path).suffix.lower())
    if write is None:
        raise ValueError(f"{path} must end in .gif or .mp4")
    with staged_file(path, overwrite=True) as new:
        write(_images(frames), new, rate)
    return Path(path)


def _images(frames: Iterable[Raster | Array]) -> Iterator[Array]:
    """At least one, all of one size, in bytes."""
    first: Shape = ()
    for index, frame in enumerate(frames):
        name = f"frames[{index}]"
        image = frame.to_numpy() if isinstance(frame, Raster) else arguments.fractions(frame, name)
        if image.shape[2:] != (3,) or not image.size:
            raise ValueError(f"{name} must have shape (H, W, 3), not {image.shape}")
        first = first or image.shape
        if image.shape != first:
            raise ValueError(
                f"all frames must be the same size, but {name} has shape {image.shape} "
                f"and the first has {first}"
            )
        yield eight_bit(image)
    if not first:
        raise ValueError("frames is empty; a video needs at least one frame")


def _write_gif(images: Iterator[Array], path: Path, fps: float) -> None:
    """Pillow's own `save` would hold every frame, and merge those that are alike."""
    pillow, gif = (require(f"PIL.{name}", "writing a GIF") for name in ("Image", "GifImagePlugin"))
    shortest, longest = _GIF_DELAYS
    with path.open("wb") as file:
        for index, image in enumerate(images):
            frame = pillow.fromarray(image).quantize()
            if index == 0:
                file.writelines(gif.getheader(frame, info={"loop": 0})[0])
            delay = round(100 * (index + 1) / fps) - round(100 * index / fps)  # so none drifts
            milliseconds = 10 * min(max(delay, shortest), longest)
            file.writelines(gif.getdata(frame, duration=milliseconds, include_color_table=True))
        file.write(b";")


def _write_mp4(images: Iterator[Array], path: Path, fps: float) -> None:
    if not (ffmpeg := shutil.which("ffmpeg")):
        raise RuntimeError("writing an MP4 needs ffmpeg on the PATH; install it, or write a .gif")
    first = next(images)
    height, width, _ = first.shape
    command = [
        *(ffmpeg, "-loglevel", "error", "-f", "rawvideo", "-pixel_format", "rgb24"),
        *("-video_size", f"{width}x{height}", "-framerate", str(fps), "-i", "pipe:"),
        # Players want halved chroma, and that wants even sides.
        *("-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-pix_fmt", "yuv420p"),
        *("-colorspace", "smpte170m", "-f", "mp4", f"file:{path}"),
    ]
    with tempfile.TemporaryFile() as log:
        # If ffmpeg stops reading, its status and its log say why.
        with (
            subprocess.Popen(command, stdin=subprocess.PIPE, stderr=log) as encoder,
            suppress(BrokenPipeError),
            encoder.stdin as pipe,  # type: ignore[union-attr]
        ):
            pipe.writelines(image.tobytes() for image in itertools.chain([first], images))
        if encoder.returncode:
            log.seek(0)
            said = log.read().decode(errors="replace").strip()[-2000:]
            raise RuntimeError(f"ffmpeg failed with status {encoder.returncode}: {said}")
