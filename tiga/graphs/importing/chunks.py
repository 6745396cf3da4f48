"""The chunks of edges and of nodes that readers yield."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiga.dtypes import Array, NumpyDType, category
from tiga.graphs.importing.strings import Strings
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES
from tiga.storage.rows import spans

Ids = Array | Strings  # an array is int64, or uint64 if it has to be
Values = Array | Strings  # of a field, with a row for each edge or node
Locate = Callable[[int], str]  # from a position in a chunk to its place in the user's file

WEIGHT = "weight"
INT64_RANGE = range(-(2**63), 2**63)
EXACT_IN_A_FLOAT = 2**53
EDGE_BYTES = 128  # what an edge's ids cost in all the temporary arrays made from its chunk
_COPIES = 4  # how many of those arrays hold its fields and the text of its ids
_SPAN_BYTES = 8


@dataclass(frozen=True, eq=False)
class Origin:
    """What a source says about itself."""

    name: str
    labelled: bool  # whether its ids are names by default, and not row numbers
    counts: tuple[int, int] | None = None  # sources and destinations, if it declares them
    prefixes: tuple[bytes, ...] = (b"", b"")  # that keep the ids of its columns apart
    typed: bool = True  # whether the first chunk shows the final type of each field
    directed: bool | None = True  # None if each edge says so for itself
    symmetric: bool = False  # whether it lists each edge both ways
    kinds_of_nodes: tuple[str, str] | None = None  # that it names, though its ids have no prefixes
    by_position: bool = False  # whether its edges name nodes by their places among its own nodes


@dataclass(frozen=True)
class Chunk:
    """Consecutive edges or nodes, valid until the next chunk."""

    ids: tuple[Ids, ...]  # sources and destinations, or just nodes
    fields: Mapping[str, Values]
    origin: Origin
    locate: Locate
    role: str = "edge"  # that of the fields
    undirected: bool = False  # these edges are, though others of their origin need not be

    def __len__(self) -> int:
        return len(self.ids[0])

    def pieces(self, nbytes: int) -> Iterator[Chunk]:
        """Consecutive parts that each cost at most `nbytes`, or are one edge."""
        texts = [ids for ids in self.ids if isinstance(ids, Strings)]
        size = sum(map(_widest_row, [*texts, *self.fields.values()]))
        step = max(nbytes // (EDGE_BYTES + _COPIES * size), 1)
        if 0 < len(self) <= step:
            return iter([self])
        step = -(-len(self) // max(-(-len(self) // step), 1)) or 1  # parts of one size
        return (self._part(begin, end) for begin, end in spans(len(self), step))

    def _part(self, begin: int, end: int) -> Chunk:
        return self._rows(slice(begin, end), lambda index: self.locate(begin + index))

    def where(self, mask: Array) -> Chunk:
        places = np.flatnonzero(mask)
        return self._rows(places, lambda index: self.locate(int(places[index])))

    def _rows(self, rows: slice | Array, locate: Locate) -> Chunk:
        fields = {name: values[rows] for name, values in self.fields.items()}
        return replace(self, ids=tuple(ids[rows] for ids in self.ids), fields=fields, locate=locate)


def _widest_row(values: Values) -> int:
    width = math.prod(values.shape[1:])
    if isinstance(values, Strings):
        return width * (int(values.lengths.max(initial=0)) + _SPAN_BYTES * (width > 1))
    return width * values.itemsize


def refuse_any(bad: Array, locate: Locate, cause: Callable[[int], str]) -> None:
    """Raise a ValueError about the first position where `bad` holds."""
    if bad.any():
        index = int(bad.argmax())
        raise ValueError(f"{locate(index)}: {cause(index)}")


def shown(value: Any) -> str:
    """A user's value as a message quotes it: short, and with control characters escaped."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def integer_ids(ids: Array, locate: Locate) -> Array:
    """Integers of any type, or whole floats, as `Ids`."""
    if ids.dtype.kind == "f":
        exact = 2 ** (np.finfo(ids.dtype).nmant + 1)
        refuse_any(np.isnan(ids), locate, lambda _: "an id is missing (NaN); drop the row")
        refuse_any(
            (ids != np.trunc(ids)) | (np.abs(ids) >= exact),
            locate,
            lambda i: (
                f"the id {ids[i]} is not a whole number that {ids.dtype} holds exactly; "
                "give the ids as integers or strings"
            ),
        )
    is_unsigned = ids.dtype.kind == "u" and int(ids.max(initial=0)) not in INT64_RANGE
    return np.ascontiguousarray(ids, np.uint64 if is_unsigned else np.int64)


def checked_strings(ids: Strings, locate: Locate) -> Strings:
    lengths = ids.lengths
    refuse_any(lengths == 0, locate, lambda _: "an id is empty; fill it in or remove the edge")
    refuse_any(
        lengths > MAX_ID_BYTES,
        locate,
        lambda i: f"an id has {lengths[i]} bytes, and the limit is {MAX_ID_BYTES}; shorten it",
    )
    return ids


MISSING_WEIGHT = "fill it in, or name its column in edge_columns to store NaN"


def as_weights(values: Array, dtype: NumpyDType, locate: Locate, nan: bool = False) -> Array:
    """`values` in `dtype`, which may round a float and must not change anything else."""
    if not nan:
        refuse_any(
            np.isnan(values), locate, lambda _: f"the weight is not a number; {MISSING_WEIGHT}"
        )
    if values.dtype == dtype:
        return values
    if values.dtype.kind == "c":
        dtype = np.result_type(dtype, np.complex64)
    with np.errstate(over="ignore", invalid="ignore"):
        weights = values.astype(dtype)
    changed = (
        np.isinf(weights) != np.isinf(values) if category(dtype) in "fc" else weights != values
    )
    refuse_any(
        changed, locate, lambda i: f"the weight {values[i]} does not fit {dtype}; set weight_dtype"
    )
    return weights
