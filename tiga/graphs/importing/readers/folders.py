"""A folder of parts, as Spark, DuckDB and Polars write one table."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np

from tiga.graphs.importing.account import listed
from tiga.graphs.importing.chunks import shown
from tiga.graphs.importing.readers.tables import Batch, Table, Wanted
from tiga.graphs.importing.sniffing.evidence import Column, Kind
from tiga.graphs.importing.text.cells import Cells, Spelling

_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


def parts_of(folder: Path) -> list[Path]:
    """Its files at any depth, in the order of the numbers in their names."""
    if (folder / "_delta_log").is_dir() or any(folder.glob("metadata/*.metadata.json")):
        raise ValueError(
            f"{folder} is a Delta or Iceberg table, whose files include deleted rows; "
            "open it with DuckDB or Polars, and import the query"
        )
    parts = list(_visible_files(folder))
    if len({part.suffix.lower() for part in parts if not part.suffix[1:].isdigit()}) > 1:
        raise ValueError(
            f"{folder} has files of several kinds ({listed(shown(each.name) for each in parts)}), "
            "so it is not one table in parts; name the files to import"
        )
    return parts


def _visible_files(folder: Path) -> Iterator[Path]:
    """Markers and checksums, such as `_SUCCESS` and `.part-0.crc`, are no parts."""
    for path in sorted(folder.iterdir(), key=lambda each: _natural_order(each.name)):
        if not path.name.startswith(("_", ".")) or "=" in path.name:
            yield from _visible_files(path) if path.is_dir() else [path]


def _natural_order(name: str) -> list[str]:
    return [part.rjust(20, "0") for part in re.split(r"(\d+)", name)]


def partition_of(part: Path, folder: Path) -> dict[str, str]:
    """The columns that only the names of its folders have, as in `year=2024/`."""
    pairs = (name.partition("=") for name in part.relative_to(folder).parts[:-1])
    return {
        unquote(key): "" if value == _NULL_PARTITION else unquote(value)
        for key, equals, value in pairs
        if equals
    }


class Partitioned:
    """A table with more columns after its own, each of which has one value."""

    def __init__(self, table: Table, constants: Mapping[str, str]) -> None:
        self._table, own = table, table.sample
        added = [(key, value) for key, value in constants.items() if key not in own.names]
        self._values = {at: value for at, (_, value) in enumerate(added, len(own.columns))}
        columns = [
            Column(key, at, [value] * own.size, Kind.TEXT)
            for at, (key, value) in enumerate(added, len(own.columns))
        ]
        self.sample = replace(own, columns=[*own.columns, *columns])

    def read(self, wanted: Wanted) -> Iterator[Batch]:
        constant = self._values
        if wanted.weight in constant or any(at in constant for at in wanted.ids):
            raise ValueError(
                f"{self.sample.name} has its ids or weights in the names of folders; "
                "open it with DuckDB or Polars, and import the query"
            )
        own = [each for each in wanted.fields if each not in constant]
        for batch in self._table.read(wanted._replace(fields=own)):
            fields, everywhere = iter(batch.fields), np.zeros(len(batch.ids[0]), np.intp)
            yield batch._replace(
                fields=[
                    Cells.of_fields([constant[each].encode()], Spelling())[everywhere]
                    if isinstance(each, int) and each in constant
                    else next(fields)
                    for each in wanted.fields
                ]
            )
