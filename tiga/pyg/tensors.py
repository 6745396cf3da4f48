"""The Torch tensors without elements that PyG's code is given in place of its own."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, ClassVar, Self

import torch

from tiga.compiler.ir import Node
from tiga.interop.calling import names
from tiga.interop.traced import TracedTensor
from tiga.pyg.edges import Edges

running_layer: ContextVar[torch.nn.Module | None] = ContextVar("running_layer", default=None)

Tag = tuple[Any, ...]
"""What is known of a tensor's elements: a word, and its details."""


class RefusalError(TypeError):
    """Something cannot run exactly."""


def refusal(cause: str) -> RefusalError:
    """With the name of the layer that tried it."""
    layer = running_layer.get()
    return RefusalError(
        cause if layer is None else f"Tiga cannot run {type(layer).__name__}: {cause}"
    )


class Symbolic(torch.Tensor):
    """PyG asks `isinstance(x, Tensor)`, and silently skips steps for anything else."""

    dispatch: ClassVar[Callable[..., Any]]  # set by the module that has the rules
    tag: Tag = ("",)

    @classmethod
    def _blank(
        cls,
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        requires_grad: bool = False,
    ) -> Self:
        return torch.Tensor._make_wrapper_subclass(
            cls, shape, dtype=dtype, device=device, requires_grad=requires_grad
        )

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        return Symbolic.dispatch(function, args, kwargs or {})

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        raise refusal(f"{function} needs the elements of a tensor that has a row for each edge")


def _operator(name: str) -> Callable[[Symbolic, Any], Any]:
    """Torch's own operators turn a TypeError into NotImplemented, which would make `==` False."""

    def method(self: Symbolic, other: Any) -> Any:
        if other is None or isinstance(other, str):
            return NotImplemented
        return Symbolic.dispatch(getattr(torch.Tensor, name), (self, other), {})

    return method


for _name in names("eq ne lt le gt ge matmul rmatmul") | {
    form + each
    for form in ("", "r", "i")
    for each in names("add sub mul truediv floordiv mod pow and or xor")
}:
    setattr(Symbolic, f"__{_name}__", _operator(f"__{_name}__"))


class EdgeHandle(Symbolic):
    """Stands for an `edge_index`."""

    edges: Edges
    node_counts: tuple[int | None, int | None] | None = None  # those of PyG's `EdgeIndex`

    @classmethod
    def of(cls, edges: Edges, device: torch.device) -> EdgeHandle:
        handle = cls._blank((2, edges.count), torch.int64, device)
        handle.edges = edges
        return handle

    def __repr__(self) -> str:  # type: ignore[override]
        return f"EdgeHandle(num_edges={self.edges.count})"


class EdgeValue(Symbolic):
    """Has a row for each edge, as an expression that a kernel will compute where it is needed."""

    edges: Edges
    traced: TracedTensor
    _tagged: tuple[Tag, Node] | None = None

    @property
    def tag(self) -> Tag:
        """It lapses with a write, even one through a view."""
        tagged = self._tagged
        return tagged[0] if tagged and tagged[1] is self.traced.node else Symbolic.tag

    @tag.setter
    def tag(self, tag: Tag) -> None:
        self._tagged = tag, self.traced.node

    @classmethod
    def of(cls, edges: Edges, traced: TracedTensor, device: torch.device) -> EdgeValue:
        node = traced.node
        shape, dtype = (edges.count, *node.shape[1:]), getattr(torch, node.dtype.name)
        value = cls._blank(shape, dtype, device, node.requires_grad)
        value.edges, value.traced = edges, traced
        if node.requires_grad:
            with torch._C.DisableTorchFunction():
                value.register_hook(_refuse_foreign_gradient)  # type: ignore[no-untyped-call]
        return value

    @property
    def end(self) -> int | None:
        """The row of `edge_index` that this is, perhaps repeated along further axes."""
        return self.tag[1] if self.tag[0] == "end" else None

    def check_history(self) -> None:
        """Gradients follow the expression, so a step that only Torch has recorded would be lost."""
        with torch._C.DisableTorchFunction():
            if self.grad_fn is not None:
                _refuse_foreign_gradient()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"EdgeValue(shape={tuple(self.shape)}, dtype={self.dtype})"


def _refuse_foreign_gradient(_: object = None) -> None:
    raise refusal(
        "a torch.autograd.Function, or a module's backward hook, was applied to values for each "
        "edge, and a kernel cannot call its backward; write it with Torch's functions"
    )


class Deferred(Symbolic):
    """A tensor that is made when something needs its elements, which a scatter often does not."""

    _make: Callable[[], torch.Tensor]
    _value: torch.Tensor | None = None

    @classmethod
    def of(
        cls,
        tag: Tag,
        make: Callable[[], torch.Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Deferred:
        deferred = cls._blank(shape, dtype, device)
        deferred.tag, deferred._make = tag, make
        return deferred

    def present(self) -> torch.Tensor:
        """What it has become, which may be deferred too."""
        if self._value is None:
            return self
        return self._value.present() if isinstance(self._value, Deferred) else self._value

    def made(self) -> torch.Tensor:
        value = self.present()
        return value.become(value._make()) if isinstance(value, Deferred) else value

    def become(self, value: torch.Tensor) -> torch.Tensor:
        self._value, self.tag = value, Symbolic.tag
        del self._make
        return value


def tag_of(value: object) -> Tag:
    return value.tag if isinstance(value, Symbolic) else Symbolic.tag
