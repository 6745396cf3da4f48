"""The ids of rows and the texts of codes, for an index of any length.

What fits the budget is looked up in memory. The rest is joined to the index by sorting.
"""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from tiga.dtypes import Array
from tiga.graphs.exporting.table import TextRows
from tiga.kernels.toolchain import routine
from tiga.paging.routines.gathering import Taken, gather
from tiga.paging.sorting.external import Sorter
from tiga.paging.topology.relations import INT32, INT64
from tiga.storage import shares
from tiga.storage.formats.gfg import NodeIds, TextColumn, Texts
from tiga.storage.formats.gfg.ids import IntegerIds, StringIds
from tiga.storage.formats.gfg.texts import BYTE, WINDOW, runs
from tiga.storage.memory.blocks import Block, Spool
from tiga.storage.memory.buffers import Workspace
from tiga.storage.rows import RowSource, spans
from tiga.storage.strided import page_bytes

_SOURCE = Path(__file__).with_suffix(".c")
_SPARSE = 4096  # an index with less than one entry for this many bytes is not worth loading them


class Lookups:
    """Its results are valid while `work` lasts."""

    def __init__(self, work: Workspace) -> None:
        self._work = work
        self._loaded: dict[RowSource, Array] = {}

    def ids(self, ids: NodeIds | None, rows: RowSource) -> RowSource | TextRows:
        if isinstance(ids, StringIds):
            return self.texts(ids.texts, rows)
        if not isinstance(ids, IntegerIds):
            return rows
        if self._load(rows, ids.values):
            return Taken(self._loaded[ids.values], rows)
        block = Block.on_disk(self._work.manager, rows.shape, ids.dtype)
        if block.size:
            gather(ids.values, rows, lambda: block)
        return block

    def texts(self, column: TextColumn, codes: RowSource) -> TextRows:
        """A code of -1 gives an empty text."""
        is_checked = column.text in self._loaded
        if not self._load(codes, column.offsets, column.text):
            return _joined(column, codes, self._work)
        if not is_checked:  # C is going to follow the offsets
            for span in spans(len(column), WINDOW):
                column.lengths(*span)
        return _TextsInMemory(self._loaded[column.offsets], self._loaded[column.text], codes)

    def _load(self, index: RowSource, *sources: RowSource) -> bool:
        wanted = [each for each in sources if each not in self._loaded]
        nbytes = sum(each.nbytes for each in wanted)
        room = shares.GATHERED_TABLE(self._work.manager.available())
        if nbytes > min(room, (index.size + WINDOW) * _SPARSE):
            return False
        self._loaded |= {each: self._work.load(each) for each in wanted}
        return True


def _checked(codes: Array, count: int) -> Array:
    if len(codes) and not -1 <= int(codes.min()) <= int(codes.max()) < count:
        raise ValueError(f"a code is outside the {count} texts of its field; the store is damaged")
    return codes.astype(INT64, copy=False)


class _TextsInMemory:
    def __init__(self, offsets: Array, text: Array, codes: RowSource) -> None:
        self._offsets, self._text, self._codes = offsets, text, codes

    def lengths(self, begin: int, end: int) -> Array:
        return self._located(begin, end)[1]

    def rows(self, begin: int, end: int) -> Texts:
        codes, lengths = self._located(begin, end)
        text = np.empty(int(lengths.sum()), BYTE)
        routine(_SOURCE, "take_texts")(self._text, self._offsets, codes, len(codes), text)
        return Texts(text, lengths)

    def _located(self, begin: int, end: int) -> tuple[Array, Array]:
        codes = _checked(self._codes.rows(begin, end), len(self._offsets) - 1)
        return codes, self._offsets.take(codes + 1) - self._offsets.take(codes, mode="clip")


def _joined(column: TextColumn, codes: RowSource, work: Workspace) -> TextColumn:
    """Sort the requests by code, answer them in one sweep, and sort the answers back.

    Records have one size, so a text travels in pieces, each with the count of bytes still to come.
    """
    memory, what = work.manager, "looking up texts"
    width = int(np.clip(column.text.size // max(len(column), 1) // 8 * 8 + 8, 16, 1024))
    room, batch = shares.TWO_SORTS(memory.available()), page_bytes(memory)
    step = max(batch // (8 * width), 1)
    offsets, text = Spool(memory, INT64), Spool(memory, BYTE)
    offsets.append(np.zeros(1, INT64))
    with (
        memory.reserve(batch, what),
        Sorter(memory, room, [((), INT64), ((width,), BYTE)], what) as answers,
    ):
        with Sorter(memory, room, [((), INT64)], what, codes.size) as requests:
            for begin, end in spans(codes.size, step):
                requests.add(_checked(codes.rows(begin, end), len(column)), np.arange(begin, end))
            for wanted, places in requests.sorted():
                for begin, end in spans(len(wanted), max(batch // 64, 1)):
                    for record in _answers(
                        column, wanted[begin:end], places[begin:end], width, step
                    ):
                        answers.add(*record)
        for _, remaining, pieces in answers.sorted():
            for begin, end in spans(len(pieces), step):
                left = remaining[begin:end]
                used = np.minimum(left, width)
                offsets.append(text.count + np.cumsum(used)[left <= width])
                text.append(pieces[begin:end][np.arange(width, dtype=INT32) < used[:, None]])
    return TextColumn(offsets.finish(), text.finish(), "a scratch file")


def _answers(
    column: TextColumn, wanted: Array, places: Array, width: int, step: int
) -> Iterator[tuple[Array, Array, Array]]:
    """Records of place, bytes left and piece for the ascending codes `wanted`, `step` at a time."""
    if missing := int(wanted.searchsorted(0)):
        empty = np.broadcast_to(np.zeros(width, BYTE), (missing, width))
        yield places[:missing], np.zeros(missing, INT64), empty
    distinct, which = np.unique(wanted[missing:], return_inverse=True)
    done = 0
    for texts in column.select(distinct):
        first, last = which.searchsorted([done, done + len(texts)])
        local, done = which[first:last] - done, done + len(texts)
        bounds, askers = texts.offsets(), places[missing + first : missing + last]
        windows = sliding_window_view(np.concatenate([texts.text, np.zeros(width, BYTE)]), width)
        counts = np.maximum(-(-texts.lengths // width), 1)[local]
        before = np.cumsum(counts) - counts
        for low, high in runs(before // step):
            asker = np.arange(low, high).repeat(counts[low:high])
            piece = np.arange(before[low], before[low] + len(asker)) - before[asker]
            starts = bounds[local[asker]] + piece * width
            yield askers[asker], bounds[local[asker] + 1] - starts, windows[starts]
