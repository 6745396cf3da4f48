"""Tensors over borrowed memory, which follow it: each expression starts from a snapshot."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from tiga.borrowed import ChangedError, checker, is_lent, lend_torch, snapshot
from tiga.compiler.ir import Node
from tiga.compiler.ops import indexing
from tiga.dtypes import CPU, Array
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record, value_of
from tiga.storage.rows import RowSource
from tiga.tensors.operands import source_leaf
from tiga.tensors.selection import check_known_index
from tiga.tensors.tensor import Tensor, as_node, wrap
from tiga.tensors.tracing import active_trace
from tiga.tensors.values import copy_out

if TYPE_CHECKING:
    import torch

_FEW_ROWS = 1 << 17


def _following(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """As in NumPy and Torch, a view follows too. Its snapshots hash only what it shows."""

    def view(self: Borrowed, *args: Any) -> Tensor:
        if not self._is_plain() or any(isinstance(x, Tensor) for x in args):
            return method(self, *args)
        node = method(Tensor(source_leaf(self._memory)), *args).node
        realize([node])
        return Borrowed(value_of(node))

    return view


class Borrowed(Tensor):
    """The elements that `memory` has at the time of each use."""

    def __init__(self, memory: RowSource, requires_grad: bool = False) -> None:
        super().__init__(source_leaf(memory, requires_grad))
        self._memory = memory
        self._check: Callable[[], None] | None = None  # of the snapshot in use

    @property
    def latest(self) -> Node:
        """The leaf of the last use, which may be out of date."""
        return self._node

    @property
    def node(self) -> Node:
        last = self.latest
        if self._check is not None:
            try:
                self._check()
                return last
            except ChangedError:
                pass
        source = snapshot(self._memory)
        if self._check is not None:
            self._replace_leaf(source)
        elif value_of(last) is self._memory:
            record(last).value = source
        self._check = checker(source)
        return self._node

    def _replace_leaf(self, source: RowSource) -> None:
        last = self._node
        is_same = last.requires_grad and (last.shape, last.dtype) == (source.shape, source.dtype)
        origin = (last.origin or last) if is_same else None
        self._node = source_leaf(source, last.requires_grad, origin=origin)
        its = record(self._node)
        its.scope, its.tensor = record(last).scope, weakref.ref(self)

    def _is_plain(self) -> bool:
        """Whether its memory can stand for it: it has no gradient, and was not moved away."""
        return is_lent(value_of(self.latest)) and not self.requires_grad and not active_trace.get()

    reshape, permute = _following(Tensor.reshape), _following(Tensor.permute)
    __getitem__ = _following(Tensor.__getitem__)

    def to_numpy(self) -> Array:
        """Nothing is deferred, so it needs no snapshot."""
        return copy_out(source_leaf(self._memory)) if self._is_plain() else super().to_numpy()

    def gather(self, index: Tensor) -> Tensor:
        """A few rows of a large array must not cost a fingerprint of all."""
        rows = as_node(index)
        is_known = rows.ndim == 1 and rows.dtype.kind == "i" and has_value(rows)
        is_few = self.ndim and rows.size <= min(self.shape[0] // 8, _FEW_ROWS)
        if not (is_known and is_few and self.device is CPU and self._is_plain()):
            return super().gather(index)
        check_known_index(rows, self.shape[0], f"gather from a {self.latest}")
        return wrap(
            indexing.gather(source_leaf(snapshot(self._memory, value_of(rows).whole())), rows)
        )


Tensor._following = Borrowed


class FromTorch(Borrowed):
    """It also follows its tensor to other memory, as after `set_()` or an assignment to `.data`."""

    def __init__(self, tensor: torch.Tensor, requires_grad: bool) -> None:
        super().__init__(lend_torch(tensor), requires_grad)
        self._alias = tensor.detach()
        self._tensor = tensor if tensor.grad_fn is None else self._alias  # to keep no history alive

    @property
    def latest(self) -> Node:
        tensor, alias = self._tensor, self._alias
        now = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype
        is_copied = tensor.is_conj() or tensor.is_neg()
        if is_copied or now != (alias.data_ptr(), alias.shape, alias.stride(), alias.dtype):
            self._memory, self._alias, self._check = lend_torch(tensor), tensor.detach(), None
            self._replace_leaf(self._memory)
        return self._node

    def to_torch(self, *, copy: bool = False) -> torch.Tensor:
        is_shared = not copy and is_lent(value_of(self.latest))
        return self._alias.detach() if is_shared else super().to_torch(copy=copy)
