"""The reader of edge lists, and of lists of nodes."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import chain

import numpy as np

from tiga.graphs.importing.chunks import WEIGHT, Chunk, Origin, Request, as_weights
from tiga.graphs.importing.dialect import BadLine, is_content, require_text
from tiga.graphs.importing.lines import MAX_LINE_BYTES, Lines
from tiga.graphs.importing.sniffing import sniff
from tiga.graphs.importing.text import NumberedLine, parse_rows, read_rows

_SAMPLE_LINES = 100


def read_edge_list(lines: Lines, request: Request) -> Iterator[Chunk]:
    origin = Origin(lines.name, labelled=True)
    sample = _sample(lines)
    if not sample:
        yield Chunk((np.empty(0, np.int64),) * request.id_columns, {}, origin, str)
        return
    dialect, skipped = sniff(lines.name, sample, request)
    first = [each for each in sample[skipped:] if dialect.holds_a_row(each[1])]
    for rows in chain([parse_rows(lines.name, dialect, first)], read_rows(lines, dialect)):
        fields = {}
        if rows.numbers:
            fields[WEIGHT] = as_weights(rows.numbers[0], request.weight_dtype, rows.locate)
        yield Chunk(rows.ids, fields, origin, rows.locate)


def _sample(lines: Lines) -> list[NumberedLine]:
    sample: list[NumberedLine] = []
    room = MAX_LINE_BYTES
    while len(sample) < _SAMPLE_LINES and room > 0 and (line := lines.next_line()) is not None:
        try:
            require_text(line)
        except BadLine as cause:
            raise ValueError(f"{lines.name}, line {lines.taken}: {cause}") from None
        if is_content(line):
            sample.append((lines.taken, line))
            room -= len(line)
    return sample
