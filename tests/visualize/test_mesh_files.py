import errno
import os
import struct

import meshio
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tiga as tg
from tiga.visualize import export_obj, export_ply, heatmap, load_obj, load_ply, ply_format

POINTS = [[0, 0, 0], [1, 0, 0], [1, 1, 0], [0, 1, 0.5], [-2, 0.25, 3]]
ENCODINGS = ["ascii", "binary_little_endian", "binary_big_endian"]
XYZ = "element vertex 3\nproperty float x\nproperty float y\nproperty float z\n"
TEXT_PLY = (
    f"ply\nformat ascii 1.0\n{XYZ}element face 1\nproperty list uchar int vertex_indices\n"
    "end_header\n0 0 0\n1 0 0\n0 1 0\n3 0 1 2\n"
)
TEXT_OBJ = "v 0 0 0\nv 1 0 0\nv 0 1 0\nf 1 2 3\n"


@pytest.fixture
def saved(tmp_path):
    def save(content):
        (path := tmp_path / "mesh").write_bytes(
            content.encode() if isinstance(content, str) else content
        )
        return path

    return save


def rich_ply(encoding, faces, neighbours):
    """Lists and other properties on both sides of those that matter, and other elements."""
    header = f"""ply
format {encoding} 1.0
comment by Zoë, up to end_header
obj_info scanned
element camera 1
property short view
element vertex 5
property uchar red
property double z
property list ushort int16 neighbours
property float32 x
property float y
property float opacity
element face {len(faces)}
property list uchar float texcoord
property list uint8 uint vertex_index
property char flag
element nothing 999999999999999
element edge 0
property list uchar int ends
end_header
"""
    rows = [("h", -3)]
    for (x, y, z), near in zip(POINTS, neighbours, strict=True):
        rows.append((f"BdH{len(near)}hfff", 200, z, len(near), *near, x, y, 0.75))
    rows += [(f"BffB{len(face)}Ib", 2, 0.5, 0.5, len(face), *face, -1) for face in faces]
    if encoding == "ascii":
        return (header + "".join(" ".join(map(str, row[1:])) + "\n" for row in rows)).encode()
    order = "<" if "little" in encoding else ">"
    return header.encode() + b"".join(struct.pack(order + form, *row) for form, *row in rows)


def test_the_bunny(public_data):
    points, faces, extras = load_ply(public_data / "meshes" / "bunny.ply")
    assert (points.shape, faces.shape, len(np.unique(faces))) == ((8171, 3), (16301, 3), 8146)
    assert faces[0].tolist() == [1541, 2416, 1103]
    assert points.min(0).tolist() == [-0.0945716, 0.0333891, -0.0618736]
    assert points.max(0).tolist() == [0.0609346, 0.186643, 0.0586895]
    assert list(extras) == ["confidence", "intensity"]


def test_spot(public_data):
    points, faces = load_obj(public_data / "meshes" / "spot_quadrangulated.obj")
    assert (points.shape, faces.shape) == ((2930, 3), (5856, 3))
    assert faces[:2].tolist() == [[5, 734, 738], [5, 738, 737]]
    assert points.min(0).tolist() == [-0.471552, -0.736784, -0.668909]
    assert points.max(0).tolist() == [0.471552, 0.953646, 1.049]


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize(
    ("faces", "expected", "neighbours"),
    [
        ([], None, [[]] * 5),
        ([[0, 1, 2, 3], [4, 3, 2, 1]], [[0, 1, 2, 3], [4, 3, 2, 1]], [[1, -2]] * 5),
        ([[0, 1, 2, 3], [4, 3, 2]], [[0, 1, 2], [0, 2, 3], [4, 3, 2]], [[1], [], [2, 3], [4], [0]]),
        ([[4, 3, 2], [0, 1, 2, 3]], [[4, 3, 2], [0, 1, 2], [0, 2, 3]], [[], [], [], [], [1]]),
    ],
)
def test_a_ply_with_extra_properties_and_lists(saved, encoding, faces, expected, neighbours):
    points, loaded, extras = load_ply(saved(rich_ply(encoding, faces, neighbours)))
    assert (points.dtype, points.tolist()) == (np.float64, POINTS)
    assert loaded is None if not faces else (loaded.dtype, loaded.tolist()) == (np.int64, expected)
    assert [row.tolist() for row in extras.pop("neighbours")] == neighbours
    assert {name: (each.dtype, each.tolist()) for name, each in extras.items()} == {
        "red": (np.uint8, [200] * 5),
        "opacity": (np.float32, [0.75] * 5),
    }


@pytest.mark.parametrize("encoding", ENCODINGS)
@pytest.mark.parametrize("last", [[4, 3, 2], [4, 3, 2, 1]])
def test_a_ply_that_is_cut_anywhere(encoding, last):
    whole = rich_ply(encoding, [[0, 1, 2], last], [[1]] * 5).rstrip()
    for length in range(4, len(whole)):
        with pytest.raises(ValueError, match=r"truncated|must be numbers"):
            ply_format.parse(whole[:length])


@pytest.mark.parametrize(("load", "text"), [(load_ply, TEXT_PLY), (load_obj, TEXT_OBJ)])
@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("\n", "\r"),
        lambda text: text.replace("\n", " \n\n  ").replace(" ", " \t"),
        lambda text: text.encode("utf-8-sig"),
        str.rstrip,
    ],
)
def test_text_as_editors_save_it(saved, load, text, resave):
    points, faces = load(saved(resave(text)))[:2]
    assert (points.tolist(), faces.tolist()) == ([[0, 0, 0], [1, 0, 0], [0, 1, 0]], [[0, 1, 2]])


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT_PLY, "", "empty"),
        (TEXT_PLY, TEXT_OBJ, "not a PLY file"),
        (TEXT_PLY, f"ply\nformat ascii 1.0\n{XYZ.replace('3', '0')}end_header\n", "no vertices"),
        ("ascii", "ebcdic", "format ebcdic"),
        ("format ascii 1.0\n", "", "out of its place"),
        ("float y", "real y", "property real y"),
        ("float y", "float x", "x twice"),
        ("float z", "float w", "x, y and z"),
        ("vertex 3", "vertex -3", "vertex -3"),
        ("vertex 3", f"vertex {10**30}", "truncated"),
        ("face 1", f"face {10**30}", "truncated"),
        ("face 1", "face 0", "more data than its header declares"),
        (
            "list uchar int vertex_indices",
            "int a\nproperty int b\nproperty int c\nproperty int d",
            "no list",
        ),
        ("1 0 0", "1,5 0 0", "1,5"),
        ("3 0 1 2", "3 0 1 3", "index 3 is out of range"),
        ("3 0 1 2", "3 0 1 -1", "index -1 is out of range"),
        ("3 0 1 2", "3 0 1 1.5", "1.5"),
        ("3 0 1 2", "3 0 1 4294967296", "out of range"),
        ("3 0 1 2", "2 0 1", "2 corners"),
        ("3 0 1 2", "-3 0 1 2", "length -3"),
        ("3 0 1 2", "nan 0 1 2", "length nan"),
    ],
)
def test_a_bad_ply(saved, old, new, message):
    with pytest.raises(ValueError, match=f"mesh: .*{message}"):
        load_ply(saved(TEXT_PLY.replace(old, new)))


def test_an_obj_with_every_form_of_face(saved):
    text = """# made by Zoë
mtllib C:\\materials\\
v 0 0 0 1
v 1 0 0 0.5 0.5 0.5
v 1. +1 0e0  # a corner
vt 0 0
vn 0 0 1
g roof
f -3 -2 -1
f 1/1 2/1 5/1
v 0 1 .5
s off
f 1/1/1 2/1/1 3/1/1 -1/1/1
v -2 0.25 3
l 1 2
f 5//1 4//1 3//1 \\
  2//1 1//1
"""
    points, faces = load_obj(saved(text.replace("\n", "\r\n").encode("cp1252")))
    assert (points.dtype, faces.dtype, points.tolist()) == (np.float64, np.int64, POINTS)
    fan = [[4, 3, 2], [4, 2, 1], [4, 1, 0]]
    assert faces.tolist() == [[0, 1, 2], [0, 1, 4], [0, 1, 2], [0, 2, 3], *fan]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        (TEXT_OBJ, "", "empty"),
        (TEXT_OBJ, "f 1 2 3", "no vertices"),
        ("f 1 2 3\n", "", "no faces"),
        ("v 0 1 0\nf 1 2 3\n", "v 0 1", "line 3: the vertex is truncated"),
        ("1 2 3\n", "1 2", "line 4: the face is truncated"),
        ("1 2 3\n", "1/1 2/2 3", "line 4: the face is truncated"),
        ("1 2 3\n", "1 2 3 \\", "line 4: the face is truncated"),
        ("1 2 3", "1 2 4", "line 4: the index 4 is out of range"),
        ("1 2 3", f"1 2 {10**30}", "out of range"),
        ("1 2 3", "0 1 2", "index 0 is out of range"),
        ("1 2 3", "1 2 -4", "index -4 is out of range"),
        ("1 2 3", "1 2 x", "line 4: .*'x'"),
        ("1 0 0", "1,5 0 0", "line 2: .*'1,5'"),
    ],
)
def test_a_bad_obj(saved, old, new, message):
    with pytest.raises(ValueError, match=message):
        load_obj(saved(TEXT_OBJ.replace(old, new)))


@pytest.fixture
def geometry():
    random = np.random.default_rng(0)
    points = random.normal(size=(20, 3)) * 10.0 ** random.integers(-20, 20, (20, 3))
    return points, random.integers(20, size=(30, 3))


def test_an_exported_obj_is_exact_here_and_in_meshio(geometry, tmp_path):
    path = tmp_path / "new folder" / "mesh.obj"
    assert export_obj(str(path), *geometry) == path
    theirs = meshio.read(path)
    for points, faces in (load_obj(path), (theirs.points, theirs.cells_dict["triangle"])):
        assert_array_equal(points, geometry[0])
        assert_array_equal(faces, geometry[1])


@pytest.mark.parametrize("colors", [{}, {"cmap": "jet"}, {"low": (1, 0, 0), "high": (0, 0, 1)}])
def test_an_exported_ply_opens_here_and_in_meshio(geometry, tmp_path, colors):
    path, values = tmp_path / "mesh.ply", np.linspace(-3, 5, 20)
    options = {"faces": geometry[1], "values": tg.from_numpy(values), **colors}
    assert export_ply(str(path), geometry[0], **options) == path
    assert path.read_bytes().startswith(b"ply\nformat binary_little_endian 1.0\n")
    expected = heatmap(tg.from_numpy(values[None]), vmin=-3, vmax=5, **colors).to_numpy()[0]
    theirs = meshio.read(path)
    for points, faces, extras in (
        load_ply(path),
        (theirs.points, theirs.cells_dict["triangle"], theirs.point_data),
    ):
        assert_array_equal(points, geometry[0].astype(np.float32))
        assert_array_equal(faces, geometry[1])
        assert_array_equal(extras.pop("scalar_value"), values.astype(np.float32), strict=True)
        assert list(extras) == ["red", "green", "blue"]
        assert_allclose(np.stack([*extras.values()], 1).view(np.uint8), 255 * expected, atol=0.5)


@pytest.mark.parametrize("binary", [False, True])
def test_a_ply_that_meshio_wrote(geometry, tmp_path, binary):
    points, faces = geometry[0], geometry[1].astype(np.int32)
    written = meshio.Mesh(points, {"triangle": faces}, {"id": np.arange(20)})
    written.write(tmp_path / "mesh.ply", binary=binary)
    np.testing.assert_equal(load_ply(tmp_path / "mesh.ply"), (points, faces, written.point_data))


def test_points_of_the_plane_and_values_that_are_not_finite(tmp_path):
    plane, space = [[0, 1], [2, 3], [4, 5]], [[0, 1, 0], [2, 3, 0], [4, 5, 0]]
    assert load_obj(export_obj(tmp_path / "mesh", plane, [[0, 1, 2]]))[0].tolist() == space
    np.testing.assert_equal(load_ply(export_ply(tmp_path / "mesh", plane)), (space, None, {}))
    path = export_ply(tmp_path / "mesh", plane, values=[2, np.nan, 4], cmap="gray")
    extras = load_ply(path)[2]
    assert_array_equal([extras["red"], extras["scalar_value"]], [[0, 0, 255], [2, np.nan, 4]])


@pytest.mark.parametrize("export", [export_obj, export_ply])
def test_a_failed_export_leaves_the_old_file(saved, export, monkeypatch):
    path = saved("old")
    with pytest.raises(ValueError, match="range"):
        export(path, POINTS, faces=[[0, 1, 5]])
    with pytest.raises(ValueError, match="finite"):
        export(path, np.full((3, 3), np.inf), faces=[[0, 1, 2]])
    with pytest.raises(ValueError, match="empty"):
        export(path, np.zeros((0, 3)), faces=np.zeros((0, 3)))

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        export(path, POINTS, faces=[[0, 1, 2]])
    assert (path.read_text(), list(path.parent.iterdir())) == ("old", [path])


def test_what_a_format_cannot_hold(tmp_path):
    with pytest.raises(ValueError, match="float32"):
        export_ply(tmp_path / "mesh", [[1e39, 0]])
    with pytest.raises(ValueError, match="export_ply"):
        export_obj(tmp_path / "mesh", POINTS, np.zeros((0, 3)))
