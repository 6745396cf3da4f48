"""What is counted and checked as the edges pass, once their ids are rows."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.chunks import Origin
from tiga.graphs.importing.job import Job
from tiga.kernels.toolchain import routine

_SOURCE = Path(__file__).with_suffix(".c")
_WORD_BITS = 64


class Census:
    """Counts loops, and duplicates if a bit for each source fits where the readers were."""

    def __init__(self, num_src: int, num_dst: int, job: Job) -> None:
        words = num_src // _WORD_BITS + 1
        self._seen = np.zeros(words, np.uint64) if 8 * words <= job.reader_bytes // 2 else None
        self._totals = np.zeros(3, np.int64)
        self._is_square = num_src == num_dst

    def add(self, src: Array, dst: Array) -> None:
        """Edges grouped by destination."""
        src, dst = np.ascontiguousarray(src), np.ascontiguousarray(dst, np.int64)
        words = 0 if self._seen is None else len(self._seen)
        routine(_SOURCE, "count")(
            src, src.itemsize == 8, dst, len(dst), self._seen, words, self._totals
        )

    @property
    def loops(self) -> int | None:
        return int(self._totals[1]) if self._is_square else None

    @property
    def duplicates(self) -> int | None:
        return None if self._seen is None else int(self._totals[2])


class NodeKinds:
    """Refuses an id that headers such as `Person.id|Post.id` give to two kinds of node."""

    def __init__(self, origins: list[Origin], count: int, job: Job) -> None:
        kinds = {kind for origin in origins for kind in origin.kinds_of_nodes or ()}
        sets = job.array((len(kinds) + bool(kinds), count // _WORD_BITS + 1), np.uint64)
        sets[:] = 0
        self._sets = dict(zip([None, *kinds], sets, strict=False))

    def check(self, origin: Origin, ends: list[Array]) -> None:
        for kind, rows in zip(origin.kinds_of_nodes or (), ends, strict=False):
            if routine(_SOURCE, "claim")(rows, len(rows), self._sets[kind], self._sets[None]) < len(
                rows
            ):
                raise ValueError(
                    f"{origin.name} has an id that is both a {kind} and another kind of node; "
                    "pass bipartite=True to keep them apart"
                )
