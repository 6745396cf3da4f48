"""What an import understood and did, as `tiga import` prints it and the store keeps it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any

Line = tuple[str, str]  # a label, and a sentence

_MOST_LINES = 200
_LONGEST_TEXT = 400
_MOST_LISTED = 12


class Account:
    def __init__(self) -> None:
        self._lines: list[Line] = []
        self._last_reading: Sequence[Line] | None = None
        self._first_name, self._alike, self._heading = "", 0, 0
        self.skipped: Counter[str] = Counter()  # lines of text, by what they were
        self.prefixes: list[str] | None = None  # of the ids, which an appended table must get too

    def read(self, name: str, lines: Sequence[Line]) -> None:
        """Note how a source is read. Consecutive ones that are read alike share an entry."""
        if lines == self._last_reading:
            self._alike += 1
            self._lines[self._heading] = "read", f"{self._first_name} and {self._alike:,} more"
        elif len(self._lines) < _MOST_LINES:
            self._last_reading, self._first_name, self._alike = lines, name, 0
            self._heading = len(self._lines)
            self._lines += [("read", name), *lines]

    def note(self, label: str, text: str) -> None:
        if (label, text) not in self._lines and len(self._lines) < 2 * _MOST_LINES:
            self._lines.append((label, text))

    def finish(self, loops: int | None, duplicates: int | None) -> dict[str, Any]:
        """The account as JSON. A count is None where it was not taken."""
        skipped = [counted(count, what) for what, count in sorted((+self.skipped).items())]
        lines = [*self._lines, *([("skipped", ", ".join(skipped))] if skipped else [])]
        if loops is not None:
            lines.append(("loops", f"{loops:,}"))
        uncounted = "not counted, as that takes more memory; tiga-inspect counts them"
        lines.append(("duplicates", uncounted if duplicates is None else f"{duplicates:,}"))
        return {
            "lines": [[label, _storable(text)] for label, text in lines],
            "skipped_lines": self.skipped.total(),
            "loops": loops,
            "duplicates": duplicates,
            "prefixes": self.prefixes,
        }


def _storable(text: str) -> str:
    text = text.encode(errors="replace").decode()  # a file's name need not be Unicode
    return text if len(text) <= _LONGEST_TEXT else text[: _LONGEST_TEXT - 3] + "..."


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(items: Iterable[str]) -> str:
    items = list(items)
    rest = len(items) - _MOST_LISTED
    return ", ".join(items[:_MOST_LISTED]) + (f" and {rest:,} more" if rest > 0 else "")
