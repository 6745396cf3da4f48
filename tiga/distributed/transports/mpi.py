"""MPI, through mpi4py."""

from __future__ import annotations

import atexit
import ctypes
import importlib
import os
import sys
import time
from contextlib import suppress
from types import ModuleType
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
from tiga.kernels.toolchain import load_library

_SPIN = 0.002  # seconds of polling before a wait starts to sleep
_LONGEST_SLEEP = 0.001


def _import_mpi() -> ModuleType:
    """mpi4py's wheel wants MPICH's library as libmpi.so.12, and Debian has it as libmpich.so.12."""
    try:
        return require("mpi4py.MPI", "the transport 'mpi'")
    except ModuleNotFoundError:
        raise
    except (ImportError, RuntimeError) as error:
        with suppress(OSError):
            ctypes.CDLL("libmpich.so.12", ctypes.RTLD_GLOBAL)
            load_library("int tiga_alias;", "-Wl,-soname,libmpi.so.12")  # answers to that name
            return importlib.import_module("mpi4py.MPI")
        raise RuntimeError(
            "the transport 'mpi' needs an MPI library, and mpi4py found none; "
            "install MPICH or Open MPI"
        ) from error


class MpiTransport:
    """Messages with `tag` on a duplicate of `communicator`, by default `MPI.COMM_WORLD`.

    So they never meet the program's own. All ranks of the communicator open it together.
    """

    def __init__(self, *, communicator: Any = None, tag: int = 0, timeout: float = TIMEOUT) -> None:
        self.timeout = checked_timeout(timeout)
        self._mpi = mpi = _import_mpi()
        communicator = mpi.COMM_WORLD if communicator is None else communicator
        if not isinstance(communicator, mpi.Intracomm):
            raise TypeError(f"communicator must be an mpi4py.MPI.Intracomm, not {communicator!r}")
        largest = mpi.COMM_WORLD.Get_attr(mpi.TAG_UB)
        if not is_count(tag) or tag > largest:
            raise ValueError(f"tag must be an integer from 0 to {largest}, not {tag!r}")
        self._tag = tag
        self.rank: int = communicator.rank
        self.world_size: int = communicator.size
        self._communicator, request = communicator.Idup()
        self._has_failed = False
        others = [rank for rank in range(self.world_size) if rank != self.rank]
        self._wait([request], [others], receives=0)

    def close(self) -> None:
        # After a failure, a late message could reach the communicator that reused this one's id.
        if self._communicator and not self._has_failed and not self._mpi.Is_finalized():
            self._communicator.Free()

    def exchange(self, sends: Messages, receives: Messages) -> None:
        communicator, tag, peers = self._communicator, self._tag, [*receives, *sends]
        requests = [communicator.Irecv(into, peer, tag) for peer, into in receives.items()]
        requests += [communicator.Isend(data, peer, tag) for peer, data in sends.items()]
        statuses = self._wait(requests, [[peer] for peer in peers], len(receives))
        for (peer, into), status in zip(receives.items(), statuses, strict=False):
            if status.count != into.nbytes:
                raise wrong_length(peer, into.nbytes)

    def _abort_if_crashing(self, unfinished: object) -> None:
        """Finalizing MPI would wait for the very rank that has stopped answering."""
        if hasattr(sys, "last_value") and not self._mpi.Is_finalized():
            self._mpi.COMM_WORLD.Abort(1)

    def _wait(self, requests: list[Any], peers: list[list[int]], receives: int) -> list[Any]:
        """The status of each request. The first `receives` are cancelled if one fails."""
        statuses = [self._mpi.Status() for _ in requests]
        try:
            self._poll(requests, statuses, peers)
        except BaseException:
            self._has_failed = True
            for request in filter(None, requests[:receives]):
                request.Cancel()
            atexit.register(self._abort_if_crashing, requests)  # MPI may still use their buffers
            raise
        return statuses

    def _poll(self, requests: list[Any], statuses: list[Any], peers: list[list[int]]) -> None:
        """MPI has no wait with a timeout, so this polls."""
        started = time.monotonic()
        for request, status, ranks in zip(requests, statuses, peers, strict=True):
            try:
                while not request.Test(status):
                    waited = time.monotonic() - started
                    if waited > self.timeout:
                        raise timed_out(self.rank, ranks, self.timeout)
                    if waited < _SPIN:
                        os.sched_yield()
                    else:
                        time.sleep(min(waited / 64, _LONGEST_SLEEP))
            except self._mpi.Exception as error:
                raise lost(self.rank, ranks) from error
