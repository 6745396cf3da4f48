"""Making tensors: from Python data, from other libraries' arrays, and from files."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from tiga.borrowed import lend_numpy, plain_array, snapshot
from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import views
from tiga.compiler.ops.views import Scalar
from tiga.dtypes import CPU, Array, Device, DType, NumpyDType, as_dtype, category, float32
from tiga.storage.device.accelerator import usable_device
from tiga.storage.device.blocks import DeviceBlock, filled, placed
from tiga.storage.files.io import StrPath
from tiga.storage.formats import arrays
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource
from tiga.storage.strided import Strided
from tiga.tensors import values
from tiga.tensors.following import Borrowed, FromTorch
from tiga.tensors.operands import as_shape, is_torch, source_leaf
from tiga.tensors.tensor import Tensor, as_node, as_operand, wrap
from tiga.tensors.tracing import active_trace

if TYPE_CHECKING:
    import torch

DeviceLike = str | Device | None

_PYTHON_DTYPES = {"b": "bool", "i": "int64", "f": "float32", "c": "complex64"}


def check_device(device: DeviceLike) -> Device:
    return usable_device(current_scope().device if device is None else device)


def from_source(
    source: RowSource, requires_grad: bool = False, device: Device | None = None
) -> Tensor:
    return wrap(source_leaf(source, requires_grad, device))


def _formula(node: Node, device: Device) -> Tensor:
    """A value that needs no memory. One that is made for the CPU may be used on any device."""
    if device is not CPU:
        node = Node(node.op, node.args, node.shape, node.dtype, node.attr, device)
    return wrap(node)


def tensor(
    data: Any, *, dtype: DType | None = None, device: DeviceLike = None, requires_grad: bool = False
) -> Tensor:
    """A copy of a number or of nested sequences. Python floats become float32 by default."""
    place = check_device(device)
    _check_plain(data)
    array = np.asarray(data)
    if category(array.dtype) not in "bifc":
        raise TypeError("a tensor holds numbers of up to 64 bits, but the data has something else")
    if dtype is not None:
        chosen = as_dtype(dtype).dtype
    elif hasattr(data, "dtype"):
        chosen = as_dtype(array.dtype).dtype
    else:
        chosen = np.dtype(_PYTHON_DTYPES[category(array.dtype)])
    _check_fit(array, chosen)
    block = values.given_block(array.shape, chosen, place)
    with np.errstate(over="ignore"):
        block.write(0, array)
    return from_source(block, requires_grad)


def _check_plain(data: Any) -> None:
    """`np.asarray` would drop a mask, also that of an array in a list."""
    if isinstance(data, np.ndarray):
        plain_array(data)
    elif isinstance(data, list | tuple) and not {int, float, bool}.issuperset(map(type, data)):
        for part in data:
            _check_plain(part)


def _check_fit(array: Array, dtype: NumpyDType) -> None:
    if category(array.dtype) == "c" and category(dtype) != "c":
        raise TypeError(f"complex data does not fit in {dtype}")
    if category(dtype) == "i" and array.size:
        for extreme in (array.min(), array.max()):
            views.constant(extreme.item(), (), dtype)


def empty(
    shape: int | Sequence[int],
    *,
    dtype: DType = float32,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor whose memory is taken now, and whose elements are arbitrary."""
    place = check_device(device)
    block = values.given_block(as_shape(shape), as_dtype(dtype).dtype, place)
    if block.size and not (isinstance(block, DeviceBlock) and block.is_in_tier):
        block.write(block.size - 1, np.zeros(1, block.dtype))  # gives a file its length
    return from_source(block, requires_grad)


def full(
    shape: int | Sequence[int],
    value: Scalar,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """One value everywhere. It takes no memory until it is realized."""
    place = check_device(device)
    scalar = as_operand(value)
    if isinstance(scalar, Node):
        raise TypeError(f"the value to fill with is a number, not a {scalar}")
    chosen = ew.common_dtype([scalar]) if dtype is None else as_dtype(dtype).dtype
    node = views.constant(scalar, as_shape(shape), chosen)
    if requires_grad:
        return from_source(filled(views.constant.element(node), node.shape), requires_grad, place)
    return _formula(node, place)


def zeros(
    shape: int | Sequence[int],
    *,
    dtype: DType = float32,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Zeros, which take no memory until they are realized."""
    return full(shape, 0, dtype=dtype, device=device, requires_grad=requires_grad)


def ones(
    shape: int | Sequence[int],
    *,
    dtype: DType = float32,
    device: DeviceLike = None,
    requires_grad: bool = False,
) -> Tensor:
    """Ones, which take no memory until they are realized."""
    return full(shape, 1, dtype=dtype, device=device, requires_grad=requires_grad)


def zeros_like(value: Tensor, *, requires_grad: bool = False) -> Tensor:
    """Zeros with the shape, dtype and device of `value`."""
    return _full_like(value, 0, requires_grad)


def ones_like(value: Tensor, *, requires_grad: bool = False) -> Tensor:
    """Ones with the shape, dtype and device of `value`."""
    return _full_like(value, 1, requires_grad)


def _full_like(like: Any, value: int, requires_grad: bool) -> Tensor:
    if is_torch(like) and not active_trace.get():  # as in `program.reference`
        return cast(Tensor, like.new_full(like.shape, value, requires_grad=requires_grad))
    node = as_node(like)
    dtype, device = as_dtype(node.dtype), node.device or CPU
    return full(node.shape, value, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: float,
    stop: float | None = None,
    step: float = 1,
    *,
    dtype: DType | None = None,
    device: DeviceLike = None,
) -> Tensor:
    """Evenly spaced numbers, as in NumPy. They take no memory until they are realized."""
    place = check_device(device)
    bounds: list[Any] = [
        as_operand(x) for x in ((0, start, step) if stop is None else (start, stop, step))
    ]
    first, last, stride = bounds
    if not stride:
        raise ValueError("arange needs a step other than 0")
    exact = all(isinstance(x, int) for x in bounds)
    count = len(range(*bounds)) if exact else max(math.ceil((last - first) / stride), 0)
    node = ew.cast(_formula(views.positions(count), place).node, ew.INT64 if exact else ew.FLOAT64)
    if (first, stride) != (0, 1):
        node = ew.add(ew.mul(node, stride), first)
    return wrap(ew.cast(node, ew.common_dtype(bounds) if dtype is None else as_dtype(dtype).dtype))


def from_numpy(array: Array, *, requires_grad: bool = False) -> Tensor:
    """The array itself, without a copy. An expression has its elements as they were when built."""
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy takes a NumPy array, not {type(array).__name__}")
    if active_trace.get():
        return from_source(snapshot(lend_numpy(array)), requires_grad)
    return Borrowed(lend_numpy(array), requires_grad)


def from_torch(value: torch.Tensor, *, requires_grad: bool | None = None) -> Tensor:
    """The Torch tensor's memory, without a copy and without its autograd history."""
    if not is_torch(value):
        raise TypeError(f"from_torch takes a Torch tensor, not {type(value).__name__}")
    wanted = value.requires_grad if requires_grad is None else requires_grad
    as_tiga = getattr(value, "as_tiga", None)  # a paged tensor has no memory, but a lazy value
    return as_tiga(wanted) if as_tiga else FromTorch(value, wanted)


def adopt(value: object, what: str) -> Tensor:
    """A native, Torch or NumPy array as a tensor, without a copy."""
    if isinstance(value, Tensor):
        return value
    if is_torch(value):
        return from_torch(value, requires_grad=False)
    if isinstance(value, np.ndarray):
        return from_numpy(value)
    raise TypeError(f"{what} must be a Torch, NumPy or Tiga array, not {type(value).__name__}")


def open_array(source: Any, *, requires_grad: bool = False, device: DeviceLike = None) -> Tensor:
    """A tensor over a `.npy` file, a Zarr path or a `zarr.Array`, read a page at a time."""
    place = check_device(device)
    rows, reversed_axes = arrays.open_array(source)
    rows = placed(rows, place)
    if reversed_axes:
        rows = Strided.of(rows).permuted(range(len(rows.shape))[::-1])
    return from_source(rows, requires_grad)


def load_snapshot(path: StrPath, device: Device) -> Tensor:
    block, version = values.attached_snapshot(path)
    loaded = from_source(block, device=device)
    loaded.version = version
    return loaded


def from_disk(name: str) -> Tensor:
    """The snapshot that `Tensor.disk(name=name)` wrote."""
    return load_snapshot(values.named_snapshot(name), check_device(None))
