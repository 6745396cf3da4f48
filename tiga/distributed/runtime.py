"""`DistributedRuntime`: the scope in which placed graphs can be used."""

from __future__ import annotations

import time
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, closing, contextmanager
from contextvars import ContextVar
from types import TracebackType
from typing import Any, Self

from tiga.distributed import halo_maps
from tiga.distributed.halo_maps import Bytes, HaloBuffer, HaloMap
from tiga.distributed.team import Flow, Team
from tiga.distributed.transports import NeighborTransport, open_transport
from tiga.storage.settings import positive_integer

_active: ContextVar[DistributedRuntime | None] = ContextVar("runtime", default=None)


class DistributedRuntime:
    """A context manager, inside which calls on a placed graph communicate through `transport`.

    If an exception leaves it on one rank, the others raise at their next distributed call.
    """

    def __init__(self, transport: NeighborTransport, *, progress_threads: int = 1) -> None:
        self.progress_threads = positive_integer(progress_threads, "progress_threads")
        self.transport, self._team = transport, Team(transport)
        self._trace: dict[str, Any] | None = None
        self._threads = ThreadPoolExecutor(progress_threads, "tiga-halo")
        self._latest: list[Future[HaloBuffer]] = []  # the exchange that was started last, if any
        self._cleanup, self._has_ended = ExitStack(), False

    @classmethod
    def from_provider(cls, name: str, *, progress_threads: int = 1, **options: Any) -> Self:
        """A runtime on `"mpi"`, `"torch"`, `"nccl"`, `"tcp"` or a plug-in, which it also closes."""
        positive_integer(progress_threads, "progress_threads")
        transport: Any = open_transport(name, **options)
        runtime = cls(transport, progress_threads=progress_threads)
        if hasattr(transport, "close"):
            runtime._cleanup.enter_context(closing(transport))
        return runtime

    def __enter__(self) -> Self:
        self._check_open()
        self._cleanup.callback(_active.reset, _active.set(self))
        return self

    def __exit__(
        self, kind: object, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        with self._cleanup:
            self._has_ended = True
            self._threads.shutdown()
            if isinstance(error, Exception | SystemExit):  # an interrupt is not kept waiting
                self._team.leave(error)

    def exchange_halo(
        self, halo: HaloMap, owned_data: Bytes, *, element_bytes: int
    ) -> Future[HaloBuffer]:
        """Start `tg.exchange_halo` on a progress thread. Leave `owned_data` alone until it is done.

        The messages of several exchanges travel in the order in which those were started.
        """
        self._check_open()
        rows = halo_maps.owned_rows(self._team, halo, owned_data, element_bytes)

        def exchange(earlier: list[Future[HaloBuffer]]) -> HaloBuffer:
            try:
                sends = halo_maps.pack(halo, rows)
            finally:
                wait(earlier)
            return halo_maps.exchange_packed(self._team, halo, sends, element_bytes)

        self._latest = [self._threads.submit(exchange, self._latest)]
        return self._latest[0]

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        with self.team.collective("waiting at a barrier"):
            pass

    @property
    def last_execution_trace(self) -> dict[str, Any] | None:
        """The times and the traffic of the latest call on a placed graph; None before the first."""
        return self._trace

    @property
    def traffic(self) -> dict[str, int]:
        """`bytes_sent`, `bytes_received` and `messages_sent` so far, with plans and gradients."""
        return self._team.flow._asdict()

    @property
    def team(self) -> Team:
        """The ranks, once the progress threads have finished with them."""
        self._check_open()
        wait(self._latest)
        return self._team

    @contextmanager
    def recorded(self) -> Iterator[None]:
        """Make what runs inside the `last_execution_trace`."""
        team, started = self.team, time.perf_counter()
        flow, seconds = team.flow, team.seconds
        yield
        total, exchange = time.perf_counter() - started, team.seconds - seconds
        moved = Flow(*(now - then for now, then in zip(team.flow, flow, strict=True)))
        self._trace = {
            "schedule": getattr(self.transport, "schedule", "host-staged-serialized"),
            "rank": team.rank,
            "world_size": team.size,
            "exchange_ms": 1000 * exchange,
            "compute_ms": 1000 * (total - exchange),
            "total_ms": 1000 * total,
            "measured_overlap_ms": 0.0,
            **moved._asdict(),
        }

    def _check_open(self) -> None:
        if self._has_ended:
            raise RuntimeError(
                "this DistributedRuntime has ended; make all distributed calls, "
                "and take their gradients, inside its `with` block"
            )


def active_runtime() -> DistributedRuntime:
    if (runtime := _active.get()) is None:
        raise RuntimeError(
            "a placed graph needs an active DistributedRuntime; use it inside "
            "`with tg.DistributedRuntime.from_provider(...)`, or use the graph without .halo()"
        )
    return runtime
