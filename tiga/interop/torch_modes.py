"""What Torch does around an operation, which a kernel must follow or refuse."""

from __future__ import annotations

import sys
from types import FrameType

from tiga.dtypes import DType, as_dtype
from tiga.tensors.regions import is_staging
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError, active_trace

_PRODUCTS = frozenset(["linear", "matmul", "mm", "bmm", "addmm", "prelu"])
_OTHERS_THAT_AUTOCAST = frozenset(["einsum", "bilinear", "gru_cell", "linalg_vecdot", "prod"])


def autocast_dtype(name: str) -> DType | None:
    """The half in which the traced function has itself asked Torch to run `name`, if any."""
    trace = active_trace.get()
    dtype = trace and trace.own_autocast()
    if not trace or not dtype:
        return None
    if trace.device.type == "cpu" and name not in _PRODUCTS | _OTHERS_THAT_AUTOCAST:
        return None
    if name not in _PRODUCTS:
        raise UntraceableError(f"{name} is not supported under autocast to {dtype}; cast by hand")
    return as_dtype(dtype)


def refuse_foreign_backward(value: Tensor, asker: FrameType) -> None:
    """Raises if `asker`, which is testing the type of `value`, would lose a backward function.

    Torch skips the backward of a custom `Function`, and a module's backward hooks, for whatever
    is not its own tensor. That type test is the only sign that it gives.
    """
    module = asker.f_globals.get("__name__")
    if module == "torch.utils.hooks":
        what, inputs = "a module's backward hook", [value]
    elif module == "torch._functorch.utils" and (call := _function_call(asker)):
        what, inputs = f"the backward of {call.f_locals['cls'].__name__}", call.f_locals["args"]
    else:
        return
    is_wanted = is_staging() or any(getattr(x, "requires_grad", False) for x in inputs)
    if is_wanted and sys.modules["torch"].is_grad_enabled():
        raise UntraceableError(
            f"{what} cannot run inside a kernel; apply it before or after the call, "
            "or write its gradient with detach"
        )


def _function_call(frame: FrameType | None) -> FrameType | None:
    """The frame of `autograd.Function.apply`, if it is among the nearest callers."""
    for _ in range(3):
        if frame and frame.f_globals.get("__name__") == "torch.autograd.function":
            return frame
        frame = frame and frame.f_back
    return None
