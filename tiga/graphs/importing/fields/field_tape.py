"""One field's values on disk, until the last of them has shown what type it needs."""

from __future__ import annotations

import math
from collections.abc import Iterator
from enum import IntEnum

import numpy as np

from tiga.dtypes import Array, NumpyDType, Shape
from tiga.graphs.importing.chunks import EXACT_IN_A_FLOAT, Locate, Values, shown
from tiga.graphs.importing.fields.cell_types import TIME, parsed
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.numbering.dictionary import DictionaryNumbering, as_texts
from tiga.graphs.importing.numbering.id_tape import Extent
from tiga.graphs.importing.numbering.string_table import StringTable
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.tape import Tape
from tiga.graphs.importing.text.cells import Cells
from tiga.storage.formats.gfg import StoreWriter, Texts

_CODES, _FLOAT = np.dtype(np.int32), np.dtype(np.float64)


class _Batch(IntEnum):
    WHOLE = 0  # the values
    GAPS = 1  # a mask of those that are there, and then those
    BLANK = 2  # only the number of rows, as they have no values


class FieldTape:
    """Cells are kept as text too, in case a later one is no number.

    After `finish`, iterating gives the batches in their final type. A missing value is NaN, the
    code -1, or for a time the smallest int64. Integers of which some are missing become floats.
    """

    def __init__(self, role: str, name: str, job: Job) -> None:
        self.role, self.name, self._job = role, name, job
        self._values, self._texts = Tape(job.scratch_file()), Tape(job.scratch_file())
        self._extent = Extent()  # of the texts
        self._row_shape: Shape | None = None
        self._typed: NumpyDType | None = None  # what the arrays so far need
        self._parsed: NumpyDType | None = None  # and the cells
        self._first_text: str | None = None  # the place of the batch that made it text
        self._has_gaps = self._has_large_integers = False
        self.count = 0
        self.dtype: NumpyDType = _FLOAT
        self.missing: float = np.nan
        self.has_numbers = True  # and not codes or times

    @property
    def row_shape(self) -> Shape:
        return self._row_shape or ()

    def append(self, values: Values, locate: Locate) -> None:
        self.count += len(values)
        if isinstance(values, Cells) and not values.lengths.any():
            self._has_gaps = True
            self._texts.append(np.array([len(values)]), _Batch.BLANK)
            self._values.append(np.array([len(values)]), _Batch.BLANK)
            return
        if self._row_shape not in (None, values.shape[1:]):
            raise ValueError(
                f"{locate(0)}: the rows of {shown(self.name)} have shape {values.shape[1:]} here, "
                f"and {self._row_shape} before; give them one shape"
            )
        self._row_shape = values.shape[1:]
        if 0 in self._row_shape and not isinstance(values, Strings):
            self._typed = values.dtype
            self._values.append(np.array([len(values)]), _Batch.BLANK)
        elif isinstance(values, Strings):
            self._append_text(values.flat, locate)
        else:
            if self._typed is not None and (self._typed == TIME) != (values.dtype == TIME):
                raise self._mixed(locate(0))
            self._typed = _joined(self._typed, values.dtype)
            self._append_values(values.reshape(-1))
        if self._typed is not None and self._first_text:
            raise self._mixed(self._first_text)

    def finish(self, writer: StoreWriter, has_gaps: bool = False) -> None:
        """Settle the `dtype`, and store any categories. `has_gaps`: some rows will get no value."""
        has_gaps, label = has_gaps or self._has_gaps, f"{self.role} field"
        dtype = _joined(
            self._typed, _FLOAT if self._typed is self._parsed is None else self._parsed
        )
        self.has_numbers = dtype != TIME and not self._first_text
        if self._first_text:
            count = self._store_categories(writer)
            self.dtype, self.missing, what = _CODES, -1, f"text, as codes of {count:,} categories"
        elif dtype == TIME:
            writer.times.add((self.role, self.name))
            self.dtype, self.missing = np.dtype(np.int64), int(np.iinfo(np.int64).min)
            what = "times, as microseconds since 1970"
        else:
            self.dtype = _FLOAT if has_gaps and dtype.kind in "bi" else dtype
            self.missing, what = np.nan if has_gaps else 0, self.dtype.name
            if self.dtype.kind in "fc" and self._has_large_integers:
                raise ValueError(
                    f"the {label} {shown(self.name)} has missing values or fractions, and integers "
                    "too large for a float; fill it in, or leave it out"
                )
        self._texts.close()
        shape = f", {' by '.join(map(str, self.row_shape))} in each row" if self.row_shape else ""
        gaps = ", some missing" * has_gaps
        self._job.account.note(label, f"{shown(self.name)}: {what}{shape}{gaps}")

    def __iter__(self) -> Iterator[Array]:
        arrays = self._values.tagged()
        for tag, array in arrays:
            if tag == _Batch.BLANK:
                yield np.full((int(array[0]), *self.row_shape), self.missing, self.dtype)
                continue
            values = array if tag == _Batch.WHOLE else next(arrays)[1]
            values = values.astype(self.dtype, copy=False)
            if tag == _Batch.GAPS:
                values, present = np.full(len(array), self.missing, self.dtype), values
                values[array] = present
            yield values.reshape(len(values) // math.prod(self.row_shape), *self.row_shape)
        self._values.close()

    def _append_text(self, strings: Strings, locate: Locate) -> None:
        present = ~strings.missing
        if isinstance(strings, Cells):
            marked, sure = strings.nulls()
            present = (strings.lengths > 0) & ~sure
            if not self._first_text:
                self._append_cells(strings, present & ~marked, locate)
        else:
            self._first_text = self._first_text or locate(0)
        if present.all():
            self._append_distinct(strings)
        else:
            self._has_gaps = True
            self._texts.append(present, _Batch.GAPS)
            self._append_distinct(strings[present])

    def _append_distinct(self, strings: Strings) -> None:
        """Which of its distinct texts each string is, and then those. Often they are few."""
        with self._job.manager.workspace(self._job.what) as workspace:
            table = StringTable(workspace, len(strings), int(strings.lengths.sum()))
            table.clear()
            numbers = table.intern(strings)
            distinct = table.strings(np.arange(table.size))
            self._texts.append(numbers.astype(np.min_scalar_type(table.size)), _Batch.WHOLE)
            self._texts.append(text := distinct.joined())
            self._texts.append(distinct.lengths)
        self._extent.add(len(distinct), len(text))

    def _append_cells(self, cells: Cells, present: Array, locate: Locate) -> None:
        values = np.empty(0, bool)
        if present.any():
            found, before = parsed(cells[present]), self._parsed
            kinds = {each.kind for each in (before, getattr(found, "dtype", None)) if each}
            if found is None or not (len(kinds) == 1 or kinds == {"i", "f"}):
                self._first_text = locate(0)
                return
            if self._typed is not None and (self._typed == TIME) != (found.dtype == TIME):
                raise self._mixed(locate(0))
            values, self._parsed = found, _joined(before, found.dtype)
        if present.all():
            self._append_values(values)
        else:
            self._has_gaps = True
            self._values.append(present, _Batch.GAPS)
            self._append_values(values)

    def _append_values(self, values: Array) -> None:
        if values.dtype.kind == "i" and values.size and values.itemsize == 8:
            largest = max(-int(values.min()), int(values.max()))
            self._has_large_integers |= largest > EXACT_IN_A_FLOAT
        self._values.append(values.view(np.int64) if values.dtype == TIME else values, _Batch.WHOLE)

    def _store_categories(self, writer: StoreWriter) -> int:
        """Replace the values by the codes of the texts."""

        def batches() -> Iterator[tuple[int, Array, Strings]]:
            arrays = self._texts.tagged()
            for tag, array in arrays:
                parts = (next(arrays)[1], next(arrays)[1]) if tag == _Batch.WHOLE else ()
                yield tag, array, Strings.packed(*parts) if parts else Strings.of([])

        def emit(texts: Strings) -> None:
            writer.add_categories(self.role, self.name, as_texts(texts))

        writer.add_categories(self.role, self.name, Texts.of([]))
        self._values.close()
        self._values = Tape(self._job.scratch_file())
        numbering = DictionaryNumbering(
            (each for *_, each in batches()), self._extent, emit, self._job
        )
        if numbering.count > 2**31:
            raise ValueError(
                f"{shown(self.name)} has more texts than int32 has codes; leave it out"
            )
        for (tag, array, _), codes in zip(batches(), numbering.rows(), strict=True):
            is_codes = tag == _Batch.WHOLE
            self._values.append(codes.astype(_CODES).take(array) if is_codes else array, tag)
        return numbering.count

    def _mixed(self, place: str) -> ValueError:
        return ValueError(
            f"{place}: from here on, {shown(self.name)} has values of another type than elsewhere; "
            "give it numbers, times or text throughout"
        )


def _joined(first: NumpyDType | None, second: NumpyDType | None) -> NumpyDType:
    """The type that holds the values of both, of which one may be None."""
    dtypes = [each for each in (first, second) if each is not None]
    return TIME if TIME in dtypes else np.result_type(*dtypes).newbyteorder("=")
