"""`PagedTensor`: a `torch.Tensor` whose elements are a lazy Tiga value."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, ClassVar, NoReturn

import numpy as np
import torch

from tiga.compiler.ir import Node
from tiga.compiler.ops import views
from tiga.dtypes import CPU, Array, Device, as_device, as_dtype
from tiga.interop.paged.elements import (
    Elements,
    Storage,
    compute,
    copied,
    held,
    read,
    without_repeats,
)
from tiga.paging.execution.records import value_of
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.rows import RowSource
from tiga.tensors import values
from tiga.tensors.tensor import Tensor
from tiga.torch_tools import uncompiled


class PagedTensor(torch.Tensor):
    """Its elements may be on disk, or not computed yet. `Tensor.as_torch` makes one."""

    elements: Elements
    run_function: ClassVar[Callable[..., Any]]  # both are set by the package
    run_operator: ClassVar[Callable[..., Any]]

    @classmethod
    def of(
        cls, node: Node, device: torch.device | None = None, scope: ExecutionScope | None = None
    ) -> PagedTensor:
        """A tensor of its own, without history. Its small results will be on `device`."""
        dtype = getattr(torch, as_dtype(node.dtype).name)
        layout = torch.empty(node.shape, dtype=dtype, device="meta")
        device = device or torch.device(str(node.device or CPU) if _has_gpu(node) else "cpu")
        return cls.over(Elements(Storage(held(node), scope)), layout, device)

    @classmethod
    def over(cls, elements: Elements, layout: torch.Tensor, device: torch.device) -> PagedTensor:
        """With the strides of `layout`, by which Torch decides what is a view and what a copy."""
        tensor: PagedTensor = cls._make_wrapper_subclass(
            cls,
            layout.shape,
            layout.stride(),
            layout.storage_offset(),
            dtype=layout.dtype,
            device=device,
        )
        tensor.elements = elements
        return tensor

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not all(issubclass(each, cls) or each in _ORDINARY for each in types):
            return NotImplemented
        return uncompiled(cls.run_function)(function, types, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, operator: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return uncompiled(cls.run_operator)(operator, args, kwargs or {})

    def as_tiga(self, requires_grad: bool = False) -> Tensor:
        """Its present value, still lazy."""
        node = self.elements.node
        if requires_grad:
            node = Node(views.alias, (node,), node.shape, node.dtype, requires_grad=True)
        with scope_for([self]).activated():
            return Tensor(node)

    def as_source(self) -> RowSource:
        """Its present value, computed now."""
        compute([node := self.as_tiga().node])
        source: RowSource = value_of(node)
        return source

    def whole(self) -> torch.Tensor:
        """An ordinary copy without history, which belongs to the caller and to no budget."""
        with torch._C.DisableTorchFunctionSubclass():
            return read(self.as_tiga().node, as_device(str(self.device)))

    def numpy(self, *, force: bool = False) -> Array:
        """A copy."""
        if self.requires_grad and torch.is_grad_enabled() and not force:
            raise RuntimeError(
                "Can't call numpy() on Tensor that requires grad. Use tensor.detach().numpy()"
            )
        return self.whole().numpy(force=force)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a paged tensor cannot become a NumPy array without a copy")
        return np.asarray(self.numpy(), dtype)

    def tolist(self) -> Any:
        return self.whole().tolist()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        """It computes nothing."""
        device = "" if self.is_cpu else f", device='{self.device}'"
        history = f", grad_fn=<{type(self.grad_fn).__name__}>" if self.grad_fn else ""
        gradient = history or ", requires_grad=True" * self.requires_grad
        state = values.describe(self.elements.storage.value.node)
        return (
            f"PagedTensor(shape={tuple(self.shape)}, dtype={self.dtype}{device}, {state}{gradient})"
        )

    def __format__(self, spec: str) -> str:
        return format(repr(self) if self.ndim else self.item(), spec)

    def __reduce_ex__(self, protocol: Any) -> Any:
        """As an ordinary tensor, so that a checkpoint opens without Tiga."""
        return self.whole().requires_grad_(self.requires_grad).__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def __deepcopy__(self, memo: dict[int, Any]) -> torch.Tensor:
        if not self.is_leaf:
            raise RuntimeError("only a tensor without history can be deep-copied; detach() it")
        copy = self.detach().clone().requires_grad_(self.requires_grad)
        is_parameter = isinstance(self, torch.nn.Parameter)
        return torch.nn.Parameter(copy, self.requires_grad) if is_parameter else copy

    def share_memory_(self) -> NoReturn:
        """Torch's own would copy from a null pointer."""
        raise TypeError(
            "a paged tensor has no memory to share; leave out share_memory_(), and let each "
            "process open the file itself"
        )

    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any:
        raise BufferError("a paged tensor has no memory to share; pass its whole()")


_ORDINARY = torch.Tensor, torch.nn.Parameter


def _has_gpu(node: Node) -> bool:
    return node.device not in (None, CPU) and torch.cuda.is_available()


def scope_for(tensors: Iterable[PagedTensor]) -> ExecutionScope:
    """The current scope. Outside `tg.execution`, what was computed in one keeps to its budget."""
    scopes = (current_scope(), *(x.elements.storage.scope for x in tensors))
    return next((scope for scope in scopes if scope and scope.explicit), current_scope())


def device_of(tensors: Iterable[PagedTensor]) -> Device:
    """Where an operation on them is computed."""
    devices = (x.elements.storage.value.device for x in tensors)
    return next((device for device in devices if device is not CPU), CPU)


def node_of(tensor: torch.Tensor, device: Device = CPU) -> Node:
    """The present value of any tensor. One that is expanded is a `broadcast` node."""
    if not isinstance(tensor, PagedTensor):
        return copied(tensor, device)
    node = tensor.elements.node
    if node.size and node.op is not views.broadcast:
        node = views.broadcast(without_repeats(node, tensor.stride()), node.shape)
    is_elsewhere = device is not CPU and node.device not in (None, device)
    return views.transfer(node, device) if is_elsewhere else node


def paged_like(tensor: torch.Tensor, others: Sequence[PagedTensor]) -> PagedTensor:
    """A paged copy of an ordinary tensor, to be used with `others`. An expanded one stays so."""
    node = copied(tensor, device_of(others))
    return PagedTensor.of(node, others[0].device, current_scope())
