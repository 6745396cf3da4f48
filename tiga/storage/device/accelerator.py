"""A GPU, through Torch: its memory, streams and events. Nothing else here calls `torch.cuda`."""

from __future__ import annotations

import importlib.util
from contextlib import AbstractContextManager
from typing import Any

import numpy as np

from tiga.dtypes import CPU, Array, Device, DeviceArray, NumpyDType, Shape, as_device
from tiga.torch_tools import torch_view

Stream = Any
Event = Any


class MissingPackageError(ModuleNotFoundError, RuntimeError):
    """Both what any absent optional package raises, and what any unusable device does."""


class Accelerator:
    """Work is queued on the calling thread's current stream, and runs later, in that order."""

    def __init__(self, device: Device) -> None:
        import torch

        self.torch, self.place = torch, torch.device(str(device))

    # Memory.

    def free_bytes(self) -> int:
        """With what Torch has cached for reuse."""
        cuda = self.torch.cuda
        cached = cuda.memory_reserved(self.place) - cuda.memory_allocated(self.place)
        return int(cuda.mem_get_info(self.place)[0] + cached)

    def empty(self, shape: Shape, dtype: NumpyDType) -> DeviceArray | None:
        """None if there is no room. Work that is already queued may still be using the memory."""
        try:
            return self.torch.empty(shape, dtype=getattr(self.torch, dtype.name), device=self.place)
        except self.torch.cuda.OutOfMemoryError:
            return None

    def pinned(self, nbytes: int) -> Array:
        """RAM that the device copies from and to by itself. Torch rounds up to a power of two."""
        try:
            tensor = self.torch.empty(nbytes, dtype=self.torch.uint8, device="cpu", pin_memory=True)
        except RuntimeError as error:
            if "out of memory" not in str(error):  # Torch has no class for it on the host
                raise
            raise MemoryError(f"pinning {nbytes} bytes failed; set a host-pinned budget") from error
        return tensor.numpy()

    # Work.

    def copy(self, target: Any, source: Any, *, wait: bool = False) -> None:
        """Either may be a NumPy array, which must be pinned unless the host waits for the copy."""
        torch = self.torch
        target, source = (
            torch_view(x) if isinstance(x, np.ndarray) else x for x in (target, source)
        )
        with torch.inference_mode():  # the target may have been made in it, by another thread
            target.copy_(source, non_blocking=not wait)

    def call(self, function: str, *args: Any, out: Any, **options: Any) -> None:
        """One of Torch's functions, such as `"matmul"`. `out` is an array, or a tuple of them."""
        try:
            with self.torch.inference_mode():
                getattr(self.torch, function)(*args, out=out, **options)
        except self.torch.cuda.OutOfMemoryError as error:  # for scratch, or a contiguous copy
            raise MemoryError(f"{function} on {self.place}: {error}") from None

    # Streams and events.

    def selected(self) -> AbstractContextManager[object]:
        """Make this the current device, on which kernels are launched."""
        return self.torch.cuda.device(self.place)

    def new_stream(self) -> Stream:
        return self.torch.cuda.Stream(self.place)  # type: ignore[no-untyped-call]

    def using(self, stream: Stream) -> AbstractContextManager[object]:
        return self.torch.cuda.stream(stream)

    def record(self) -> Event:
        """An event that happens when the work queued so far is done."""
        return self.torch.cuda.current_stream(self.place).record_event()

    def after(self, event: Event) -> None:
        """Work that is queued from now on waits for `event`. The host does not."""
        self.torch.cuda.current_stream(self.place).wait_event(event)

    def wait(self, event: Event) -> None:
        event.synchronize()


attached: dict[Device, Accelerator] = {}


def accelerator(device: Device) -> Accelerator:
    if device not in attached:
        absent = [name for name in ("torch", "triton") if importlib.util.find_spec(name) is None]
        if missing := _missing(device, absent):
            error = MissingPackageError if absent else RuntimeError
            raise error(f"device {device} needs {', and '.join(missing)}")
        attached[device] = Accelerator(device)
    return attached[device]


def usable_device(value: object) -> Device:
    """The device that `value` names, or an error that says what this machine lacks for it."""
    device = as_device(value)
    if device is not CPU:
        accelerator(device)
    return device


def _missing(device: Device, absent: list[str]) -> list[str]:
    missing = [f"{' and '.join(absent)} (run: pip install {' '.join(absent)})"] if absent else []
    if "torch" in absent:
        return missing
    import torch

    if not torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
        missing.append(f"a build of Torch with CUDA, which {torch.__version__} is not")
    elif not (count := torch.cuda.device_count()):
        missing.append("an NVIDIA GPU and its driver, but Torch finds none")
    elif device.index >= count:
        missing.append(f"{device.index + 1} GPUs, but Torch finds only {count}")
    return missing
