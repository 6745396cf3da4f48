"""Delimited text as a table."""

from __future__ import annotations

from collections.abc import Iterator

from tiga.graphs.importing.job import Job
from tiga.graphs.importing.readers.tables import Batch, Wanted
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.sniffing.dialects import sniff
from tiga.graphs.importing.sniffing.evidence import Sample
from tiga.graphs.importing.text.cells import Cells
from tiga.graphs.importing.text.dialect import Selection
from tiga.graphs.importing.text.lines import Lines
from tiga.graphs.importing.text.rows import SKIPPED, Rows, read_rows


class TextTable:
    def __init__(
        self, lines: Lines, request: Request, job: Job, earlier: Sample | None = None
    ) -> None:
        self._lines, self._job = lines, job
        self._integral = request.weight_dtype.kind == "i"
        self.sample, self.start, self._titles, self._header = sniff(
            lines.name, lines.head, request, earlier
        )

    def read(self, wanted: Wanted) -> Iterator[Batch]:
        assert self.sample.dialect
        skipped = self._job.account.skipped
        skipped["title line"] += self._titles
        skipped[SKIPPED] += self.start.number - 1 - self._titles - self._header
        groups = [(each,) if isinstance(each, int) else each for each in wanted.fields]
        selection = Selection(
            wanted.ids,
            () if wanted.weight is None else (wanted.weight,),
            tuple(at for group in groups for at in group),
            self._integral,
            wanted.weight_may_be_missing,
        )
        number = self.start.number
        for rows in read_rows(self._lines, self.start, self.sample.dialect, selection, skipped):
            if not wanted.ids:
                number = _require_no_gap(rows, number)
            fields, first = [], 0
            for columns, group in zip(wanted.fields, groups, strict=True):
                spans = rows.cells.spans[first : first + len(group)].swapaxes(0, 1)
                spans = spans[:, 0] if isinstance(columns, int) else spans
                fields.append(Cells(rows.cells.text, spans, rows.cells.spelling)[:])
                first += len(group)
            yield Batch(rows.ids, rows.numbers[0] if rows.numbers else None, fields, rows.locate)


def _require_no_gap(rows: Rows, number: int) -> int:
    """Where a row's number is its id, a line that is skipped would shift all later ones.

    `number` is the line that the rows should start on. Returns that for the next rows.
    """
    gaps = rows.first != number or rows.skipped
    if gaps and not rows.locate(rows.size - 1).endswith(f" {number + rows.size - 1}"):
        raise ValueError(
            f"{rows.locate(rows.size - 1)}: an empty line or a comment before it leaves its row's "
            "number unclear; write nan for a missing value"
        )
    return number + rows.size
