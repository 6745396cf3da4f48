"""Runs two contenders, each in a process of its own: checks them, then times them in turn."""

import multiprocessing
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import psutil

SAMPLE = 1 << 20  # elements of each result that are compared
SETTLE = 0.1  # seconds, for the other side's idle threads to stop spinning


@dataclass(frozen=True)
class Measure:
    """A figure of a row's own, for which less is better: its floor and goal are upper limits."""

    unit: str
    of: Callable  # takes the row's `Outcome`
    floor: float
    goal: float


@dataclass(frozen=True)
class Row:
    """A contender takes a workload and returns a function that does the work once."""

    name: str
    peer_name: str
    ours: Callable
    peer: Callable
    scale: int = 20
    edges: int = 1 << 24
    floor: float | None = None
    goal: float | None = None
    moved: Callable | None = None  # the least bytes that the work must move, for a workload
    limit: str = "memory"  # the bandwidth that those bytes are compared with
    needs: Callable = lambda workload: workload.store()
    kinds: tuple = ("uniform", "rmat")
    long: bool = False  # one run takes minutes, so the checked run is also the timed one
    measure: Measure | None = None
    option: str | None = None  # of the command line, without which the row is skipped


@dataclass
class Side:
    seconds: list = field(default_factory=list)
    first_seconds: float = 0.0  # with compiling, and with building what later runs reuse
    peak_rss: int = 0
    disk_bytes: int = 0  # read from the device in the last run
    traffic: int = 0  # the most that a run read and wrote, the first too, as the system counts it


@dataclass
class Outcome:
    row: Row
    workload: object
    ours: Side
    peer: Side

    @property
    def ratios(self):
        return [
            peer / ours for ours, peer in zip(self.ours.seconds, self.peer.seconds, strict=True)
        ]


def peak_rss(pid="self"):
    return int(Path(f"/proc/{pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def _sample(value):
    """Evenly spread elements. A function stands for a result that takes work to fetch."""
    value = value() if callable(value) else value
    flat = (value.detach().numpy() if hasattr(value, "numpy") else np.asarray(value)).reshape(-1)
    return flat[:: len(flat) // SAMPLE | 1].astype(np.float64)


def _serve(contender, workload, pipe):
    run = contender(workload)
    process = psutil.Process(getattr(run, "pid", None))  # another process may do its work
    pipe.send("ready")
    while (wants_result := pipe.recv()) is not None:
        before, started = process.io_counters(), time.perf_counter()
        result = run()
        seconds, after = time.perf_counter() - started, process.io_counters()
        read = after.read_bytes - before.read_bytes
        traffic = after.read_chars + after.write_chars - before.read_chars - before.write_chars
        rss, parts = peak_rss(process.pid), result if isinstance(result, tuple) else (result,)
        samples = [_sample(part) for part in parts] if wants_result else None
        pipe.send((seconds, rss, read, traffic, samples))
        del result, parts
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # fetching a result is not counted


def compare(row, workload, repeats):
    row.needs(workload)
    context, pipes, workers = multiprocessing.get_context("spawn"), [], []
    sides = Side(), Side()

    def receive(index):
        try:
            return pipes[index].recv()
        except EOFError:
            workers[index].join()
            name, code = ("Tiga", row.peer_name)[index], workers[index].exitcode
            raise RuntimeError(f"{row.name}: the process of {name} ended with {code}") from None

    def run(index, wants_result=False):
        time.sleep(SETTLE)
        pipes[index].send(wants_result)
        seconds, rss, sides[index].disk_bytes, traffic, result = receive(index)
        sides[index].traffic = max(sides[index].traffic, traffic)
        sides[index].peak_rss = max(sides[index].peak_rss, rss)
        return seconds, result

    try:
        for contender in (row.ours, row.peer):
            pipe, theirs = context.Pipe()
            workers.append(context.Process(target=_serve, args=(contender, workload, theirs)))
            workers[-1].start()
            theirs.close()
            pipes.append(pipe)
        for index in (0, 1):
            receive(index)
        (sides[0].first_seconds, ours), (sides[1].first_seconds, peers) = (
            run(i, True) for i in (0, 1)
        )
        for actual, expected in zip(ours, peers, strict=True):
            scale = np.abs(expected).mean()
            np.testing.assert_allclose(actual, expected, 2e-3, 1e-3 * scale, err_msg=row.name)
        for side in sides:
            side.seconds += [side.first_seconds] * row.long
        for _ in range(0 if row.long else repeats):
            for index, side in enumerate(sides):
                side.seconds.append(run(index)[0])
        for pipe, worker in zip(pipes, workers, strict=True):
            pipe.send(None)
            worker.join()
    finally:
        for worker in workers:
            worker.kill()
    return Outcome(row, workload, *sides)
