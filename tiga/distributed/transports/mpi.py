"""MPI, through mpi4py."""

from __future__ import annotations

import atexit
import os
import sys
import time
from typing import Any

from tiga.distributed.placement import is_count
from tiga.distributed.transports import (
    TIMEOUT,
    Messages,
    checked_timeout,
    lost,
    timed_out,
    wrong_length,
)
from tiga.extras import require

_SPIN = 0.002  # seconds of polling before a wait starts to sleep
_LONGEST_SLEEP = 0.001


class MpiTransport:
    """Messages with `tag` on `communicator`, by default `MPI.COMM_WORLD`."""

    def __init__(self, *, communicator: Any = None, tag: int = 0, timeout: float = TIMEOUT) -> None:
        self.timeout = checked_timeout(timeout)
        self._mpi = mpi = require("mpi4py.MPI", "the transport 'mpi'")
        self._communicator = mpi.COMM_WORLD if communicator is None else communicator
        if not isinstance(self._communicator, mpi.Intracomm):
            raise TypeError(f"communicator must be an mpi4py.MPI.Intracomm, not {communicator!r}")
        largest = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        if not is_count(tag) or tag > largest:
            raise ValueError(f"tag must be an integer from 0 to {largest}, not {tag!r}")
        self._tag = tag
        self.rank: int = self._communicator.rank
        self.world_size: int = self._communicator.size

    def exchange(self, sends: Messages, receives: Messages) -> None:
        communicator, tag, peers = self._communicator, self._tag, [*receives, *sends]
        requests = [communicator.Irecv(into, peer, tag) for peer, into in receives.items()]
        requests += [communicator.Isend(data, peer, tag) for peer, data in sends.items()]
        statuses = [self._mpi.Status() for _ in requests]
        try:
            self._wait(requests, statuses, peers)
        except BaseException:
            for request in filter(None, requests[: len(receives)]):
                request.Cancel()
            atexit.register(self._abort_if_crashing, requests)  # MPI may still use their buffers
            raise
        for (peer, into), status in zip(receives.items(), statuses, strict=False):
            if status.count != into.nbytes:
                raise wrong_length(peer, into.nbytes)

    def _abort_if_crashing(self, unfinished: object) -> None:
        """Finalizing MPI would wait for the very rank that has stopped answering."""
        if hasattr(sys, "last_value") and not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Abort(1)

    def _wait(self, requests: list[Any], statuses: list[Any], peers: list[int]) -> None:
        """MPI has no wait with a timeout, so this polls."""
        started = time.monotonic()
        for request, status, peer in zip(requests, statuses, peers, strict=True):
            try:
                while not request.Test(status):
                    waited = time.monotonic() - started
                    if waited > self.timeout:
                        raise timed_out(self.rank, [peer], self.timeout)
                    if waited < _SPIN:
                        os.sched_yield()
                    else:
                        time.sleep(min(waited / 64, _LONGEST_SLEEP))
            except self._mpi.Exception as error:
                raise lost(self.rank, [peer]) from error
