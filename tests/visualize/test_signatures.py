import inspect

import pytest

from tiga import visualize

PICTURE = "camera='auto', width=512, height=512"
COLORS = "low=None, high=None, cmap=None"
SCALE = f"vmin=None, vmax=None, {COLORS}"
SIGNATURES = {
    "heatmap": f"values, *, vmin=0.0, vmax=1.0, {COLORS}",
    "Camera": "position, target, fov=45.0, up=(0.0, 0.0, 1.0)",
    "particles": f"positions, values=None, *, {PICTURE}, point_radius=2.0, {SCALE}",
    "delaunay": f"positions, values=None, *, {PICTURE}, {SCALE}, wireframe=False",
    "mesh": f"positions, faces, values=None, *, {PICTURE}, wireframe=False, {SCALE}",
    "gaussians": f"positions, colors, scales, *, rotations=None, opacities=None, {PICTURE}, "
    "cutoff=3.0, background=(0, 0, 0)",
    "volume": f"density, *, {PICTURE}, steps=128, cmap='viridis', vmin=None, vmax=None, "
    "scale=8.0, background=(0, 0, 0)",
    "load_ply": "path",
    "load_obj": "path",
    "export_ply": f"path, positions, *, faces=None, values=None, {COLORS}",
    "export_obj": "path, positions, faces",
    "export_vdb": "path, positions, values, *, voxel_size=0.05",
    "save_video": "frames, path, *, fps=30",
}


@pytest.mark.parametrize("name", SIGNATURES)
def test_names_and_defaults(name):
    parameters = inspect.signature(getattr(visualize, name)).parameters.values()
    bare = inspect.Signature([each.replace(annotation=each.empty) for each in parameters])
    assert str(bare) == f"({SIGNATURES[name]})"
