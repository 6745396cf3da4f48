"""One of Torch's operators on paged tensors, below autograd.

It is, in this order of preference, a view, a function of Tiga values, a formula in other
operators, or Torch's own kernel on whole copies.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch._decomp import decomposition_table

from tiga import nests
from tiga.compiler.ir import Node
from tiga.compiler.ops.elementwise import cast, default_float
from tiga.dtypes import DTYPES, as_device, as_dtype
from tiga.interop.calling import UnsupportedFormError, apply, names
from tiga.interop.paged import aliases
from tiga.interop.paged.elements import budget, in_engine, is_small, read
from tiga.interop.paged.formulas import FORMULAS
from tiga.interop.paged.operators import OPERATORS
from tiga.interop.paged.tensor import PagedTensor, device_of, node_of, paged_like, scope_for
from tiga.interop.torch_functions import FUNCTIONS, call
from tiga.storage import shares
from tiga.storage.budgets import format_bytes
from tiga.storage.memory.scope import current_scope
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import active_trace

Args = Sequence[Any]
Options = Mapping[str, Any]

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_ABOUT_MEMORY = names("device layout memory_format non_blocking pin_memory implicit")
# Besides those of element-wise and backward operators. Others may index or loop over all rows.
_DECOMPOSED = names(
    """addmv aminmax baddbmm binary_cross_entropy binary_cross_entropy_with_logits count_nonzero
    dist huber_loss log_sigmoid_forward mse_loss nansum rsub smooth_l1_loss soft_margin_loss
    std_mean var_mean _prelu_kernel _safe_softmax"""
)
_decomposing: ContextVar[frozenset[Any]] = ContextVar("decomposing", default=frozenset())


def run(operator: Any, args: Args, kwargs: Options) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        given = nests.leaves((args, kwargs), PagedTensor)
        with scope_for(given).activated(), _as_in_torch():
            return _Call(operator, args, kwargs, given).result()


@contextmanager
def _as_in_torch() -> Iterator[None]:
    """With Torch's default dtype, and on whole values even inside a traced function."""
    floats = default_float.set(as_dtype(torch.get_default_dtype()).dtype)
    trace = active_trace.set(None)
    try:
        yield
    finally:
        active_trace.reset(trace)
        default_float.reset(floats)


class _Call:
    def __init__(
        self, operator: Any, args: Args, kwargs: Options, given: list[PagedTensor]
    ) -> None:
        self.operator, self.args, self.kwargs, self.given = operator, args, kwargs, given
        self.name: str = operator.overloadpacket.__name__
        self.device: torch.device = kwargs.get("device") or given[0].device
        schema = operator._schema.arguments
        values = dict(zip((each.name for each in schema), args, strict=False)) | dict(kwargs)
        written = [each.name for each in schema if each.alias_info and each.alias_info.is_write]
        if self.name == "native_batch_norm":  # its schema does not say so
            written = ["running_mean", "running_var"]
        self.written = nests.leaves([values.get(key) for key in written], torch.Tensor)

    def result(self) -> Any:
        operator, args, kwargs = self.operator, self.args, self.kwargs
        if operator.namespace == "prims":  # what some of Torch's formulas are written in
            return operator.impl_aten(*args, **kwargs)
        if torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), _COMPOSITE):
            # Autograd has already taken these apart, except where it is off altogether.
            return operator._op_dk(_COMPOSITE, *args, **kwargs)
        if operator.namespace == "aten":
            if aliases.is_view(operator):
                return aliases.view(operator, args, kwargs)
            if torch.Tag.inplace_view in operator.tags:
                return aliases.become_view(operator, args, kwargs)
            if self._has_tigas_types() and (result := self._lazily()) is not NotImplemented:
                return result
        return self._in_torch()

    def _lazily(self) -> Any:
        for way in (self._by_formula, self._by_function, self._by_decomposition):
            try:
                if (result := way()) is not NotImplemented:
                    return result
            except UnsupportedFormError:
                pass
            except (IndexError, TypeError, ValueError):
                # Torch has rules of its own for tensors without axes or elements.
                is_odd = any(not x.ndim or not x.numel() for x in self.given)
                if not (is_odd and is_small(sum(x.nbytes for x in self.given))):
                    raise
                break
        return NotImplemented

    def _has_tigas_types(self) -> bool:
        leaves = nests.leaves((self.args, self.kwargs))
        is_dense = all(x.layout is torch.strided for x in leaves if isinstance(x, torch.Tensor))
        dtypes = (
            getattr(x, "dtype", x) for x in leaves if isinstance(x, torch.Tensor | torch.dtype)
        )
        return is_dense and self.device.type != "meta" and all(map(_is_tigas, dtypes))

    def _by_function(self) -> Any:
        name = self.name.strip("_") if self.name.startswith("__") else self.name.removesuffix("_")
        name = self.name if self.name in OPERATORS else name.removeprefix("special_")
        if (name not in OPERATORS and name not in FUNCTIONS) or len(self.written) > 1:
            return NotImplemented
        if self.kwargs.get("generator"):  # Tiga's numbers come from the default one
            return NotImplemented
        place = device_of(self.given)
        options = {
            key: x
            for key, x in self.kwargs.items()
            if key not in _ABOUT_MEMORY and key != "out" and x is not None
        }
        args, options = nests.mapped(
            lambda x: Tensor(node_of(x, place)), (self.args, options), torch.Tensor
        )
        with in_engine():
            if name in OPERATORS:
                result = apply(name, OPERATORS[name], args, options)
            else:
                result = call(name, args, options)
        if self.written:
            return self._store(self.written[0], result.node)
        return self._paged(result)

    def _paged(self, result: Any) -> Any:
        if isinstance(result, Tensor):
            node = result.node
            if self.device != self.given[0].device:
                node = aliases.moved(node, as_device(str(self.device)))
            return PagedTensor.of(node, self.device, current_scope())
        return tuple(map(self._paged, result)) if isinstance(result, tuple | list) else result

    def _store(self, target: torch.Tensor, node: Node) -> torch.Tensor:
        dtype = as_dtype(target.dtype).dtype
        if not torch.can_cast(getattr(torch, as_dtype(node.dtype).name), target.dtype):
            raise RuntimeError(f"{self.name} gives {node.dtype}, which cannot be cast to {dtype}")
        if not isinstance(target, PagedTensor):
            values = read(node, as_device(str(target.device)))
            return (target.resize_(node.shape) if "out" in self.kwargs else target).copy_(values)
        if node.shape != tuple(target.shape):
            raise RuntimeError(
                f"{self.name} gives shape {node.shape}, which does not match {tuple(target.shape)}"
            )
        target.elements.write(cast(node, dtype))
        return target

    def _by_formula(self) -> Any:
        return self._on_paged(FORMULAS[self.name]) if self.name in FORMULAS else NotImplemented

    def _by_decomposition(self) -> Any:
        operator, name = self.operator, self.name
        is_safe = name in _DECOMPOSED or "backward" in name or torch.Tag.pointwise in operator.tags
        if not is_safe or operator not in decomposition_table or operator in _decomposing.get():
            return NotImplemented
        token = _decomposing.set(_decomposing.get() | {operator})
        try:
            return self._on_paged(decomposition_table[operator])
        finally:
            _decomposing.reset(token)

    def _on_paged(self, formula: Any) -> Any:
        """All that it reads is paged, or a step on ordinary tensors alone might be a large one."""

        def paged(x: torch.Tensor) -> torch.Tensor:
            is_kept = isinstance(x, PagedTensor) or any(x is each for each in self.written)
            return x if is_kept else paged_like(x, self.given)

        args, kwargs = nests.mapped(paged, (self.args, self.kwargs), torch.Tensor)
        return formula(*args, **kwargs)

    def _in_torch(self) -> Any:
        given = {id(x): x for x in self.given}
        nbytes = sum(x.nbytes for x in given.values())
        if nbytes > shares.WHOLE_ARGUMENTS(budget()) and not is_small(nbytes):
            raise MemoryError(
                f"Tiga cannot page Torch's {self.name}, and its arguments, of "
                f"{format_bytes(nbytes)}, leave it no room in the budget of "
                f"{format_bytes(budget())}. Raise the budget, or apply it to fewer rows"
            )
        wholes = {key: x.whole() for key, x in given.items()}
        with current_scope().memory.reserve(0 if is_small(nbytes) else 2 * nbytes, self.name):
            args, kwargs = nests.mapped(
                lambda x: wholes[id(x)], (self.args, self.kwargs), PagedTensor
            )
            result = self.operator(*args, **kwargs)
        originals = {id(wholes.get(id(x), x)): x for x in self.written}
        for x in self.written:
            if isinstance(x, PagedTensor):
                self._store(x, node_of(wholes[id(x)], device_of(self.given)))
        return nests.mapped(
            lambda x: originals[id(x)] if id(x) in originals else self._from_torch(x),
            result,
            torch.Tensor,
        )

    def _from_torch(self, result: torch.Tensor) -> torch.Tensor:
        if result.layout is not torch.strided or result.is_meta or not _is_tigas(result.dtype):
            return result
        paged = paged_like(result, self.given)
        if self.operator.is_view:
            paged.elements.storage.read_only_because = f"{self.name} of a paged tensor is a copy"
        return paged


def _is_tigas(dtype: object) -> bool:
    return str(dtype).removeprefix("torch.") in DTYPES
