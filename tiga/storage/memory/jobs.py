"""Threads that share a budget: each job waits until those before it leave it enough."""

from __future__ import annotations

import os
import threading
from contextvars import ContextVar, Token
from typing import Any

from tiga.storage.budgets import MiB
from tiga.storage.files.io import traffic
from tiga.storage.memory.ledger import lock
from tiga.storage.memory.scope import ExecutionScope, active_scope

_queue: list[Job] = []  # running or waiting, in order of arrival
_running: ContextVar[Job | None] = ContextVar("job", default=None)
os.register_at_fork(after_in_child=_queue.clear)


class Job:
    """Runs a `with` block under `scope`, on data of `nbytes` in all.

    Jobs with room to spare run at once. Otherwise they take turns, so that each plans with the
    whole budget: out of core, half the memory costs more than twice the time. A job on no data
    never waits, and neither does one inside another.
    """

    def __init__(self, scope: ExecutionScope, nbytes: int) -> None:
        self._scope = scope
        self._claim = nbytes and 4 * nbytes + MiB  # for copies, indices and sort buffers
        self._unfinished = threading.Lock()  # unlike an Event, Ctrl-C cannot leave it locked
        self._tokens: tuple[Token[Any], ...] = ()

    def __enter__(self) -> None:
        scope, job = self._scope, _running.get()
        if self._claim and job is None:
            with lock:
                job, earlier = self, _queue.copy()
                self._unfinished.acquire()
                _queue.append(self)
            if earlier:
                self._wait_for([each for each in earlier if each._scope.memory is scope.memory])
        self._tokens = active_scope.set(scope), traffic.set(scope.traffic), _running.set(job)

    def __exit__(self, *exception: object) -> None:
        for token in self._tokens:
            token.var.reset(token)
        if self in _queue:
            _queue.remove(self)
            self._unfinished.release()

    def _wait_for(self, earlier: list[Job]) -> None:
        try:
            while earlier and sum(job._claim for job in (*earlier, self)) > self._room():
                with earlier.pop(0)._unfinished:
                    pass
        except BaseException:
            self.__exit__()
            raise

    def _room(self) -> int:
        """A GPU's budget is apart from the RAM, so jobs take turns if there is one."""
        memory = self._scope.memory
        return 0 if "device" in memory.limits else memory.available()
