"""The routines that Torch has for a GPU. Each says whether it ran; if not, the host's runs."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import CPU, DeviceArray, category
from tiga.paging.outputs import Output
from tiga.storage import shares
from tiga.storage.device.blocks import OnDevice, extremes
from tiga.storage.device.memory import DeviceWorkspace, device_tier
from tiga.storage.rows import RowSource
from tiga.storage.strided import Strided, copy_rows


def matmul(a: RowSource, b: RowSource, output: Output) -> bool:
    """cuBLAS has no integers."""
    return category(a.dtype) in "fc" and _run("matmul", [a, b], output, lambda work, x: x)


def gather(source: RowSource, index: RowSource, output: Output, trusted: bool = False) -> bool:
    def arguments(work: DeviceWorkspace, x: Sequence[DeviceArray]) -> Sequence[object]:
        if not trusted:  # on the device, a bad index would end every later use of it
            check_bounds(extremes(x[1], work), source.shape[0], "gather")
        return x[0], 0, x[1]

    return _run("index_select", [source, index], output, arguments)


def _run(
    function: str,
    operands: Sequence[RowSource],
    output: Output,
    arguments: Callable[[DeviceWorkspace, Sequence[DeviceArray]], Sequence[object]],
) -> bool:
    if (device := output.device) is CPU:
        return False
    memory = device_tier(device)
    with memory.workspace(function) as work:
        arrays = [work.enter_context(x.pin_on(device)) for x in operands]
        absent = [x for x, array in zip(operands, arrays, strict=True) if array is None]
        needed = sum(x.nbytes for x in absent)
        if not (output.bytes_to_hold or isinstance(output.sink, OnDevice)):
            needed += math.prod(output.shape) * output.dtype.itemsize
        is_scattered = any(isinstance(x, Strided) and x.is_scattered for x in absent)
        if is_scattered or needed > shares.DEVICE_ROUTINE(
            memory.available() - output.bytes_to_hold
        ):
            return False
        arrays = [work.load(x) if y is None else y for x, y in zip(operands, arrays, strict=True)]
        args, sink = arguments(work, arrays), output.open(memory.available())
        if (target := work.pin(sink)) is not None:
            work.accelerator.call(function, *args, out=target.view(output.shape))
        else:
            work.accelerator.call(
                function, *args, out=(result := work.array(output.shape, output.dtype))
            )
            copy_rows(OnDevice(result, device), sink)
    return True
