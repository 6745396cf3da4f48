"""Scopes: the budget and the paging settings that work runs under."""

from __future__ import annotations

import resource
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path
from typing import Any, Literal, Self

from tiga.dtypes import CPU, Device, as_device
from tiga.storage.budgets import TIERS, MiB, auto_budget, parse_budget, parse_tiers
from tiga.storage.files.io import StrPath, Traffic, traffic
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.costs import Costs
from tiga.storage.memory.ledger import lock
from tiga.storage.settings import positive_integer, setting

PAGE_ROWS = 100_000
PREFETCH_DEPTH = 2
# An offload threshold may be as low as zero; the work on the graph still needs room.
_SMALLEST_IMPLIED_BUDGET = 64 * MiB


@dataclass(eq=False)
class ExecutionScope:
    """What `tg.execution` returns: a context manager, and the account of what ran under it."""

    memory: BufferManager
    device: Device = CPU
    page_rows: int | None = None
    prefetch_depth: int | None = None
    explicit: bool = False
    traffic: Traffic = field(default_factory=Traffic)
    _entered: set[object] = field(default_factory=set)  # each `with` that is open on it

    def __post_init__(self) -> None:
        self.costs = Costs(self.traffic)

    def __enter__(self) -> Self:
        """Other threads and tasks join the scope, and share its budget, by entering it too."""
        if current_scope().explicit:
            raise RuntimeError("tg.execution scopes do not nest; leave the outer one first")
        _entry.set(entered := self.activated())
        self._entered.add(entered)
        self.memory.pool.is_open, self.costs.stopped = True, None
        entered.__enter__()
        return self

    def __exit__(self, *exception: object) -> None:
        self._entered.remove(entered := _entry.get())
        entered.__exit__(None, None, None)
        if not self._entered:
            self.costs.stopped = time.perf_counter()
            self.retire()

    @contextmanager
    def activated(self) -> Iterator[Self]:
        """Run under this scope, whatever the current one is."""
        scope_token, traffic_token = active_scope.set(self), traffic.set(self.traffic)
        try:
            yield self
        finally:
            traffic.reset(traffic_token)
            active_scope.reset(scope_token)

    def drain(self) -> None:
        with lock:
            self.memory.drop_expendable()
            self.memory.pool.shrink_to(0)

    def retire(self) -> None:
        """Values may outlive their scope, but no later work is going to reuse their memory."""
        self.memory.pool.is_open = False
        self.memory.caches.clear()
        self.drain()

    def explain(self, *, reset: bool = False) -> str:
        """A table of the time and file traffic of all that ran under the scope, by kind of step.

        With `reset` the counts then start again, so that each call covers one epoch.
        """
        table = self.costs.table()
        if reset:
            self.costs.reset()
        return table

    def memory_report(self) -> dict[str, Any]:
        """What the buffers created under this scope use and have used, in bytes by tier."""
        memory = self.memory
        ledgers = {
            "device": [each.ledger for each in memory.devices.values()],
            "host-pinned": [memory.pinned],
            "ram": [memory.ram],
            "nvme": [memory.disk],
        }
        return {
            "scope": "buffers, pages and scratch files that Tiga created under this scope",
            "excludes": [
                "NumPy and Torch arrays that the caller owns",
                "files that the caller names",
                "the interpreter, libraries and compiled kernels",
            ],
            "live_bytes": {tier: sum(x.used for x in ledgers[tier]) for tier in TIERS},
            "peak_bytes": {tier: sum(x.peak for x in ledgers[tier]) for tier in TIERS},
            "budget_bytes": dict(memory.limits),
            "pooled_bytes": memory.pool.nbytes,
            "automatic_tensor_eviction": memory.lru,
            "eviction_policy": "lru" if memory.lru else "error",
            "evictions": memory.evictions,
            "restores": memory.restores,
            "peak_rss_bytes": _peak_rss(),
            "bytes_read": self.traffic.bytes_read,
            "bytes_written": self.traffic.bytes_written,
        }


active_scope: ContextVar[ExecutionScope | None] = ContextVar("scope", default=None)
_entry: ContextVar[AbstractContextManager[object]] = ContextVar("entry")
_offload_threshold: ContextVar[int | None] = ContextVar("offload_threshold", default=None)


def execution(
    *,
    device: str | Device | None = "cpu",
    memory: Mapping[str, int | str] | None = None,
    spill_dir: StrPath | None = None,
    page_rows: int = PAGE_ROWS,
    prefetch_depth: int = PREFETCH_DEPTH,
    eviction: Literal["error", "lru"] = "error",
) -> ExecutionScope:
    """A scope whose values are computed within `memory`, a budget for each tier.

    With `eviction="error"`, a value that must be held and does not fit raises MemoryError.
    With `"lru"` it goes to `spill_dir`, as do the values that were used least recently.
    """
    if eviction not in ("error", "lru"):
        raise ValueError(f"eviction is 'error' or 'lru', not {eviction!r}")
    if eviction == "lru" and spill_dir is None:
        raise ValueError("eviction='lru' needs a spill_dir to write to")
    page_rows = positive_integer(page_rows, "page_rows")
    prefetch_depth = positive_integer(prefetch_depth, "prefetch_depth")
    manager = BufferManager(
        parse_tiers({} if memory is None else memory),
        lru=eviction == "lru",
        spill_dir=None if spill_dir is None else Path(spill_dir).absolute(),
    )
    return ExecutionScope(
        manager,
        as_device(device or CPU),
        None if page_rows == PAGE_ROWS else page_rows,  # a default yields to the environment
        None if prefetch_depth == PREFETCH_DEPTH else prefetch_depth,
        explicit=True,
    )


def current_scope() -> ExecutionScope:
    return active_scope.get() or _default_scope(setting("TIGA_GRAPH_RAM_BUDGET"))


@cache
def _default_scope(text: str) -> ExecutionScope:
    budget = max(_environment_budget(text), _SMALLEST_IMPLIED_BUDGET) if text else auto_budget()
    return ExecutionScope(BufferManager({"ram": budget}), traffic=traffic.get())


@contextmanager
def ram_budget(budget: int | str | None) -> Iterator[ExecutionScope]:
    """The current scope with a RAM budget of its own and LRU, or unchanged for None."""
    outer = current_scope()
    if budget is None:
        yield outer
        return
    limits = outer.memory.limits | {"ram": parse_budget(budget)}
    manager = BufferManager(limits, spill_dir=outer.memory.spill_dir)
    outer.drain()
    with replace(outer, memory=manager, _entered=set()).activated() as inner:
        inner.costs = outer.costs
        try:
            yield inner
        finally:
            inner.retire()


@contextmanager
def auto_offload(ram: int | str) -> Iterator[None]:
    """Write each new graph whose CSR is larger than `ram` to disk, and page it from there.

    Outside `tg.execution`, `ram` is also the RAM budget, though never less than 64 MiB.
    """
    if isinstance(ram, str) and ram != "auto":
        raise ValueError(
            f"auto_offload takes bytes or 'auto'; tg.execution takes sizes like {ram!r}"
        )
    threshold = parse_budget(ram)
    implied = None if current_scope().explicit else max(threshold, _SMALLEST_IMPLIED_BUDGET)
    token = _offload_threshold.set(threshold)
    try:
        with ram_budget(implied):
            yield
    finally:
        _offload_threshold.reset(token)


def offload_threshold() -> int | None:
    """The CSR size above which the user wants graphs on disk, if they have said."""
    if (threshold := _offload_threshold.get()) is not None:
        return threshold
    text = setting("TIGA_GRAPH_RAM_BUDGET")
    return _environment_budget(text) if text else None


def _environment_budget(text: str) -> int:
    try:
        return parse_budget(text)
    except ValueError as error:
        raise ValueError(f"TIGA_GRAPH_RAM_BUDGET: {error}") from None


def _peak_rss() -> int:
    # On Linux, getrusage also counts what the parent held when it started this process.
    if sys.platform == "linux":
        status = Path("/proc/self/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
