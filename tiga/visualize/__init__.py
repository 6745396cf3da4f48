"""Pictures of fields, points, meshes and volumes, and the files that other programs read."""

from tiga.visualize.camera import Camera
from tiga.visualize.colors import colormaps
from tiga.visualize.obj import export_obj, load_obj
from tiga.visualize.opaque import delaunay, mesh, particles
from tiga.visualize.ply import export_ply, load_ply
from tiga.visualize.raster import Raster, heatmap
from tiga.visualize.translucent import gaussians, volume
from tiga.visualize.vdb import export_vdb
from tiga.visualize.video import save_video

splats = gaussians

__all__ = [
    "Camera",
    "Raster",
    "colormaps",
    "delaunay",
    "export_obj",
    "export_ply",
    "export_vdb",
    "gaussians",
    "heatmap",
    "load_obj",
    "load_ply",
    "mesh",
    "particles",
    "save_video",
    "splats",
    "volume",
]
