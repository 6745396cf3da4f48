"""What readers are asked for, and the chunks of edges that they yield."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from tiga.dtypes import Array, NumpyDType
from tiga.graphs.importing.strings import Strings
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES
from tiga.storage.rows import spans

Ids = Array | Strings  # an array is int64
Locate = Callable[[int], str]  # from a position in a chunk to its place in the user's file

WEIGHT = "weight"
INT64_RANGE = range(-(2**63), 2**63)
EDGE_BYTES = 128  # what an edge's ids cost in all the temporary arrays made from its chunk
_COPIES = 4  # how many of those arrays hold its fields and the text of its ids


@dataclass(frozen=True)
class Request:
    """How the user wants files read."""

    weight_dtype: NumpyDType
    columns: Sequence[int | str] | None = None
    header: bool | None = None
    id_columns: int = 2  # one in a list of nodes

    def refuse_table_options(self, name: str) -> None:
        if self.columns is not None:
            raise ValueError(f"{name}: columns applies to edge lists and Parquet only; drop it")


@dataclass(frozen=True)
class Origin:
    """What a source says about itself."""

    name: str
    labelled: bool  # whether its ids are names by default, and not row numbers
    counts: tuple[int, int] | None = None  # sources and destinations, if it declares them


@dataclass(frozen=True)
class Chunk:
    """Consecutive edges, valid until the next chunk. Each source yields one, be it empty."""

    ids: tuple[Ids, ...]  # sources and destinations, or just nodes
    fields: Mapping[str, Array]
    origin: Origin
    locate: Locate

    def __len__(self) -> int:
        return len(self.ids[0])

    def pieces(self, nbytes: int) -> Iterator[Chunk]:
        """Consecutive parts that each cost at most `nbytes`, or are one edge."""
        sizes = [math.prod(each.shape[1:]) * each.itemsize for each in self.fields.values()]
        sizes += [int(ids.lengths.max(initial=0)) for ids in self.ids if isinstance(ids, Strings)]
        step = max(nbytes // (EDGE_BYTES + _COPIES * sum(sizes)), 1)
        return (self._part(begin, end) for begin, end in spans(len(self), step))

    def _part(self, begin: int, end: int) -> Chunk:
        return Chunk(
            tuple(ids[begin:end] for ids in self.ids),
            {name: values[begin:end] for name, values in self.fields.items()},
            self.origin,
            lambda index: self.locate(begin + index),
        )

    def with_reverses(self, mirror: Callable[[Array], Array] = np.asarray) -> Chunk:
        """Each edge and then, unless it is a loop, its reverse, with `mirror` of its fields."""
        src, dst = self.ids
        assert isinstance(src, np.ndarray) and isinstance(dst, np.ndarray)
        kept = np.ones((len(self), 2), bool)
        kept[:, 1] = src != dst
        places = np.flatnonzero(kept)

        def paired(forward: Array, backward: Array) -> Array:
            both = np.stack([forward, backward], axis=1)
            return both.reshape(2 * len(self), *forward.shape[1:]).take(places, axis=0)

        return replace(
            self,
            ids=(paired(src, dst), paired(dst, src)),
            fields={name: paired(each, mirror(each)) for name, each in self.fields.items()},
            locate=lambda index: self.locate(places[index] // 2),
        )


def refuse_any(bad: Array, locate: Locate, cause: Callable[[int], str]) -> None:
    """Raise a ValueError about the first position where `bad` holds."""
    if bad.any():
        index = int(bad.argmax())
        raise ValueError(f"{locate(index)}: {cause(index)}")


def shown(value: Any) -> str:
    """A user's value as a message quotes it: short, and with control characters escaped."""
    text = value.decode(errors="replace") if isinstance(value, bytes) else str(value)
    return repr(text if len(text) <= 60 else text[:57] + "...")


def checked_integers(ids: Array, locate: Locate) -> Array:
    if ids.dtype.kind == "u":
        refuse_any(
            ids > INT64_RANGE[-1],
            locate,
            lambda i: f"the id {ids[i]} does not fit int64; give such ids as strings",
        )
    return np.ascontiguousarray(ids, np.int64)


def checked_strings(ids: Strings, locate: Locate) -> Strings:
    lengths = ids.lengths
    refuse_any(lengths == 0, locate, lambda _: "an id is empty; fill it in or remove the edge")
    refuse_any(
        lengths > MAX_ID_BYTES,
        locate,
        lambda i: f"an id has {lengths[i]} bytes, and the limit is {MAX_ID_BYTES}; shorten it",
    )
    return ids


def as_weights(values: Array, dtype: NumpyDType, locate: Locate) -> Array:
    """`values` in `dtype`, which may round a float and must not change anything else."""
    refuse_any(np.isnan(values), locate, lambda _: "the weight is not a number; correct it")
    if values.dtype == dtype:
        return values
    with np.errstate(over="ignore", invalid="ignore"):
        weights = values.astype(dtype)
    changed = np.isinf(weights) != np.isinf(values) if dtype.kind in "fc" else weights != values
    refuse_any(
        changed, locate, lambda i: f"the weight {values[i]} does not fit {dtype}; set weight_dtype"
    )
    return weights
