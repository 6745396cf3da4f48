"""The PLY container: a header that declares tables, then their rows as text or as bytes."""

from __future__ import annotations

import re
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tiga.dtypes import Array, NumpyDType

_ORDERS = {"ascii": "=", "binary_little_endian": "<", "binary_big_endian": ">"}
_TYPES = {
    **{"char": "i1", "short": "i2", "int": "i4", "float": "f4", "double": "f8"},
    **{"uchar": "u1", "ushort": "u2", "uint": "u4", "float32": "f4", "float64": "f8"},
    **{
        f"{kind}{8 * size}": f"{kind[0]}{size}" for kind in ("int", "uint") for size in (1, 2, 4, 8)
    },
}
_TEXT = np.dtype(np.float64)  # every number of a text file is first read as this


class Column(NamedTuple):
    """A property of each row. A list's `values` are joined, and its `sizes` part them."""

    values: Array
    sizes: Array | None
    declared: NumpyDType  # the floats of a text file keep their digits, and so are wider


class _Property(NamedTuple):
    name: str
    dtype: NumpyDType
    size_dtype: NumpyDType | None  # of a list


@dataclass
class _Element:
    name: str
    rows: int
    properties: list[_Property] = field(default_factory=list)


def parse(data: bytes) -> dict[str, dict[str, Column]]:
    """The properties of each element that has rows, by name."""
    if not data.strip():
        raise ValueError("the file is empty")
    if not (start := re.match(rb"(\xef\xbb\xbf)?\s*ply\s", data)):
        raise ValueError('it is not a PLY file, which starts with "ply" in ASCII')
    if not (end := re.search(rb"[\r\n][ \t]*end_header[ \t]*(\r\n|\n|\r)", data)):
        raise ValueError("the header is truncated: it has no end_header line")
    encoding, elements = _header(data[start.end() : end.start()])
    body = _Body(data[end.end() :], is_text=encoding == "ascii")
    tables = {each.name: body.table(each) for each in elements if each.rows and each.properties}
    body.require_end()
    return tables


def _header(text: bytes) -> tuple[str, list[_Element]]:
    encoding, elements = "", list[_Element]()

    def declare(name: str, *types: str) -> None:
        if any(name == each.name for each in elements[-1].properties):
            raise ValueError(f"the header declares the property {name} twice")
        dtypes = [np.dtype(_ORDERS[encoding] + _TYPES[each]) for each in types]
        elements[-1].properties.append(
            _Property(name, dtypes[-1], dtypes[0] if types[1:] else None)
        )

    for line in text.splitlines():
        match words := line.decode(errors="replace").split():
            case [] | ["comment" | "obj_info", *_]:
                pass
            case ["format", name, _] if name in _ORDERS and not encoding:
                encoding = name
            case ["element", name, rows] if rows.isdecimal() and encoding:
                elements.append(_Element(name, int(rows)))
            case ["property", kind, name] if elements and kind in _TYPES:
                declare(name, kind)
            case ["property", "list", size, kind, name] if elements and {size, kind} <= {*_TYPES}:
                declare(name, size, kind)
            case _:
                raise ValueError(
                    f"the header line {' '.join(words)!r} is not PLY, or is out of its place"
                )
    return encoding, elements


class _Body:
    """Rows, read front to back. Text is made binary first, so that there is one way to do that."""

    def __init__(self, data: bytes, is_text: bool) -> None:
        self._data = _numbers(data).tobytes() if is_text else data
        self._is_text, self._offset = is_text, 0

    def table(self, element: _Element) -> dict[str, Column]:
        try:
            columns = self._rows_alike(element) or self._rows_one_by_one(element)
        except EOFError:
            raise ValueError(
                f"the file is truncated: it ends within the {element.rows} rows of {element.name}"
            ) from None
        return {
            each.name: Column(self._checked(values, each), sizes, each.dtype.newbyteorder("="))
            for each, (values, sizes) in zip(element.properties, columns, strict=True)
        }

    def require_end(self) -> None:
        rest = self._data[self._offset :]
        if rest if self._is_text else rest.strip():
            raise ValueError("it has more data than its header declares; check the counts there")

    def _rows_alike(self, element: _Element) -> list[tuple[Array, Array | None]]:
        """All rows at once if each list is as long as in the first row, or else nothing."""
        start, fields = self._offset, list[tuple[str, NumpyDType, int]]()
        for each in element.properties:
            if each.size_dtype is not None:
                fields.append((f"{each.name} size", self._stored(each.size_dtype), 1))
            fields.append((each.name, self._stored(each.dtype), len(self._cell(each))))
        self._offset, row = start, np.dtype([(name, kind, (n,)) for name, kind, n in fields])
        lists = [each.name for each in element.properties if each.size_dtype is not None]
        if lists and element.rows * row.itemsize > len(self._data) - start:
            return []
        rows = self._take(row, element.rows)
        if any((rows[f"{name} size"] != rows[name].shape[1]).any() for name in lists):
            self._offset = start
            return []
        sizes = {name: np.full(element.rows, rows[name].shape[1]) for name in lists}
        return [(rows[each.name].reshape(-1), sizes.get(each.name)) for each in element.properties]

    def _rows_one_by_one(self, element: _Element) -> list[tuple[Array, Array | None]]:
        cells = [self._cell(each) for _ in range(element.rows) for each in element.properties]
        columns = []
        for index, each in enumerate(element.properties):
            column = cells[index :: len(element.properties)]
            sizes = None if each.size_dtype is None else np.fromiter(map(len, column), np.int64)
            columns.append((np.concatenate(column), sizes))
        return columns

    def _cell(self, of: _Property) -> Array:
        size = 1 if of.size_dtype is None else self._take(self._stored(of.size_dtype), 1).item()
        if size < 0 or size % 1:
            raise ValueError(f"a list of {of.name} has the length {size}; check the header")
        return self._take(self._stored(of.dtype), int(size))

    def _stored(self, dtype: NumpyDType) -> NumpyDType:
        return _TEXT if self._is_text else dtype

    def _take(self, dtype: NumpyDType, count: int) -> Array:
        start, self._offset = self._offset, self._offset + count * dtype.itemsize
        if self._offset > len(self._data):
            raise EOFError
        return np.frombuffer(self._data, dtype, count, start)

    def _checked(self, values: Array, of: _Property) -> Array:
        if of.dtype.kind == "f":
            return values
        if self._is_text:
            limits = np.iinfo(of.dtype)
            fits = (values >= limits.min) & (values <= limits.max) & (np.floor(values) == values)
            if len(wrong := values[~fits | (abs(values) >= 2**53)]):
                raise ValueError(
                    f"{of.name} has {wrong[0]:g}, which is out of range for {of.dtype}"
                )
        return values.astype(of.dtype.newbyteorder("="))


def _numbers(text: bytes) -> Array:
    try:
        return np.array(text.split(), _TEXT)
    except ValueError as error:
        raise ValueError(f"its rows must be numbers with spaces between them: {error}") from None
