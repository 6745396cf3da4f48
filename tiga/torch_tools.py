"""Torch's compilers, recorders and transforms, none of which can see into Tiga's kernels.

`torch.compile` runs a call between its graphs. The others would take its result for a constant,
so they are refused.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeVar

if TYPE_CHECKING:
    import torch
    from numpy.typing import NDArray

F = TypeVar("F", bound=Callable[..., Any])

_TRANSFORMS = (
    "torch.func's transforms and batched gradients cannot go through Tiga; "
    "use torch.autograd.grad, and a loop over the batch"
)
_RECORDERS = (
    "torch.jit.trace, make_fx and torch.export cannot record Tiga's kernels, and would keep this "
    "result as a constant; record the parts around the call, or use torch.compile"
)


def uncompiled(function: F) -> F:
    """`function` or, under `torch.compile`, a form of it that the compiler leaves alone."""
    if "torch._dynamo" in sys.modules:
        torch = sys.modules["torch"]
        frames = torch._C._dynamo.eval_frame  # it also compiles the frames after a break
        if torch.compiler.is_dynamo_compiling() or frames.get_eval_frame_callback() is not None:
            return torch.compiler.disable(function)  # type: ignore[no-any-return]
    return function


def refuse_recording() -> None:
    """For where a Torch result is made."""
    torch = sys.modules["torch"]
    if torch._C._get_tracing_state():
        raise RuntimeError(_RECORDERS)
    if torch._C._len_torch_dispatch_stack() or torch._C._len_torch_function_stack():
        from torch.fx.experimental.proxy_tensor import get_proxy_mode

        if get_proxy_mode() or torch._guards.active_fake_mode():
            raise RuntimeError(_RECORDERS)


def refuse_transforms() -> None:
    """For where a result joins Torch's autograd."""
    if sys.modules["torch"]._C._are_functorch_transforms_active():
        raise TypeError(_TRANSFORMS)


def numpy_view(tensor: torch.Tensor) -> NDArray[Any]:
    """`tensor.numpy()`, also for bfloat16."""
    torch = sys.modules["torch"]
    if tensor.dtype is not torch.bfloat16:
        return tensor.numpy()
    import ml_dtypes

    array: NDArray[Any] = tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return array


def torch_view(array: Any) -> torch.Tensor:
    """`torch.from_numpy(array)`, also for bfloat16."""
    import torch

    if array.dtype.char != "E":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view("int16")).view(torch.bfloat16)


def plain_tensor(tensor: torch.Tensor) -> torch.Tensor:
    """The tensor without its history. One that is more, or less, than its elements is refused."""
    torch = sys.modules["torch"]
    if tensor.layout != torch.strided or tensor.is_nested:
        layout = "nested ones" if tensor.is_nested else tensor.layout
        raise TypeError(f"Tiga takes dense Torch tensors, not {layout}")
    forward_ad = torch.autograd.forward_ad
    if forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None:
        raise TypeError(
            "Tiga has no forward-mode derivatives, and would lose this tensor's tangent; "
            "use torch.autograd.functional.jvp"
        )
    if not torch._C._has_storage(tensor):
        raise TypeError(_TRANSFORMS)
    kind, plain = type(tensor), tensor.detach()
    if kind.__torch_dispatch__ is not torch.Tensor.__torch_dispatch__:
        refuse_recording()
        if kind.numpy is torch.Tensor.numpy or not tensor.is_cpu:  # PyG's indices have their own
            raise TypeError(f"a {kind.__name__} has no plain elements; pass an ordinary tensor")
        plain = torch.from_numpy(plain.numpy())
    if torch._C._functorch.is_functorch_wrapped_tensor(plain):
        raise TypeError(_TRANSFORMS)
    return plain
