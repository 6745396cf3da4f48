"""Reducers: how the messages of a row become one value."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

import numpy as np

from tiga.compiler.ops import reductions, views
from tiga.compiler.ops.functions import straight_through
from tiga.compiler.ops.reductions import Reduce
from tiga.compiler.ops.statistics import HEADROOM, is_finite
from tiga.dtypes import DType, as_dtype, category, float32, float64, int64
from tiga.messages.algebra import reducer_text
from tiga.tensors.creation import full
from tiga.tensors.functions import maximum, minimum, where
from tiga.tensors.tensor import Tensor, wrap


@dataclass(frozen=True, eq=False)
class ReducerCall:
    """The messages of one edge, on their way to `lift`."""

    reducer: Reducer
    messages: tuple[Any, ...]


class OnlineSoftmaxItem(ReducerCall):
    """The score and the value of one edge."""

    @property
    def score(self) -> Any:
        return self.messages[0]

    @property
    def value(self) -> Any:
        return self.messages[1]


class Reducer:
    """Subclass it and write `identity` and `combine`, and `lift` and `finalize` if needed.

    A state is a value or a tuple of values. Without `associative`, a row's edges are combined
    strictly from left to right. With it, blocks of edges are combined first, still in order.
    With `commutative` too, the planner may reorder them. Tiga takes these claims on trust.
    """

    associative: bool = False
    commutative: bool = False
    deterministic: bool = False
    _plain_parts: tuple[Reduce, ...] = ()
    _is_softmax: bool = False

    def __init__(self, *, deterministic: bool = False) -> None:
        if deterministic:
            self.deterministic = True

    @property
    def name(self) -> str:
        return type(self).__name__

    def identity(self) -> Any:
        """The state of a row without edges."""
        raise TypeError(f"the reducer {self.name} needs an identity() method")

    def lift(self, *messages: Any) -> Any:
        """The state of a row with just this edge."""
        return messages[0] if len(messages) == 1 else messages

    def combine(self, left: Any, right: Any) -> Any:
        """The state of the edges of `left` followed by those of `right`."""
        raise TypeError(f"the reducer {self.name} needs a combine(left, right) method")

    def finalize(self, state: Any) -> Any:
        """The row's result, from its last state."""
        return state

    def _for_kernels(self) -> Reducer:
        """The reducer that computes this one's results in floating point."""
        return self

    def __call__(self, *messages: Any) -> ReducerCall:
        """Return this from `edge` to pass several messages."""
        if not messages:
            raise TypeError(f"the reducer {self.name} needs at least one message")
        return ReducerCall(self, messages)

    def mlir(
        self, *, message_dtypes: Sequence[DType] | None = None, symbol: str | None = None
    ) -> str:
        """The four functions as a verified `gf.reducer`, for one float32 message by default."""
        dtypes = [float32] if message_dtypes is None else message_dtypes
        if isinstance(dtypes, str) or not isinstance(dtypes, Sequence):
            raise TypeError(f"message_dtypes is a sequence of dtypes, not {dtypes!r}")
        if not dtypes or (isinstance(self, PlainReducer) and len(dtypes) > 1):
            raise ValueError(f"the reducer {self.name} does not take {len(dtypes)} messages")
        if symbol is not None and not (isinstance(symbol, str) and symbol):
            raise ValueError(f"symbol must be a name, not {symbol!r}")
        return reducer_text(self, [as_dtype(each).dtype for each in dtypes], symbol or self.name)


class _BuiltIn(Reducer):
    """The kernels and gradients of these rely on their algebra, so it cannot be overridden."""

    def __init_subclass__(cls) -> None:
        overridden = sorted({"identity", "lift", "combine", "finalize"} & vars(cls).keys())
        if overridden and cls.__module__ != __name__:
            raise TypeError(
                f"{cls.__name__} overrides {overridden[0]}() of a built-in reducer; "
                "subclass tg.Reducer instead"
            )


class PlainReducer(_BuiltIn):
    """Each part of its state is a plain sum, minimum or maximum, so its gradient needs no scan."""

    associative = commutative = True
    parts: tuple[Reduce, ...]

    @property
    def _plain_parts(self) -> tuple[Reduce, ...]:  # type: ignore[override]
        return self.parts

    def identity(self) -> Any:
        values = tuple(reductions.identity_of(part.combine, float32.dtype) for part in self.parts)
        return values if len(values) > 1 else values[0]

    def combine(self, left: Any, right: Any) -> Any:
        functions = {"sum": lambda a, b: a + b, "max": maximum, "min": minimum}
        if len(self.parts) == 1:
            return functions[self.parts[0].name](left, right)
        return tuple(
            functions[p.name](a, b) for p, a, b in zip(self.parts, left, right, strict=True)
        )


def _one_for_each_row(message: Tensor) -> Tensor:
    return full(message.node.shape[:1], 1, dtype=int64)


def _along_features(x: Tensor, like: Tensor) -> Tensor:
    return wrap(views.extend(x.node, like.ndim))


def _number(value: Any, name: str) -> Any:
    if not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(f"{name} must be a number, not {value!r}")
    return value


class SumReducer(PlainReducer):
    """What `tg.sum` returns."""

    name = "sum"
    parts = (reductions.sum_,)

    def __init__(self, *, identity: float = 0, deterministic: bool = False) -> None:
        super().__init__(deterministic=deterministic)
        self.start = _number(identity, "identity")

    def lift(self, message: Tensor) -> Tensor:
        dtype = message.node.dtype  # a few edges would overflow a narrow integer
        return message.astype(int64) if dtype.itemsize < 4 and category(dtype) != "f" else message

    def finalize(self, state: Tensor) -> Tensor:
        return state + self.start if self.start else state


class MeanReducer(PlainReducer):
    """What `tg.mean` returns."""

    name = "mean"
    parts: tuple[Reduce, ...] = (reductions.sum_, reductions.sum_)

    def __init__(self, *, empty: float = math.nan, deterministic: bool = False) -> None:
        super().__init__(deterministic=deterministic)
        self.empty = _number(empty, "empty")

    def lift(self, message: Tensor) -> Any:
        is_whole = category(message.node.dtype) in "bi"
        return message.astype(float64) if is_whole else message, _one_for_each_row(message)

    def finalize(self, state: Any) -> Any:
        total, count = state[0], _along_features(state[1], state[0])
        return where(count == 0, self.empty, total / maximum(count, 1))

    def _for_kernels(self) -> Reducer:
        return _GuardedMean(empty=self.empty)


class _GuardedMean(MeanReducer):
    """It also sums the messages scaled down, for the rows whose plain sum overflows."""

    parts = (*MeanReducer.parts, reductions.sum_)

    def lift(self, message: Tensor) -> Any:
        value, one = super().lift(message)
        return value, one, value.detach() * HEADROOM

    def finalize(self, state: Any) -> Any:
        total, count, scaled = state
        plain, rescued = (super(_GuardedMean, self).finalize((x, count)) for x in (total, scaled))
        value = where(wrap(is_finite(total.node)), plain, rescued / HEADROOM)
        return wrap(straight_through(value.node, plain.node))


class _ExtremeReducer(PlainReducer):
    extreme: ClassVar[Reduce]

    def __init__(self, *, empty: float | None = None, deterministic: bool = False) -> None:
        super().__init__(deterministic=deterministic)
        self.empty = None if empty is None else _number(empty, "empty")
        self.parts = (self.extreme,) if empty is None else (self.extreme, reductions.sum_)

    def lift(self, message: Tensor) -> Any:
        if category(message.node.dtype) == "c":
            raise TypeError(f"complex messages have no {self.name}")
        return message if self.empty is None else (message, _one_for_each_row(message))

    def finalize(self, state: Any) -> Any:
        if self.empty is None:
            return state
        value, count = state
        empty: Any = self.empty
        if category(value.node.dtype) in "bi" and float(empty).is_integer():
            empty = full((), empty, dtype=value.dtype)  # so that integers stay exact
        return where(_along_features(count, value) == 0, empty, value)


class MinReducer(_ExtremeReducer):
    """What `tg.min` returns."""

    name = "min"
    extreme = reductions.min_


class MaxReducer(_ExtremeReducer):
    """What `tg.max` returns."""

    name = "max"
    extreme = reductions.max_


class ProductReducer(Reducer):
    """Its gradient multiplies prefixes by suffixes and never divides, so zeros are no problem."""

    name = "prod"
    associative = commutative = True

    def identity(self) -> int:
        return 1

    def combine(self, left: Any, right: Any) -> Any:
        return left * right


class OnlineSoftmaxReducer(_BuiltIn):
    """The state is the largest score so far, the sum of the weights, and the weighted mean.

    A weighted sum could overflow where the mean fits.
    """

    name = "online_softmax"
    associative = commutative = _is_softmax = True

    def __init__(
        self,
        *,
        accumulation_dtype: DType | None = None,
        deterministic: bool = False,
        block_prune_threshold: float | None = None,
    ) -> None:
        super().__init__(deterministic=deterministic)
        self.accumulation_dtype = accumulation_dtype and as_dtype(accumulation_dtype)
        if self.accumulation_dtype and category(self.accumulation_dtype.dtype) != "f":
            raise TypeError(f"accumulation_dtype must be a float type, not {accumulation_dtype}")
        threshold = block_prune_threshold
        if threshold is not None and (isinstance(threshold, bool) or not 0 < threshold <= 1):
            raise ValueError(f"block_prune_threshold must be in (0, 1] or None, not {threshold!r}")
        self.block_prune_threshold = threshold

    def __call__(self, score: Any, value: Any) -> OnlineSoftmaxItem:
        return OnlineSoftmaxItem(self, (score, value))

    def identity(self) -> Any:
        return -math.inf, 0.0, 0.0

    def lift(self, *messages: Tensor) -> Any:
        if len(messages) != 2:
            raise TypeError("with online_softmax, edge() returns self.reducer(score, value)")
        score, value = messages
        pairs = zip(score.node.shape, value.node.shape, strict=False)
        if score.ndim > value.ndim or any(heads not in (1, n) for heads, n in pairs):
            raise ValueError(
                "online_softmax takes a score (edges, *heads) and a value "
                f"(edges, *heads, *features), not {score.node.shape} and {value.node.shape}"
            )
        dtypes = [x.node.dtype for x in messages if category(x.node.dtype) in "fc"]
        dtype = as_dtype(
            np.result_type((self.accumulation_dtype or float32).dtype, np.float32, *dtypes)
        )
        if category(dtype.dtype) == "c":
            raise TypeError("online_softmax takes real scores and values")
        return score.astype(dtype), full(score.node.shape, 1, dtype=dtype), value.astype(dtype)

    def combine(self, left: Any, right: Any) -> Any:
        # The side with the larger maximum keeps its scale, so one exponential is enough.
        # A comparison that two choices shared would be stored as bytes, which do not vectorise.
        gap = right[0] - left[0]
        shrink = (-abs(gap)).exp()
        old, new = left[1] * where(gap > 0, shrink, 1), right[1] * where(gap > 0, 1, shrink)
        weights = old + new
        divisor = where(weights == 0, 1, weights)
        kept, added = (_along_features(x / divisor, left[2]) for x in (old, new))
        return where(gap > 0, right[0], left[0]), weights, left[2] * kept + right[2] * added

    def finalize(self, state: Any) -> Any:
        return state[2]


def sum(*, identity: float = 0, deterministic: bool = False) -> SumReducer:
    """Adds a row's messages to `identity`."""
    return SumReducer(identity=identity, deterministic=deterministic)


def mean(*, empty: float = math.nan, deterministic: bool = False) -> MeanReducer:
    """Averages a row's messages. A row without edges gives `empty`."""
    return MeanReducer(empty=empty, deterministic=deterministic)


def min(*, empty: float | None = None, deterministic: bool = False) -> MinReducer:
    """The smallest message; without edges `empty`, or the identity. Ties share the gradient."""
    return MinReducer(empty=empty, deterministic=deterministic)


def max(*, empty: float | None = None, deterministic: bool = False) -> MaxReducer:
    """The largest message; without edges `empty`, or the identity. Ties share the gradient."""
    return MaxReducer(empty=empty, deterministic=deterministic)


def prod(*, deterministic: bool = False) -> ProductReducer:
    """Multiplies a row's messages. A row without edges gives 1."""
    return ProductReducer(deterministic=deterministic)


def online_softmax(
    *,
    accumulation_dtype: DType | None = None,
    deterministic: bool = False,
    block_prune_threshold: float | None = None,
) -> OnlineSoftmaxReducer:
    """Averages values with the softmax of their scores; `edge` returns `reducer(score, value)`.

    On a dense or triangular graph, `block_prune_threshold` skips each tile of sources whose
    weights are all below it, relative to the largest so far. That is an approximation.
    """
    return OnlineSoftmaxReducer(
        accumulation_dtype=accumulation_dtype,
        deterministic=deterministic,
        block_prune_threshold=block_prune_threshold,
    )
