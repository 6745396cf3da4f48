"""Copies to and from a GPU that overlap its kernels.

Kernels run on the caller's stream. Each slot of a pass has a stream for the pages that go to the
device, and one more stream brings results back. Events put them in order.
"""

from __future__ import annotations

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import cycle
from typing import TypeVar

from tiga.paging.read_ahead import read_ahead
from tiga.storage.device.accelerator import Accelerator, Event, Stream
from tiga.storage.device.memory import DeviceWorkspace
from tiga.storage.memory.buffers import Workspace

T = TypeVar("T")


def arriving(loads: Iterable[Callable[[], T]], depth: int, work: Workspace) -> Generator[T]:
    """`read_ahead`, for loads into arrays of `work`. Launch on a page before taking the next."""
    if isinstance(work, DeviceWorkspace):
        return _arriving(iter(loads), depth, work.accelerator)
    return read_ahead(loads, depth)


def _arriving(loads: Iterator[Callable[[], T]], depth: int, device: Accelerator) -> Generator[T]:
    def upload(load: Callable[[], T], stream: Stream, slot_is_free: Event) -> tuple[T, Event]:
        # A new thread is on GPU 0, and going back to its stream would take memory there.
        with device.selected(), device.using(stream):
            device.after(slot_is_free)
            return load(), device.record()

    # A load is taken only after the launch on the last page in its slot, which the event follows.
    streams = cycle([device.new_stream() for _ in range(depth + 1)])
    uploads = (partial(upload, load, next(streams), device.record()) for load in loads)
    with closing(read_ahead(uploads, depth)) as pages:
        for page, has_arrived in pages:
            device.after(has_arrived)
            yield page


class Departures:
    """Writes the results of each page while the kernel of the next one runs, if it `may_lag`."""

    def __init__(self, device: Accelerator, may_lag: bool) -> None:
        self._device, self._stream, self._may_lag = device, device.new_stream(), may_lag
        self._waiting: tuple[Callable[[], None], Event] | None = None

    def add(self, write: Callable[[], None]) -> None:
        """`write` reads what the latest launch computes."""
        latest = write, self._device.record()
        self.finish()
        self._waiting = latest
        if not self._may_lag:
            self.finish()

    def finish(self) -> None:
        if self._waiting:
            (write, is_computed), self._waiting = self._waiting, None
            with self._device.using(self._stream):
                self._device.after(is_computed)
                write()
