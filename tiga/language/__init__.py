"""Signatures, views and tiles: the way to write a paged computation by hand."""

from tiga import dtypes
from tiga.language.signatures import DYNAMIC, STATIC, Input, Output, Ptr, Tensor
from tiga.language.tiles import load, load_tile, store, store_tile
from tiga.language.views import addptr, make_ptr, make_tensor

DT_BOOL = dtypes.bool_
DT_INT8, DT_UINT8, DT_INT16, DT_UINT32 = dtypes.int8, dtypes.uint8, dtypes.int16, dtypes.uint32
DT_BF16 = dtypes.bfloat16
DT_INT32, DT_INT64 = dtypes.int32, dtypes.int64
DT_FP16, DT_FP32, DT_FP64 = dtypes.float16, dtypes.float32, dtypes.float64
DT_COMPLEX64, DT_COMPLEX128 = dtypes.complex64, dtypes.complex128

__all__ = [
    "DT_BF16",
    "DT_BOOL",
    "DT_COMPLEX64",
    "DT_COMPLEX128",
    "DT_FP16",
    "DT_FP32",
    "DT_FP64",
    "DT_INT8",
    "DT_INT16",
    "DT_INT32",
    "DT_INT64",
    "DT_UINT8",
    "DT_UINT32",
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
