"""`Tensor`: a value that is computed when it is looked at, in memory or on disk."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from tiga import nests
from tiga.borrowed import lend_numpy, snapshot
from tiga.compiler.autodiff import CheckpointPlan
from tiga.compiler.ir import Node
from tiga.compiler.ops import elementwise as ew
from tiga.compiler.ops import indexing, reductions, statistics, views
from tiga.compiler.ops.elementwise import Operand
from tiga.dtypes import CPU, Array, Device, DType, Shape, as_dtype
from tiga.extras import require
from tiga.paging.execution.records import record
from tiga.storage.device.accelerator import usable_device
from tiga.storage.files.io import StrPath
from tiga.storage.memory.scope import current_scope
from tiga.tensors import reports, values
from tiga.tensors.operands import (
    integers,
    is_torch,
    source_leaf,
    torch_inputs,
    torch_inputs_of,
    under_grad_mode,
)
from tiga.tensors.prepared import AsTensor, prepare
from tiga.tensors.selection import check_known_index, select, top_k, traced_gather
from tiga.tensors.tracing import UntraceableError, active_trace

if TYPE_CHECKING:
    import torch

Axes = int | Sequence[int] | None

unfinished: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""The live tensors that were made from others. A write in place looks for its readers here."""


class TopK(NamedTuple):
    values: Tensor
    indices: Tensor


def _binary(op: Callable[[Operand, Operand], Node], swap: bool = False) -> Callable[..., Tensor]:
    def method(self: Tensor, other: object) -> Tensor:
        if not isinstance(other, Tensor) and (not is_operand(other) or _is_for_torch(self, other)):
            return NotImplemented  # type: ignore[no-any-return]
        return wrap(op(as_operand(other), self.node) if swap else op(self.node, as_operand(other)))

    return method


def _is_for_torch(value: Tensor, other: object) -> bool:
    """Whether Torch should compute on the two, so that both keep their Torch gradients."""
    return is_torch(other) and not active_trace.get() and bool(torch_inputs_of([value.node]))


def _unary(op: Callable[[Node], Node]) -> Callable[[Tensor], Tensor]:
    return lambda self: wrap(op(self.node))


def _matmul(a: Operand, b: Operand) -> Node:
    if not isinstance(a, Node) or not isinstance(b, Node):
        raise TypeError(f"matmul needs two matrices, not {a!r} and {b!r}")
    is_plain = a.ndim == b.ndim == 2 and not b.traced
    return (
        reductions.matmul(a, b) if is_plain or not active_trace.get() else reductions.contract(a, b)
    )


def _logical(op: ew.Elementwise) -> Callable[..., Node]:
    def checked(*operands: Operand) -> Node:
        if ew.common_dtype(operands) != ew.BOOL:
            raise TypeError(
                f"&, |, ^ and ~ need bool operands, not {' and '.join(map(repr, operands))}"
            )
        return op(*operands)

    return checked


class Tensor:
    """An immutable array. Operations build an expression; observing a value computes it."""

    version = 0
    of_formula: tuple[Tensor, Callable[[Node, Any], Node], Any] | None = None
    """For a view of a formula: how to take it again, should a write give the formula memory."""
    checkpoint_plan: CheckpointPlan | None = None
    _following: ClassVar[AsTensor]  # set by the subclass for borrowed memory
    _protocols: ClassVar[Any]  # set by the layer that knows Torch's and NumPy's functions

    def __init__(self, node: Node) -> None:
        self._node = node
        if node.traced:  # it is only ever translated
            return
        its = record(node)
        its.scope = its.scope or current_scope()
        if its.tensor is None or its.tensor() is None:
            its.tensor = weakref.ref(self)
        if node.args:
            unfinished[id(self)] = self

    @property
    def node(self) -> Node:
        """The value in the IR."""
        return self._node

    @property
    def shape(self) -> Shape:
        return self._node.shape

    @property
    def ndim(self) -> int:
        return self._node.ndim

    @property
    def nbytes(self) -> int:
        return self._node.nbytes

    @property
    def dtype(self) -> DType:
        return as_dtype(self._node.dtype)

    @property
    def device(self) -> Device:
        return self._node.device or CPU

    @property
    def requires_grad(self) -> bool:
        return self._node.requires_grad

    def __repr__(self) -> str:
        device = "" if self._node.device in (None, CPU) else f", device={self._node.device}"
        gradient = ", requires_grad=True" * self.requires_grad
        state = values.describe(self._node)
        return f"Tensor(shape={self.shape}, dtype={self._node.dtype}{device}, {state}{gradient})"

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a tensor without axes has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __bool__(self) -> bool:
        raise UntraceableError(
            "a Tensor has no truth value, since it is computed later; use tg.where, or .item()"
        )

    def __hash__(self) -> int:
        return id(self)

    # Views.

    def _view(self, take: Callable[[Node, Any], Node], how: Any) -> Tensor:
        view = wrap(take(node := self.node, how))
        is_formula = self.of_formula or node.op in (views.constant, views.positions)
        if is_formula and not active_trace.get():
            view.of_formula, unfinished[id(view)] = (self, take, how), view
        return view

    def reshape(self, *shape: int | Sequence[int]) -> Tensor:
        """The same elements in C order. One length may be -1."""
        return self._view(views.reshape, integers(shape))

    def permute(self, *axes: int | Sequence[int]) -> Tensor:
        """A view with the axes in this order."""
        return self._view(views.permute, integers(axes))

    def transpose(self, dim0: int, dim1: int) -> Tensor:
        """A view with two axes exchanged."""
        a, b = (normalize_axis_index(dim, self.ndim) for dim in (dim0, dim1))
        return self.permute([{a: b, b: a}.get(axis, axis) for axis in range(self.ndim)])

    @property
    def T(self) -> Tensor:
        """A view with all the axes reversed."""
        return self.permute(range(self.ndim)[::-1])

    def squeeze(self, dim: int | None = None) -> Tensor:
        """Without the axes of length 1, or only without axis `dim`, which must have length 1."""
        axes = [axis for axis in self._axes(dim) if self.shape[axis] == 1]
        if dim is not None and not axes:
            raise ValueError(f"cannot squeeze axis {dim} of a {self.node}: its length is not 1")
        return self.reshape(reductions.without_axes(self.shape, axes))

    def unsqueeze(self, dim: int) -> Tensor:
        """With a new axis of length 1 at `dim`."""
        axis = normalize_axis_index(dim, self.ndim + 1)
        return self.reshape(*self.shape[:axis], 1, *self.shape[axis:])

    def broadcast_to(self, shape: Sequence[int]) -> Tensor:
        return self._view(views.broadcast, integers([shape]))

    def expand(self, *shape: int | Sequence[int]) -> Tensor:
        """`broadcast_to`, where -1 keeps a length."""
        lengths = integers(shape)
        mine = (-1,) * (len(lengths) - self.ndim) + self.shape
        return self.broadcast_to([m if n == -1 else n for n, m in zip(lengths, mine, strict=False)])

    def __getitem__(self, key: Any) -> Tensor:
        if not isinstance(key, Tensor):
            return self._view(select, key)
        return self.gather(key) if key.ndim else self.gather(key.reshape(1)).squeeze(0)

    # Arithmetic.

    __add__, __radd__ = _binary(ew.add), _binary(ew.add, swap=True)
    __sub__, __rsub__ = _binary(ew.sub), _binary(ew.sub, swap=True)
    __mul__, __rmul__ = _binary(ew.mul), _binary(ew.mul, swap=True)
    __truediv__, __rtruediv__ = _binary(ew.div), _binary(ew.div, swap=True)
    __pow__, __rpow__ = _binary(ew.power), _binary(ew.power, swap=True)
    __matmul__, __rmatmul__ = _binary(_matmul), _binary(_matmul, swap=True)
    __lt__, __gt__ = _binary(ew.lt), _binary(ew.lt, swap=True)
    __le__, __ge__ = _binary(ew.le), _binary(ew.le, swap=True)
    __eq__, __ne__ = _binary(ew.eq), _binary(ew.ne)  # type: ignore[assignment]
    __and__ = __rand__ = _binary(_logical(ew.minimum))
    __or__ = __ror__ = _binary(_logical(ew.maximum))
    __xor__ = __rxor__ = _binary(_logical(ew.ne))
    __invert__ = _unary(lambda x: _logical(ew.eq)(x, False))
    __neg__ = _unary(ew.neg)
    __abs__ = abs = _unary(ew.abs_)
    exp, log, sqrt = _unary(ew.exp), _unary(ew.log), _unary(ew.sqrt)
    sin, cos, tanh = _unary(ew.sin), _unary(ew.cos), _unary(ew.tanh)
    sigmoid, relu, conj = _unary(ew.sigmoid), _unary(ew.relu), _unary(ew.conj)

    def astype(self, dtype: DType) -> Tensor:
        return wrap(ew.cast(self.node, as_dtype(dtype).dtype))

    def matmul(self, other: Tensor) -> Tensor:
        """The product of two matrices, as `@`."""
        return wrap(_matmul(self.node, as_operand(other)))

    # Reductions and scans.

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """Over one axis, several, or by default all."""
        return self._reduce(reductions.sum_, axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        return self._reduce(statistics.mean, axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The largest along `axis`. Ties share the gradient equally."""
        return self._reduce(reductions.max_, axis, keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> Tensor:
        """The smallest along `axis`. Ties share the gradient equally."""
        return self._reduce(reductions.min_, axis, keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        """The first position of the maximum; in the flattened value if `axis` is None."""
        if axis is None:
            return self.reshape(self.node.size).argmax(0).reshape((1,) * self.ndim * keepdims)
        return self._reduce(
            lambda x, a: reductions.first_position(x, reductions.max_, a[0]),
            operator.index(axis),
            keepdims,
        )

    def cumsum(self, dim: int, *, reverse: bool = False) -> Tensor:
        """Running sums along `dim` that include each element; from the end if `reverse`."""
        return wrap(reductions.cumsum(self.node, dim, bool(reverse)))

    def topk(self, k: int, *, axis: int = -1, largest: bool = True) -> TopK:
        """The `k` largest or smallest along `axis`, best first; ties go to the lower index."""
        return TopK(*map(wrap, top_k(self.node, integers([k])[0], axis, bool(largest))))

    def _axes(self, axis: Axes) -> Shape:
        return (
            tuple(range(self.ndim))
            if axis is None
            else normalize_axis_tuple(integers([axis]), self.ndim)
        )

    def _reduce(self, op: Callable[[Node, Shape], Node], axis: Axes, keepdims: bool) -> Tensor:
        axes = self._axes(axis)
        node = op(self.node, axes)
        return wrap(
            node if keepdims else views.reshape(node, reductions.without_axes(node.shape, axes))
        )

    # Rows by index.

    def gather(self, index: Tensor) -> Tensor:
        """The rows that `index` names."""
        if (chosen := as_node(index)).traced:
            return wrap(traced_gather(self.node, chosen))
        node = indexing.gather(self.node, chosen)
        check_known_index(node.args[1], self.shape[0], f"gather from a {self.node}")
        return wrap(node)

    def segment_sum(self, index: Tensor, num_segments: int) -> Tensor:
        """Row `s` of the result is the sum of the rows whose `index` is `s`."""
        return self._segment(indexing.segment_sum, index, num_segments)

    def segment_max(self, index: Tensor, num_segments: int) -> Tensor:
        """As `segment_sum`, with the maximum. An empty one gives -inf, or the least integer."""
        return self._segment(indexing.segment_max, index, num_segments)

    def segment_min(self, index: Tensor, num_segments: int) -> Tensor:
        """As `segment_sum`, with the minimum. An empty one gives inf, or the largest integer."""
        return self._segment(indexing.segment_min, index, num_segments)

    def _segment(self, op: indexing.Segment, index: Tensor, count: int) -> Tensor:
        if isinstance(count, bool) or not isinstance(count, int | np.integer) or count < 0:
            raise ValueError(f"num_segments must be an integer of at least 0, not {count!r}")
        node = op(self.node, as_node(index), int(count))
        check_known_index(as_node(index), int(count), f"{op.name} of a {self.node}")
        return wrap(node)

    # Autograd.

    def checkpoint(self) -> Tensor:
        """The same value, which a backward pass reads from memory whatever its policy."""
        return wrap(views.checkpoint(self.node))

    def detach(self) -> Tensor:
        """The same value, as a constant to gradients."""
        return wrap(views.detach(self.node))

    # Observing.

    def realize(self) -> Tensor:
        """Compute the value now, and keep it."""
        values.hold(self.node)
        return self

    def to_numpy(self) -> Array:
        """A copy, which belongs to the caller and to no budget."""
        return values.copy_out(self.node)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        if copy is False:
            raise ValueError("a Tensor cannot become a NumPy array without a copy")
        return np.asarray(self.to_numpy(), dtype)

    def tolist(self) -> Any:
        """Nested Python lists, or a number if there are no axes."""
        return self.to_numpy().tolist()

    def item(self) -> Any:
        if self.node.size != 1:
            raise UntraceableError(f"item() needs a single element, and this is a {self.node}")
        return self.to_numpy().item()

    def __float__(self) -> float:
        return float(self.item())

    def __int__(self) -> int:
        return int(self.item())

    def to_torch(self, *, copy: bool = False) -> torch.Tensor:
        """Shares memory only if Torch owns it. Gradients reach the Torch inputs of a program."""
        require("torch", "to_torch")
        if not copy:
            raise RuntimeError("Torch does not own this tensor's memory; pass copy=True")
        if self.requires_grad and torch_inputs_of([self.node]):
            from tiga.tensors.torch_bridge import run

            return run([self.node], (), values.scope_of(self.node))[0]
        return values.copy_to_torch(self.node)

    def as_torch(self) -> torch.Tensor:
        """A paged Torch tensor of this value. Nothing is computed, and nothing is read."""
        require("torch", "as_torch")
        paged: torch.Tensor = self._protocols.as_torch(self.node)
        return paged

    def to(self, device: str | Device) -> Tensor:
        """The computed value on `device`: itself if it is there, else a differentiable copy."""
        target = usable_device(device)
        moved = self if target == self.device else wrap(views.transfer(self.node, target))
        return moved.realize()

    def cpu(self) -> Tensor:
        return self.to(CPU)

    @property
    def execution(self) -> dict[str, Any] | None:
        """What ran to compute this value, or None if nothing has."""
        return reports.execution(self.node, self.checkpoint_plan)

    def generated_code(self, kind: str | None = None) -> str | None:
        """`"gf_tensor"`, `"cpu_loop"` or `"c"` if that was produced; by default the last one."""
        return reports.generated_code(self.node, kind)

    def mlir(self, *, verify: bool = False) -> str:
        """The value's IR as MLIR text. `verify` parses and checks it, with the `mlir` extra."""
        return reports.mlir(self.node, verify)

    def prepare(self) -> Callable[[], Tensor]:
        """A function that computes this expression again into the same memory, without planning."""
        return prepare(self.node, Tensor._following)

    def expression(self) -> str:
        """The IR that is still to be computed, as text."""
        return reports.expression(self.node)

    # Tiers and files.

    @property
    def residency(self) -> dict[str, Any]:
        """Where the value is: `device`, `resident`, `backing`, `bytes` and `version`."""
        place = {"device": str(self.device), **values.residency(self.node)}
        return place | {"bytes": self.nbytes, "version": self.version}

    def spill(self) -> Tensor:
        """Move the value to a temporary file, from which the next look at it brings it back."""
        values.spill(self.node)
        return self

    def save(self, path: StrPath, *, overwrite: bool = False) -> Path:
        """Write `.npy` or `.zarr` by the suffix, or else a snapshot, a page at a time."""
        values.save(self.node, path, overwrite, self.version)
        return Path(path)

    def disk(self, *, name: str | None = None) -> Tensor:
        """`spill`, or with a `name` move the value to a snapshot that `tg.from_disk` opens."""
        if name is None:
            return self.spill()
        values.move_to_named_snapshot(self.node, name, self.version)
        return self

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickle, (values.portable(self.node), self.requires_grad, self.version)

    @classmethod
    def __torch_function__(
        cls, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if not active_trace.get() and torch_inputs:
            given = (args, kwargs or {})
            if torch_inputs_of([x.node for x in nests.leaves(given, Tensor)]):
                args, kwargs = nests.mapped(lambda x: x.to_torch(copy=True), given, Tensor)
                return function(*args, **kwargs)
        return cls._protocols.torch_function(function, args, kwargs or {})

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return self._protocols.array_function(function, args, kwargs)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> Any:
        return self._protocols.array_ufunc(ufunc, method, args, kwargs)


def _unpickle(source: Any, requires_grad: bool, version: int) -> Tensor:
    tensor = Tensor(source_leaf(source, requires_grad))
    tensor.version = version
    return tensor


def wrap(node: Node) -> Tensor:
    if (trace := active_trace.get()) is None:
        return Tensor(under_grad_mode(node))
    tensor: Tensor = (trace.as_tensor or trace.value_type)(node)
    return tensor


def is_operand(value: object) -> bool:
    kinds = Tensor, int, float, complex, np.generic, np.ndarray
    return isinstance(value, kinds) or is_torch(value)


def as_operand(value: object) -> Operand:
    """A node, or a Python scalar, which takes its dtype from the other operands."""
    if isinstance(value, Tensor):
        return value.node
    if is_torch(value) and (trace := active_trace.get()):
        return trace.capture(value)
    if isinstance(value, np.number | np.bool_):
        value = value.item()
    for kind in (bool, int, float, complex):
        if isinstance(value, kind):
            return kind(value)  # type: ignore[arg-type]
    if isinstance(value, np.ndarray):
        return source_leaf(snapshot(lend_numpy(value)))
    advice = "; tg.from_torch wraps it, without its history" if is_torch(value) else ""
    raise TypeError(f"expected a tg.Tensor or a number, not {type(value).__name__}{advice}")


def as_node(value: object) -> Node:
    if isinstance(operand := as_operand(value), Node):
        return operand
    return views.constant(operand, (), ew.common_dtype([operand]))
