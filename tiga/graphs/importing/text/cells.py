"""Cells: text that may stand for a number, or for no value. Only a whole column can tell."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from tiga.dtypes import Array
from tiga.graphs.importing.strings import Strings
from tiga.kernels.toolchain import routine

SCANNER = Path(__file__).with_name("scanner.c")

NULLS = (b"NULL", b"\\N", b"NaN", b"<NA>")
DOUBTFUL_NULLS = (b"NA", b"N/A", b"n/a", b"#N/A", b"null", b"nan", b"None", b"NaT")


class Quoted(bytes):
    """A field that was in quotes."""


@dataclass(frozen=True)
class Spelling:
    """How a file writes its values."""

    decimal: bytes = b"."
    nulls: tuple[bytes, ...] = NULLS  # no value, unless it is in quotes among text
    doubtful_nulls: tuple[bytes, ...] = DOUBTFUL_NULLS  # no value among numbers, a name among text

    @staticmethod
    def of(decimal: bytes, quotes_text: bool, missing: Sequence[str] | None) -> Spelling:
        if missing is not None:
            return Spelling(decimal, tuple(each.encode() for each in missing if each), ())
        if quotes_text:  # as R does, so that a bare NA is no name
            return Spelling(decimal, NULLS + DOUBTFUL_NULLS, ())
        return Spelling(decimal)

    @property
    def markers(self) -> tuple[bytes, ...]:
        return self.nulls + self.doubtful_nulls


USUAL_SPELLING = Spelling()


@dataclass(frozen=True)
class Cells(Strings):
    """Strings as a text file has them. A quote stands before each that was in quotes."""

    spelling: Spelling = USUAL_SPELLING

    @staticmethod
    def of_fields(fields: Sequence[bytes], spelling: Spelling) -> Cells:
        led = Strings.of([(b'"' if type(each) is Quoted else b" ") + each for each in fields])
        led.spans[:, 0] += 1
        return Cells(led.text, led.spans, spelling)

    def nulls(self) -> tuple[Array, Array]:
        """Masks of the cells that look like a missing value, and of those that surely are one."""
        found = self.find(self.spelling.markers)
        marked, sure = found > 0, np.zeros(len(self), bool)
        if marked.any():
            begins = self.spans[marked, 0]
            is_quoted = (begins > 0) & (self.text[begins - 1] == ord('"'))
            sure[marked] = (found[marked] <= len(self.spelling.nulls)) & ~is_quoted
        return marked, sure

    def whole_numbers(self, plain: bool = False) -> Array | None:
        """The exact values if all are whole: int64, or uint64 if need be.

        `1.0` and `1e+05` are whole unless they have to be `plain`. `007` and `+7` never are.
        """
        values, signs = np.empty(len(self), np.int64), np.zeros(2, np.int64)
        count = routine(SCANNER, "whole_numbers")(
            self.text, self.spans, len(self), plain, values, signs
        )
        has_negative, has_unsigned = signs
        if count < len(self) or (has_negative and has_unsigned):
            return None
        return values.view(np.uint64) if has_unsigned else values

    def first_not_whole(self) -> int:
        values, signs = np.empty(len(self), np.int64), np.zeros(2, np.int64)
        return routine(SCANNER, "whole_numbers")(self.text, self.spans, len(self), 0, values, signs)

    def real_numbers(self) -> Array | None:
        """The values as float64, if all are numbers."""
        values, decimal = np.empty(len(self)), ord(self.spelling.decimal)
        count = routine(SCANNER, "real_numbers")(self.text, self.spans, len(self), decimal, values)
        return values if count == len(self) else None
