"""A bar for one sweep, which on a large graph takes minutes."""

from __future__ import annotations

from collections.abc import Iterator

from tiga.graphs.sweeping import Page, Sweep
from tiga.progress import SHARE_ONLY, progress_bar


def shown(sweep: Sweep, rows: int, label: str) -> Iterator[Page]:
    with progress_bar(label, total=rows, bar_format=SHARE_ONLY) as advance:
        for page in sweep:
            yield page
            advance(0 if page.suspends else len(page.rows))
