"""Which inputs make up each batch of an epoch."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.sampling.sampler import shuffled
from tiga.pyg.loaders.ranks import Place


@dataclass(frozen=True)
class Schedule:
    """Rank `r` of `n` has every `n`th of `count` inputs, and as many batches as the others."""

    count: int
    batch_size: int
    drop_last: bool
    place: Place

    def __len__(self) -> int:
        together = self.batch_size * self.place.ranks
        return self.count // together if self.drop_last else -(-self.count // together)

    def batches(self, shuffle_key: int | None) -> Iterator[Array]:
        """A rank that would lack a batch shortens the one before, or else repeats an input."""
        (rank, ranks), size, total = self.place, self.batch_size, len(self)
        own = len(range(rank, self.count, ranks))
        usable, begin = max(own, total), 0
        for later in reversed(range(total)):
            turns = np.arange(begin, begin := min(begin + size, usable - later)) % max(own, 1)
            if shuffle_key is not None and own:
                turns = shuffled(turns, own, shuffle_key)
            yield (rank + ranks * turns) % self.count
