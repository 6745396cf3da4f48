"""Wavefront OBJ files: vertices and faces only."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from tiga.dtypes import Array
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.io import StrPath
from tiga.visualize import arguments
from tiga.visualize.polygons import fans


def load_obj(path: StrPath) -> tuple[Array, Array]:
    """`(positions, faces)`: float64 (N, 3), and int64 (M, 3) counted from 0.

    Polygons become fans of triangles. Normals, textures, groups and materials are passed over.
    """
    vertices: list[tuple[float, float, float]] = []
    corners: list[int] = []
    sizes: list[int] = []
    highest = 0, 0  # an index and its line: a face may come before its vertices
    # Comments and names come in any encoding, and nothing is taken from them.
    with Path(path).open(encoding="utf-8-sig", errors="replace") as file:
        for number, (keyword, *words) in _statements(file):
            try:
                if keyword == "v":
                    vertices.append(_vertex(words))
                elif keyword == "f":
                    corners += (face := _face(words, len(vertices)))
                    sizes.append(len(face))
                    highest = max(highest, (max(face) + 1, number))
            except ValueError as error:
                raise ValueError(f"{path}, line {number}: {error}") from None
    if not vertices:
        raise ValueError(f"{path} has no vertices: it is empty, or is not OBJ text in UTF-8")
    if not sizes:
        raise ValueError(f"{path} has no faces: it is truncated, or holds only points or lines")
    if highest[0] > len(vertices):
        raise ValueError(f"{path}, line {highest[1]}: {_out_of_range(highest[0], len(vertices))}")
    return np.array(vertices), fans(np.array(corners, np.int64), np.array(sizes))


def _statements(lines: Iterable[str]) -> Iterator[tuple[int, list[str]]]:
    """Words without comments, with their line's number. A backslash continues a line."""
    words: list[str] = []
    for number, line in enumerate(lines, 1):
        text = line.partition("#")[0].rstrip()
        words += text.removesuffix("\\").split()
        if words and not (text.endswith("\\") and words[0] in ("v", "f")):  # not a Windows folder
            yield number, words
            words = []
    if words:
        yield number, words[:1]  # the file ends within it, so it is refused as truncated


def _vertex(words: list[str]) -> tuple[float, float, float]:
    if len(words) < 3:
        raise ValueError(f"the vertex is truncated: it has {len(words)} of 3 coordinates")
    return float(words[0]), float(words[1]), float(words[2])


def _face(words: list[str], vertices: int) -> list[int]:
    """A negative index counts back from the latest vertex."""
    if len(words) < 3:
        raise ValueError(f"the face is truncated: it has {len(words)} corners and needs 3")
    if all("/" in word for word in words[:-1]) and "/" not in words[-1]:
        raise ValueError(f"the face is truncated: its last corner, {words[-1]}, has no slash")
    indices = [int(word.partition("/")[0]) for word in words]
    for index in indices:
        if index == 0 or index < -vertices:
            raise ValueError(_out_of_range(index, vertices))
    return [index - 1 if index > 0 else vertices + index for index in indices]


def _out_of_range(index: int, vertices: int) -> str:
    return f"the index {index} is out of range: there are {vertices} vertices, counted from 1"


def export_obj(path: StrPath, positions: Any, faces: Any) -> Path:
    """Write a mesh that `load_obj` reads back exactly, replacing any file there."""
    points = arguments.in_space(arguments.some_points(positions))
    if not len(triangles := arguments.triangles(faces, len(points))):
        raise ValueError("faces is empty; write points alone with export_ply")
    with staged_file(path, overwrite=True) as new, new.open("w") as file:
        np.savetxt(file, points, "v %.17g %.17g %.17g")
        np.savetxt(file, triangles + 1, "f %d %d %d")
    return Path(path)
