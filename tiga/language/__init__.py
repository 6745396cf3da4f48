"""Signatures, views and tiles: the way to write a paged computation by hand."""

from tiga.language.signatures import DYNAMIC, STATIC, Input, Output, Ptr, Tensor
from tiga.language.tiles import load, load_tile, store, store_tile
from tiga.language.views import addptr, make_ptr, make_tensor

__all__ = [
    "DYNAMIC",
    "STATIC",
    "Input",
    "Output",
    "Ptr",
    "Tensor",
    "addptr",
    "load",
    "load_tile",
    "make_ptr",
    "make_tensor",
    "store",
    "store_tile",
]
