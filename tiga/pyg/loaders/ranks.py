"""Which of a loader's inputs this process takes, when a job has several.

A rank takes its share only if every rank uses the same loader. Otherwise the script has split its
seeds itself, or evaluates on one rank, and taking a share would silently lose the rest. Ranks find
that out through the job's key-value store, since a collective call would hang in just those cases.
"""

from __future__ import annotations

import os
import time
import warnings
from collections import Counter
from collections.abc import Callable
from functools import cache
from typing import Any, NamedTuple

import torch.distributed

dist: Any = torch.distributed  # a build without it has only `is_available`

PATIENCE = 20.0  # seconds that a rank waits for the others, once for each loader
_POLL = 0.01
_SCRIPT_SPLITS = "the script splits its seeds"


class Place(NamedTuple):
    rank: int
    ranks: int


ALONE = Place(0, 1)


def has_process_group() -> bool:
    return bool(dist.is_available() and dist.is_initialized())


def place_in_job() -> Place:
    if has_process_group():
        return Place(dist.get_rank(), dist.get_world_size())
    if dist.is_available() and dist.is_torchelastic_launched():
        return Place(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]))
    return ALONE


def _store() -> Any:
    inner = dist.group.WORLD.get_group_store() if has_process_group() else _launchers_store()
    return dist.PrefixStore(f"tiga/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}", inner)


@cache
def _launchers_store() -> Any:
    return next(dist.rendezvous("env://"))[0]


class Identity(NamedTuple):
    """Hashes of a loader's options, and of its graph and its inputs."""

    options: str
    inputs: str

    def key(self, stage: str, last: object) -> str:
        return f"{self.options}/{self.inputs}/{stage}/{last}"


_times_shared = Counter[Identity]()
"""That all ranks used a loader says nothing of the next one like it, so they meet again."""


class Agreement:
    """Whether the ranks share one loader. A single process never asks for its identity."""

    def __init__(self) -> None:
        self._all_made: bool | None = None
        self._all_use: bool | None = None

    def announce(self, identify: Callable[[], Identity]) -> None:
        """This rank has made the loader."""
        if has_process_group() and (place := place_in_job()).ranks > 1:
            _store().set(identify().key("made", place.rank), "")

    def place(self, identify: Callable[[], Identity], is_iterating: bool) -> Place:
        """Until a loop starts, it is enough that all the ranks have made the loader."""
        if (place := place_in_job()).ranks == 1:
            return ALONE
        if self._all_made is None:
            self._all_made = _meet(identify(), "made", place)
        if self._all_made and is_iterating and self._all_use is None:
            loader = identify()
            self._all_use = _meet(loader, f"used {_times_shared[loader]}", place)
            _times_shared[loader] += self._all_use
        return place if self._all_made and self._all_use is not False else ALONE


def _meet(loader: Identity, stage: str, place: Place) -> bool:
    """Whether all ranks reach the stage. The first verdict holds for all, so they always agree."""
    store, verdict = _store(), loader.key(stage, "verdict")
    store.set(loader.key(stage, place.rank), "")
    store.set(f"{loader.options}/in use/{place.rank}", loader.inputs)
    everyone = [loader.key(stage, rank) for rank in range(place.ranks)]
    deadline, proposal = time.monotonic() + PATIENCE, "alone"
    while not store.check([verdict]) and not _script_splits(store, loader.options, place):
        if store.check(everyone):
            proposal = "shared"
            break
        if time.monotonic() > deadline:
            warnings.warn(
                f"not every rank used this loader within {PATIENCE:.0f} s, so each that does gets "
                "all of its seeds; pass distributed=False if that is meant, or distributed=True "
                "to take a share without waiting",
                stacklevel=5,
            )
            break
        time.sleep(_POLL)
    return bool(store.compare_set(verdict, "", proposal) == b"shared")


def _script_splits(store: Any, options: str, place: Place) -> bool:
    """Whether any rank has seen the next one use its options with inputs that it does not have.

    Such a script was written for PyG's loaders, so from then on all behave as those do.
    """
    in_use = f"{options}/in use/{(place.rank + 1) % place.ranks}"
    if store.check([in_use]):
        theirs = Identity(options, store.get(in_use).decode())
        if not store.check([theirs.key("made", place.rank)]):
            store.set(_SCRIPT_SPLITS, "")
    return bool(store.check([_SCRIPT_SPLITS]))
