"""Merging the fields of edges that become one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from tiga.dtypes import Array, NumpyDType, category

RULES = ("sum", "min", "max", "first")

_UFUNCS: dict[str, np.ufunc] = {"sum": np.add, "min": np.minimum, "max": np.maximum}


def combined(
    groups: Iterable[tuple[Sequence[Array], Array]], words: int, rules: Sequence[str]
) -> Iterator[tuple[list[Array], list[Array]]]:
    """The keys and fields of one record for each group.

    `groups` has chunks of records with `words` keys, and for each record whether it starts a group.
    A chunk's last group is held back, since the next chunk may go on with it.
    """
    rules = ["first"] * words + list(rules)
    held: list[Array] = []
    dtypes: list[NumpyDType] = []

    def finished(totals: Iterable[Array]) -> tuple[list[Array], list[Array]]:
        record = [_narrowed(*each) for each in zip(totals, dtypes, rules, strict=True)]
        return record[:words], record[words:]

    for chunk, starts in groups:
        dtypes = [each.dtype for each in chunk]
        values = [_widened(each, rule) for each, rule in zip(chunk, rules, strict=True)]
        if held:
            values = [np.concatenate(pair) for pair in zip(held, values, strict=True)]
            starts = np.concatenate([[True], starts])
        firsts = np.flatnonzero(starts)
        totals = [_reduced(each, firsts, rule) for each, rule in zip(values, rules, strict=True)]
        held = [each[-1:].copy() for each in totals]
        if len(firsts) > 1:
            yield finished(each[:-1] for each in totals)
    if held:
        yield finished(held)


def _reduced(values: Array, firsts: Array, rule: str) -> Array:
    if len(firsts) == len(values):
        return values
    if rule == "first":
        return values.take(firsts, 0)
    return np.asarray(_UFUNCS[rule].reduceat(values, firsts, dtype=values.dtype))


def _widened(values: Array, rule: str) -> Array:
    """Floats add up in double precision, and integers as their high and low halves."""
    if rule != "sum" or category(values.dtype) == "b":
        return values
    if category(values.dtype) in "fc":
        return values.astype(np.promote_types(values.dtype, np.float64))
    wide = values.astype(np.int64)
    return np.stack([wide >> 32, wide & 0xFFFFFFFF], -1)


def _narrowed(totals: Array, dtype: NumpyDType, rule: str) -> Array:
    if rule != "sum" or category(dtype) in "bfc":
        with np.errstate(over="ignore"):  # infinity is the rounded sum
            return totals.astype(dtype, copy=False)
    high = totals[..., 0] + (totals[..., 1] >> 32)
    sums: Array = (high << 32 | totals[..., 1] & 0xFFFFFFFF).astype(dtype)
    if (sums.astype(np.int64) >> 32 != high).any():
        raise ValueError(
            f"a sum of duplicate edges does not fit in {dtype}; "
            'give the field a wider type, or combine it by "max" or "first"'
        )
    return sums
