"""Threads that share a budget: each job waits until those before it leave it enough."""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar, Token
from time import perf_counter
from typing import Any

from tiga.storage.budgets import MiB
from tiga.storage.files.io import traffic
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scope import ExecutionScope, active_scope

_Ticket = tuple[BufferManager, int, threading.Lock]
"""A budget, a claim on it, and a lock that is held until the job ends."""

_queue: list[_Ticket] = []  # running or waiting, in order of arrival
_innermost: ContextVar[Job | None] = ContextVar("innermost_job", default=None)
os.register_at_fork(after_in_child=_queue.clear)


class Job:
    """Runs a `with` block under `scope`, on data of `nbytes` in all.

    Jobs with room to spare run at once. Otherwise they take turns, so that each plans with the
    whole budget: out of core, half the memory costs more than twice the time. A job on no data
    never waits, and neither does one inside another.

    Its time and traffic, less those of the jobs inside it, go to the scope's costs under `kind`.
    """

    def __init__(self, scope: ExecutionScope, nbytes: int, kind: str = "copy") -> None:
        self._scope, self._kind = scope, kind
        self._claim = nbytes and 4 * nbytes + MiB  # for copies, indices and sort buffers
        self._ticket: _Ticket | None = None
        self._has_turn = False  # its own, or that of a job around it
        self._tokens: tuple[Token[Any], ...] = ()

    def __enter__(self) -> None:
        scope, outer = self._scope, _innermost.get()
        inherits_turn = outer is not None and outer._has_turn
        self._has_turn = inherits_turn or bool(self._claim)
        if self._claim and not inherits_turn:
            # A new lock for each run, since others may still be about to wait for the last one.
            unfinished = threading.Lock()  # Ctrl-C could leave an Event locked inside
            unfinished.acquire()
            with lock:
                self._ticket, earlier = (scope.memory, self._claim, unfinished), _queue.copy()
                _queue.append(self._ticket)
            if earlier:
                self._wait_for([each for each in earlier if each[0] is scope.memory])
        self._tokens = active_scope.set(scope), traffic.set(scope.traffic), _innermost.set(self)
        self._outer, moved = outer, scope.traffic
        self._before = perf_counter(), moved.bytes_read, moved.bytes_written

    def __exit__(self, *exception: object) -> None:
        tokens, self._tokens = self._tokens, ()
        for token in tokens:
            token.var.reset(token)
        if (ticket := self._ticket) and ticket in _queue:
            _queue.remove(ticket)
            ticket[2].release()
        if not tokens:  # it was interrupted while it waited
            return
        (started, read, written), moved = self._before, self._scope.traffic
        seconds, outer, self._outer = perf_counter() - started, self._outer, None
        read, written = moved.bytes_read - read, moved.bytes_written - written
        cost = self._scope.costs.by_kind[self._kind]
        cost.steps += 1
        cost.seconds += seconds
        cost.bytes_read += read
        cost.bytes_written += written
        if outer and outer._scope.costs is self._scope.costs:
            began, had_read, had_written = outer._before  # as if it had started that much later
            outer._before = began + seconds, had_read + read, had_written + written

    def _wait_for(self, earlier: list[_Ticket]) -> None:
        try:
            while earlier and self._claim + sum(claim for _, claim, _ in earlier) > self._room():
                with earlier.pop(0)[2]:
                    pass
        except BaseException:
            self.__exit__()
            raise

    def _room(self) -> int:
        """A GPU's budget is apart from the RAM, so jobs take turns if there is one."""
        memory = self._scope.memory
        return 0 if "device" in memory.limits else memory.available()
