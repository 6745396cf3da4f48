"""NumPy's `.npy` files."""

from __future__ import annotations

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError

from numpy.lib import format as npy_format

from tiga.dtypes import NumpyDType, Shape
from tiga.storage.files.handles import FileRows, NewFile, OpenFile, outwait, reopen
from tiga.storage.files.io import as_bytes
from tiga.storage.formats.metadata import is_shape, require_numbers
from tiga.storage.formats.sinks import Put

_MAX_HEADER_BYTES = 16_384  # NumPy itself refuses more than 10,000


class NpyRows(FileRows):
    """The values in the file's order: if `transposed`, that is the array with its axes reversed."""

    def __init__(self, file: OpenFile) -> None:
        outwait(file.modified)
        head = io.BytesIO(file.take(0, min(file.size, _MAX_HEADER_BYTES)))
        try:
            shape, fortran_order, dtype = _read_header(head)
        except (ValueError, TypeError, SyntaxError, TokenError, RecursionError) as error:
            raise ValueError(
                f"{file.path} is not a .npy file, or is a damaged one: {error!s:.200}"
            ) from None
        require_numbers(dtype, file.path)
        end = head.tell() + math.prod(shape) * dtype.itemsize
        if file.size < end:  # a longer file is fine: np.save can append further arrays
            file.require_size(end)
        self.transposed = fortran_order and len(shape) > 1
        recipe = (reopen, (NpyRows, file.path, file.stamp()))
        super().__init__(file, shape[::-1] if fortran_order else shape, dtype, recipe, head.tell())


def _read_header(head: io.BytesIO) -> tuple[Shape, bool, NumpyDType]:
    major, _ = npy_format.read_magic(head)
    if major not in (1, 2, 3):
        raise ValueError(f"its format version {major} is unknown")
    read = npy_format.read_array_header_1_0 if major == 1 else npy_format.read_array_header_2_0
    shape, fortran_order, dtype = read(head)
    if not is_shape(shape):
        raise ValueError(f"an array cannot have the shape {shape}")
    return shape, fortran_order, dtype


@contextmanager
def write_npy(path: Path, shape: Shape, dtype: NumpyDType) -> Iterator[Put]:
    head = io.BytesIO()
    description = {"descr": dtype.str, "fortran_order": False, "shape": shape}
    npy_format.write_array_header_1_0(head, description)
    with NewFile(path) as file:
        file.write(head.getvalue())
        yield lambda values: file.write(as_bytes(values))
