"""The ids of all edges on disk, in input order, with what is needed to choose a numbering."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from tiga.graphs.importing.chunks import INT64_RANGE, Ids
from tiga.graphs.importing.job import Job
from tiga.graphs.importing.strings import Strings
from tiga.graphs.importing.tape import Tape


class IdTape:
    """Batches of ids. One string among them, be it the very last, makes all of them strings."""

    def __init__(self, job: Job) -> None:
        self._tape = Tape(job.scratch_file())
        self.count = 0
        self.lowest, self.highest = INT64_RANGE[-1], INT64_RANGE[0]  # of the integers
        self.has_strings = False
        self.text_bytes = 0  # at most this much as strings
        self.largest_batch = (0, 0)  # the most ids, and the most text

    def append(self, ids: Ids) -> None:
        if isinstance(ids, Strings):
            self.has_strings = True
            text = ids.joined()
            self._tape.append(text)
            self._tape.append(ids.lengths)
            text_bytes = len(text)
        else:
            lowest, highest = int(ids.min()), int(ids.max())
            self.lowest, self.highest = min(self.lowest, lowest), max(self.highest, highest)
            self._tape.append(ids.astype(np.int32) if max(-lowest, highest) < 2**31 else ids)
            text_bytes = len(ids) * max(len(str(lowest)), len(str(highest)))
        self.count += len(ids)
        self.text_bytes += text_bytes
        self.largest_batch = (
            max(self.largest_batch[0], len(ids)),
            max(self.largest_batch[1], text_bytes),
        )

    def __iter__(self) -> Iterator[Ids]:
        arrays = iter(self._tape)
        for array in arrays:
            if array.dtype == np.uint8:
                yield Strings.packed(array, next(arrays))
            else:
                yield array.astype(np.int64, copy=False)

    def close(self) -> None:
        self._tape.close()
