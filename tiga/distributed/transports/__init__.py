"""What carries bytes between ranks. A package adds one under the `tiga.transport` entry points."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from importlib.metadata import entry_points
from numbers import Real
from typing import Any, Protocol, runtime_checkable

from tiga.dtypes import Array

TIMEOUT = 30.0  # seconds

Messages = Mapping[int, Array]
"""By the other rank: a contiguous vector of at least one uint8."""


@runtime_checkable
class NeighborTransport(Protocol):
    """Moves bytes between ranks. It may also have a `close()`, and a `schedule` for the trace."""

    rank: int
    world_size: int

    def exchange(self, sends: Messages, receives: Messages) -> None:
        """Send each of `sends` and fill each of `receives`, all at once.

        The messages from one rank to another arrive in order, and both know their lengths.
        It raises TimeoutError or ConnectionError rather than wait for a rank without end.
        """


def open_transport(name: str, **options: Any) -> NeighborTransport:
    installed = entry_points(group="tiga.transport")
    if name not in installed.names:
        known = ", ".join(sorted(installed.names)) or "none, so install Tiga with pip"
        raise ValueError(f"there is no transport {name!r}; the installed ones are: {known}")
    transport: NeighborTransport = installed[name].load()(**options)
    return transport


def checked_timeout(timeout: object) -> float:
    if (
        isinstance(timeout, bool)
        or not isinstance(timeout, Real)
        or not 0 < float(timeout) < math.inf
    ):
        raise ValueError(f"timeout must be a finite, positive number of seconds, not {timeout!r}")
    return float(timeout)


def timed_out(rank: int, peers: Iterable[int], timeout: float) -> TimeoutError:
    return TimeoutError(
        f"rank {rank} waited {timeout:g} s for {listed(peers)}. "
        "If no rank has stopped and one is only slow, raise the transport's timeout"
    )


def lost(rank: int, peers: Iterable[int]) -> ConnectionError:
    return ConnectionError(
        f"rank {rank} lost its connection to {listed(peers)}; see that rank's output for why"
    )


def wrong_length(peer: int, expected: int) -> ConnectionError:
    return ConnectionError(
        f"rank {peer} sent a message that has not the {expected} bytes expected; "
        "all ranks must make the same calls in the same order"
    )


def listed(ranks: Iterable[int]) -> str:
    numbers = sorted(set(ranks))
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers))}"
