"""The one writer of tables to files."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from tiga.graphs.exporting.arrow import write_parquet
from tiga.graphs.exporting.delimited import Progress, write_csv
from tiga.graphs.exporting.table import Table
from tiga.storage.files.atomic import staged_file
from tiga.storage.files.handles import NewFile
from tiga.storage.files.io import StrPath
from tiga.storage.rows import RowSource

TABLE_SUFFIXES = (".csv", ".parquet")


@dataclass(frozen=True)
class TableFile:
    name: Path
    file: NewFile

    @property
    def suffix(self) -> str:
        return self.name.suffix.lower()

    def write(self, table: Table, progress: Progress, escape: bool = True) -> None:
        require_real(table)
        if self.suffix == ".parquet":
            write_parquet(self.file, table, progress)
        elif escaped := write_csv(self.file, table, escape, progress):
            warnings.warn(
                f"{self.name}: a leading ' was added to {escaped:,} of the ids and texts, which a "
                "spreadsheet would run as formulas. Parquet is exact",
                stacklevel=4,
            )


@contextmanager
def table_file(
    path: StrPath, overwrite: bool, suffixes: tuple[str, ...] = TABLE_SUFFIXES
) -> Iterator[TableFile]:
    """The file appears whole or not at all. Entering fails early if it cannot be written."""
    name = Path(path)
    if name.suffix.lower() not in suffixes:
        raise ValueError(f"{name} must end in {' or '.join(suffixes)}")
    with staged_file(name, overwrite=overwrite) as new, NewFile(new) as file:
        yield TableFile(name, file)


def require_real(table: Table) -> None:
    for each in table.columns:
        if isinstance(each.values, RowSource) and each.values.dtype.kind == "c":
            raise TypeError(
                f"{each.name!r} is complex, and a table has no such type; "
                "give its real and imaginary parts names of their own"
            )
