"""The account of one memory tier, and reservations against it."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable
from typing import Self

from tiga.storage.budgets import UNLIMITED, format_bytes

# One lock for all accounts and pools. It is re-entrant because the garbage collector may release
# a reservation at any point, also while this thread makes another.
lock = threading.RLock()
os.register_at_fork(
    before=lock.acquire,
    after_in_parent=lock.release,
    after_in_child=lock._at_fork_reinit,  # type: ignore[attr-defined]
)


class Ledger:
    def __init__(self, medium: str, limit: int | None, advice: str) -> None:
        self.medium, self.limit, self.advice = medium, limit, advice
        self.used = 0
        self.peak = 0
        self.make_room: Callable[[int], None] = lambda nbytes: None

    @property
    def free(self) -> int:
        return UNLIMITED if self.limit is None else self.limit - self.used

    def fits(self, nbytes: int) -> bool:
        return self.limit is None or self.used + nbytes <= self.limit

    def charge(self, nbytes: int, what: str) -> None:
        with lock:
            if nbytes > 0:
                self.make_room(nbytes)
                if self.limit is not None and self.used + nbytes > self.limit:
                    raise self.shortage(nbytes, what)
            self.used += nbytes
            self.peak = max(self.peak, self.used)

    def shortage(self, nbytes: int, what: str, advice: str | None = None) -> MemoryError:
        return MemoryError(
            f"{what} needs {format_bytes(nbytes)} of {self.medium}; {format_bytes(self.used)} of "
            f"the {format_bytes(self.limit or 0)} budget is in use. {advice or self.advice}"
        )


class Reservation:
    """Bytes set aside in a tier until they are released, or until this object is dropped."""

    def __init__(self, ledger: Ledger, nbytes: int, what: str) -> None:
        self._ledger, self._what = ledger, what
        self.nbytes = 0
        self.resize(nbytes)

    def resize(self, nbytes: int) -> None:
        with lock:
            self._ledger.charge(nbytes - self.nbytes, self._what)
            self.nbytes = nbytes

    def release(self) -> None:
        if self.nbytes:
            self.resize(0)

    __del__ = release

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.release()
