"""Where a scope's time and bytes went: one line for each kind of step, however many have run."""

from __future__ import annotations

import time
from collections import defaultdict
from dataclasses import astuple, dataclass

from tiga.storage.budgets import MiB
from tiga.storage.files.io import Traffic


@dataclass
class Cost:
    steps: int = 0
    seconds: float = 0.0
    bytes_read: int = 0
    bytes_written: int = 0


class Costs:
    """What has been spent since the last `reset`. `traffic` counts the scope's bytes."""

    def __init__(self, traffic: Traffic) -> None:
        self.by_kind: defaultdict[str, Cost] = defaultdict(Cost)
        self._traffic = traffic
        self.reset()

    def reset(self) -> None:
        self.by_kind.clear()
        self._start = time.perf_counter(), self._traffic.bytes_read, self._traffic.bytes_written
        self.stopped: float | None = None  # when the scope was left

    def table(self) -> str:
        """The slowest kind first. What no step accounts for is the rest of the program's."""
        rows = sorted(self.by_kind.copy().items(), key=lambda row: -row[1].seconds)
        started, read, written = self._start
        steps = [
            sum(each) for each in zip(astuple(Cost()), *(astuple(x) for _, x in rows), strict=True)
        ]
        total = Cost(
            steps[0],
            max((self.stopped or time.perf_counter()) - started, steps[1]),
            self._traffic.bytes_read - read,
            self._traffic.bytes_written - written,
        )
        rest = Cost(*(max(a - b, 0) for a, b in zip(astuple(total), steps, strict=True)))
        lines = [
            f"{'':28}{'steps':>8}{'seconds':>10}{'share':>7}{'MiB read':>12}{'MiB written':>13}"
        ]
        lines += [
            f"{kind:28}{x.steps or '':>8}{x.seconds:10.3f}{x.seconds / (total.seconds or 1):7.0%}"
            f"{x.bytes_read / MiB:12,.1f}{x.bytes_written / MiB:13,.1f}"
            for kind, x in [*rows, ("outside these steps", rest), ("total", total)]
        ]
        return "\n".join(lines)
