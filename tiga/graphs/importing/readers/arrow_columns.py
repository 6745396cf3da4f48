"""From Arrow's columns to ids, weights and the values of fields."""

from __future__ import annotations

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from tiga.dtypes import DTYPES, Array
from tiga.graphs.importing.chunks import (
    EXACT_IN_A_FLOAT,
    MISSING_WEIGHT,
    Ids,
    Locate,
    Values,
    checked_strings,
    integer_ids,
    refuse_any,
    shown,
)
from tiga.graphs.importing.sniffing.evidence import Kind
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.text.cells import Cells

_types = pa.types
_HEX_DIGITS = np.frombuffer(b"0123456789abcdef", np.uint8)
_UUID_BYTES = 16


def is_text(kind: Any) -> bool:
    strings = pa.string(), pa.large_string(), pa.string_view()
    return kind in (*strings, pa.binary(), pa.large_binary(), pa.binary_view())


def _is_list(kind: Any) -> bool:
    return bool(
        _types.is_list(kind) or _types.is_large_list(kind) or _types.is_fixed_size_list(kind)
    )


def plain_type(kind: Any) -> Any:
    if isinstance(kind, pa.BaseExtensionType):
        return plain_type(kind.storage_type)
    return plain_type(kind.value_type) if _types.is_dictionary(kind) else kind


def kind_of(kind: Any) -> Kind:
    kind = plain_type(kind)
    if _types.is_integer(kind) or _types.is_boolean(kind):
        return Kind.WHOLE
    if _types.is_floating(kind) or _types.is_decimal(kind):
        return Kind.REAL
    if _types.is_temporal(kind):
        return Kind.TIME
    if is_text(kind) or kind == pa.binary(_UUID_BYTES):
        return Kind.TEXT
    return Kind.EMPTY if _types.is_null(kind) else Kind.OTHER


def sampled(column: Any, longest: int) -> list[str]:
    """The values as text, for evidence."""
    column = _plain(column)
    if kind_of(column.type) is Kind.OTHER:
        return ["..."] * len(column)
    if kind_of(column.type) is Kind.TEXT:
        strings = _strings(column, validate=False)
        return [strings.item(at)[:longest].decode(errors="replace") for at in range(len(strings))]
    if _types.is_boolean(column.type):
        column = column.cast(pa.int8())
    if _types.is_temporal(column.type) or _types.is_float16(column.type):
        return [
            str(each)
            for each in _to_numpy(
                column.cast(pa.float32()) if _types.is_float16(column.type) else column
            )
        ]
    return ["" if each is None else str(each) for each in column.to_pylist()]


def ids_of(column: Any, name: str, locate: Locate) -> Ids:
    column = _plain(column)
    refuse_any(
        _nulls(column), locate, lambda _: f"{shown(name)} is null; fill it in or drop the row"
    )
    if _types.is_integer(column.type) or _types.is_floating(column.type):
        return integer_ids(_to_numpy(column), locate)
    if _types.is_decimal(column.type):
        digits = _strings(column.cast(pa.string()))
        return Cells(digits.text, digits.spans)
    if kind_of(column.type) is not Kind.TEXT:
        raise ValueError(
            f"{locate(0)}: the column {shown(name)} holds {column.type}, and ids are integers or "
            "strings; cast it, or pick others with `columns`"
        )
    return checked_strings(_checked_text(column, name, locate), locate)


def weights_of(column: Any, name: str, locate: Locate, may_be_missing: bool) -> Array:
    column = _plain(column)
    if not may_be_missing:
        refuse_any(_nulls(column), locate, lambda _: f"{shown(name)} is null; {MISSING_WEIGHT}")
    if _types.is_null(column.type):
        return np.full(len(column), np.nan)
    if kind_of(column.type) not in (Kind.WHOLE, Kind.REAL):
        raise ValueError(
            f"{locate(0)}: the column {shown(name)} holds {column.type}, and a weight is a number; "
            "cast it, or leave it out with `columns`"
        )
    if _types.is_decimal(column.type):
        column = column.cast(pa.string()).cast(pa.float64())  # the direct cast rounds twice
    return _to_numpy(column.cast(pa.float64(), safe=False) if column.null_count else column)


def values_of(column: Any, name: str, locate: Locate) -> Values:
    """A missing number is NaN, and a missing time NaT."""
    column = _plain(column)
    kind = column.type
    if column.null_count == len(column):
        return Cells(np.empty(0, np.uint8), np.zeros((len(column), 2), np.int32))
    if kind_of(kind) is Kind.TEXT:
        return _checked_text(column, name, locate).without(_nulls(column))
    if _is_list(kind):
        return _rows_of_lists(column, name, locate)
    if _types.is_timestamp(kind) or _types.is_date(kind):
        return _to_numpy(column).astype("datetime64[us]")
    if _types.is_duration(kind) or _types.is_time(kind):
        unit = pa.duration("us") if _types.is_duration(kind) else pa.time64("us")
        column = column.cast(unit, safe=False).cast(pa.int64())
    elif _types.is_decimal(kind) and kind.scale == 0:
        digits = _strings(column.cast(pa.string()))
        return Cells(digits.text, digits.spans)
    elif _types.is_decimal(kind):
        return weights_of(column, name, locate, may_be_missing=True)
    elif kind_of(kind) not in (Kind.WHOLE, Kind.REAL):
        raise ValueError(
            f"{locate(0)}: the column {shown(name)} holds {kind}, which no field can; "
            "name the columns to keep"
        )
    return _numbers(column, name, locate)


def _numbers(column: Any, name: str, locate: Locate) -> Array:
    if _types.is_floating(column.type):
        return _to_numpy(column)
    if column.null_count:
        values = _to_numpy(column.cast(pa.float64(), safe=False))
        refuse_any(
            np.abs(values) >= EXACT_IN_A_FLOAT,
            locate,
            lambda _: f"{shown(name)} has nulls, and integers too large for a float; fill them in",
        )
        return values
    values = _to_numpy(column)
    if values.dtype == np.uint64:
        refuse_any(
            values >= 2**63,
            locate,
            lambda i: f"{values[i]} in {shown(name)} does not fit int64; cast the column to text",
        )
    if values.dtype.name in DTYPES:
        return values
    return values.astype(np.int32 if values.itemsize < 4 else np.int64)


def _rows_of_lists(column: Any, name: str, locate: Locate) -> Values:
    present, lengths = ~_nulls(column), _to_numpy(pc.list_value_length(column).fill_null(0))
    width = int(lengths[present][0])
    refuse_any(
        present & (lengths != width),
        locate,
        lambda i: f"the list in {shown(name)} has {lengths[i]} items, and others have {width}",
    )
    places = np.flatnonzero(present)
    items = column.flatten()
    if not present.all():  # a row of nulls for each missing list
        positions = (np.cumsum(present)[:, None] - 1) * width + np.arange(width)
        items = items.take(pa.array(positions.ravel(), mask=~present.repeat(width)))
        places = np.arange(len(column))
    values = values_of(items, name, lambda i: locate(int(places[i // width])))
    return values.reshape(len(column), width, *values.shape[1:])


def _plain(column: Any) -> Any:
    if isinstance(column, pa.ChunkedArray):
        column = column.combine_chunks()
    if isinstance(column.type, pa.BaseExtensionType):
        return _plain(column.storage)
    if _types.is_dictionary(column.type):
        if column.dictionary.type == pa.string_view():  # which `take` does not know
            return column.dictionary.cast(pa.large_string()).take(column.indices)
        return _plain(column.dictionary_decode())
    return column


def _nulls(column: Any) -> Array:
    return _to_numpy(column.is_null()) if column.null_count else np.zeros(len(column), bool)


def _to_numpy(column: Any) -> Array:
    return np.asarray(column.to_numpy(zero_copy_only=False))


def _checked_text(column: Any, name: str, locate: Locate) -> Strings:
    try:
        return _strings(column)
    except pa.ArrowInvalid:
        raise ValueError(f"{locate(0)}: from here on, {shown(name)} is not all UTF-8") from None


def _strings(column: Any, validate: bool = True) -> Strings:
    if column.type == pa.binary(_UUID_BYTES):
        return _uuids(column)
    column = column.cast(pa.large_binary())
    if validate:
        column = column.cast(pa.large_string())
    if not len(column):
        return Strings.of([])
    _, offsets, text = column.buffers()
    bounds = np.frombuffer(offsets, np.int64, len(column) + 1, 8 * column.offset)
    return Strings.packed(
        np.frombuffer(text or b"", np.uint8)[bounds[0] : bounds[-1]], np.diff(bounds)
    )


def _uuids(column: Any) -> Strings:
    count = len(column)
    raw = np.frombuffer(
        column.buffers()[1], np.uint8, count * _UUID_BYTES, column.offset * _UUID_BYTES
    )
    digits = _HEX_DIGITS[np.column_stack([raw >> 4, raw & 15])].reshape(count, 2 * _UUID_BYTES)
    text = np.insert(digits, [8, 12, 16, 20], ord("-"), axis=1)
    return Strings.packed(text.ravel(), np.full(count, text.shape[1]))
