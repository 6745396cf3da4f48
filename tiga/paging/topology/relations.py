"""Relations: which sources each destination row has, as two row sources in CSR form."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np

from tiga.dtypes import Array, NumpyDType
from tiga.storage.formats.csr import columns_fault, offsets_fault
from tiga.storage.rows import Formula, RowSource, spans
from tiga.storage.strided import span_buffer_bytes

T = TypeVar("T")

INT32, INT64 = np.dtype(np.int32), np.dtype(np.int64)


@dataclass(eq=False)
class Relation:
    """Row `i` has the edges `offsets[i]` to `offsets[i + 1]`, whose sources are in `columns`."""

    num_src: int
    offsets: RowSource
    columns: RowSource
    name: str = "the graph"
    trusted: bool = False
    """Tiga made its arrays, or has checked them."""
    order: RowSource | None = None
    """For a relation that was sorted: where each edge was before."""
    first_sources: RowSource | None = None
    """For a band, whose rows have consecutive sources: the first of each row."""
    mirror: Callable[[], Relation] | None = None
    """Gives the transpose, where a formula or a store has it."""
    _derived: dict[Hashable, Any] = field(default_factory=dict, init=False)

    def __post_init__(self) -> None:
        self.num_dst, self.num_edges = self.offsets.shape[0] - 1, self.columns.shape[0]

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_derived": {}}

    def invalid(self, cause: str) -> ValueError:
        return ValueError(f"{self.name} is not valid CSR: {cause}")

    def check_offsets(self, offsets: Array, first_row: int) -> None:
        if fault := offsets_fault(offsets, first_row, self.num_dst, self.num_edges):
            raise self.invalid(fault)

    def check_columns(self, columns: Array, first_edge: int) -> None:
        if not self.trusted and (fault := columns_fault(columns, first_edge, self.num_src)):
            raise self.invalid(fault)


class Derived(Generic[T]):
    """One kind of layout or statistic, which a relation caches for as long as it lives."""

    def get(self, relation: Relation, key: Hashable = None) -> T | None:
        return relation._derived.get((self, key))

    def put(self, relation: Relation, value: T | None, key: Hashable = None) -> None:
        relation._derived[self, key] = value

    def of(self, relation: Relation, derive: Callable[[], T], key: Hashable = None) -> T:
        """The cached value, derived now if there is none."""
        if (value := self.get(relation, key)) is None:
            self.put(relation, value := derive(), key)
        return value


class Checked(RowSource):
    """One of a relation's vectors, checked as it is read, in any dtype that holds valid values."""

    def __init__(self, relation: Relation, part: str, dtype: NumpyDType) -> None:
        source: RowSource = getattr(relation, part)
        self._source, self.shape, self.dtype, self.grain = source, source.shape, dtype, source.grain
        self._step = max(min(4 * span_buffer_bytes() // source.dtype.itemsize, source.size), 1)
        self._is_direct = dtype == source.dtype and part != "offsets"
        temporaries = (self._step + 1) * (source.dtype.itemsize + 1) * (not self._is_direct)
        self.read_scratch = source.read_scratch + temporaries
        bare = replace(relation)  # the relation may hold this, so this must not hold it
        self._check = {"columns": bare.check_columns, "offsets": bare.check_offsets}.get(part)

    def read(self, start: int, out: Array) -> None:
        if self._is_direct:
            self._checked_rows(start, start + len(out), out)
            return
        buffer = np.empty(min(self._step, len(out)) + 1, self._source.dtype)
        for begin, end in spans(len(out), self._step):
            first = max(start + begin - 1, 0)  # an offset is compared with the one before
            out[begin:end] = self._checked_rows(first, start + end, buffer)[begin - end :]

    def _checked_rows(self, begin: int, end: int, buffer: Array) -> Array:
        rows = self._source.rows(begin, end, buffer)
        if self._check:
            self._check(rows, begin)
        return rows


class _Formula(Formula):
    """Takes shorter steps under a small budget, which its temporaries would otherwise fill."""

    def __init__(self, length: int, dtype: NumpyDType, at: Callable[[Array], Array]) -> None:
        self._STEP = max(2 * span_buffer_bytes() // (8 * self._TEMPORARIES), 16)
        super().__init__(length, dtype, at)


def index_dtype(count: int) -> NumpyDType:
    """The narrowest type for the numbers below `count`."""
    return INT32 if count <= 1 << 31 else INT64


class Positions(_Formula):
    """0, 1, 2 and so on."""

    def __init__(self, count: int) -> None:
        super().__init__(count, INT64, np.asarray)


def positions(count: int) -> RowSource:
    return Positions(count)


def dense(num_src: int, num_dst: int, dtype: NumpyDType = INT64) -> Relation:
    """Every source to every destination."""
    return Relation(
        num_src,
        _Formula(num_dst + 1, INT64, partial(np.multiply, num_src)),
        _Formula(num_src * num_dst, dtype, partial(_remainder, num_src)),
        trusted=True,
        first_sources=_Formula(num_dst, dtype, np.zeros_like),
        mirror=partial(dense, num_dst, num_src, dtype),
    )


def triangular(size: int, dtype: NumpyDType = INT64, lower: bool = True) -> Relation:
    """Each destination from the sources up to itself or, if not `lower`, from itself on."""
    return Relation(
        size,
        _Formula(size + 1, INT64, _triangle if lower else partial(_upper_offsets, size)),
        _Formula(
            size * (size + 1) // 2, dtype, lower_columns if lower else partial(_upper_columns, size)
        ),
        trusted=True,
        first_sources=_Formula(size, dtype, np.zeros_like if lower else np.asarray),
        mirror=partial(triangular, size, dtype, not lower),
    )


def runs(rows: int, length: int) -> Relation:
    """Rows of `length` edges each, for work that has only edge values."""
    offsets = _Formula(rows + 1, INT64, partial(np.multiply, length))
    return Relation(rows * length, offsets, positions(rows * length), trusted=True)


def _remainder(divisor: int, values: Array) -> Array:
    return values % divisor


def _triangle(rows: Array) -> Array:
    return np.asarray(rows * (rows + 1) // 2)


def lower_columns(edges: Array) -> Array:
    rows: Array = np.sqrt(2.0 * edges).astype(np.int64)  # the row, or one too many
    rows -= _triangle(rows) > edges
    return np.asarray(edges - _triangle(rows))


def _upper_offsets(size: int, rows: Array) -> Array:
    return size * (size + 1) // 2 - _triangle(size - rows)


def _upper_columns(size: int, edges: Array) -> Array:
    return size - 1 - lower_columns(size * (size + 1) // 2 - 1 - edges)
