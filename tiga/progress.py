"""Progress bars, which only a terminal shows, and only for work that takes a while."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

Advance = Callable[..., object]

DELAY = 0.5  # seconds
SHARE_ONLY = "{l_bar}{bar}| {elapsed}<{remaining}"
"""A `bar_format` for work whose units would mean nothing to a user."""


@contextmanager
def progress_bar(label: str, **style: Any) -> Iterator[Advance]:
    """A function that advances a bar, by one or by its argument. `style` is tqdm's."""
    if not (sys.stderr and sys.stderr.isatty()):
        yield lambda count=1: None
        return
    from tqdm import tqdm

    with tqdm(desc=label, delay=DELAY, leave=False, **style) as bar:
        yield bar.update
