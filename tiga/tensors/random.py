"""Random tensors. They take no memory: each page, or each edge, draws its own elements."""

from __future__ import annotations

import math
import operator
import secrets
import sys
from collections.abc import Callable, Sequence

from tiga.compiler.ir import TRACED_ROWS, Node
from tiga.compiler.ops import random, views
from tiga.compiler.rowwise import each_row
from tiga.dtypes import CPU, Device, DType, NumpyDType, Shape, as_dtype, category, float32
from tiga.paging.execution.records import leaf
from tiga.storage.rows import InMemory
from tiga.tensors.creation import DeviceLike, check_device
from tiga.tensors.operands import as_shape
from tiga.tensors.regions import SAME_DRAWS, is_staging
from tiga.tensors.tensor import Tensor, wrap
from tiga.tensors.tracing import UntraceableError, active_trace

_WIDEST_ROW = 1024  # elements; a longer row is numbered element by element


def rand(
    shape: int | Sequence[int],
    seed: int | None = None,
    *,
    dtype: DType = float32,
    device: DeviceLike = None,
) -> Tensor:
    """Uniform in [0, 1). An element depends only on `seed` and on its position in C order.

    Without a seed, Torch's generator gives one if Torch is imported, and otherwise the system.
    """
    return _drawn(random.uniform, shape, seed, dtype, device)


def randn(
    shape: int | Sequence[int],
    seed: int | None = None,
    *,
    dtype: DType = float32,
    device: DeviceLike = None,
) -> Tensor:
    """Standard normal values, seeded as those of `rand` are."""
    return _drawn(random.normal, shape, seed, dtype, device)


def _drawn(
    distribution: Callable[[Node, NumpyDType], Node],
    shape: int | Sequence[int],
    seed: int | None,
    dtype: DType,
    device: DeviceLike,
) -> Tensor:
    if category(chosen := as_dtype(dtype).dtype) != "f":
        raise TypeError(f"random values are floats, not {chosen}")
    return wrap(distribution(random_bits(as_shape(shape), seed, check_device(device)), chosen))


def random_bits(shape: Shape, seed: int | None = None, device: Device = CPU) -> Node:
    """An int64 for each element. In a traced function, a row is numbered as its edge or node."""
    seed = _new_seed() if seed is None else operator.index(seed)
    trace, width = active_trace.get(), math.prod(shape[1:])
    place = None if device is CPU else device
    if trace and trace.rows is not None and shape[:1] == (TRACED_ROWS,):
        owned = range(trace.rows) if trace.owned is None else trace.owned
        rows, place = each_row(views.slice_(views.positions(trace.rows), 0, owned)), None
    elif shape and width <= _WIDEST_ROW:
        rows = views.positions(shape[0])
    else:
        rows, width = views.reshape(views.positions(math.prod(shape)), shape), 1
    # The seed is data, so another one changes neither the program nor its kernels.
    first = random.first_states(seed, width).reshape(shape[rows.ndim :])
    return random.bits(views.extend(rows, len(shape)), leaf(InMemory(first), place))


def _new_seed() -> int:
    if is_staging():
        raise UntraceableError(SAME_DRAWS)
    if trace := active_trace.get():
        trace.is_random = True
    if torch := sys.modules.get("torch"):
        return int(torch.empty((), dtype=torch.int64, device="cpu").random_())
    return secrets.randbits(64)
