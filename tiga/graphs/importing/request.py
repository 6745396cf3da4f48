"""The user's options, as the readers see them."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from tiga.dtypes import NumpyDType
from tiga.graphs.importing.strings import MOST_WORDS

FORMATS = ("edges", "adjacency", "metis", "dimacs", "mtx", "jsonl", "parquet", "arrow")

Wanted = Sequence[str] | Literal["all"] | None


@dataclass(frozen=True)
class Request:
    weight_dtype: NumpyDType
    columns: Sequence[int | str] | None = None
    header: bool | None = None
    attributes: Wanted = None  # the columns to keep as fields
    format: str | None = None
    missing: Sequence[str] | None = None
    bipartite: bool = False
    undirected: bool | None = None
    reverse: bool = False
    id_columns: int = 2  # one in a table of nodes, and none where the row number is the id

    @property
    def named_attributes(self) -> Sequence[str]:
        return () if self.attributes in (None, "all") else self.attributes or ()

    @property
    def named_columns(self) -> list[str]:
        """All that the user calls by name, which shows where the header is."""
        names = [each for each in self.columns or () if isinstance(each, str)]
        return [*names, *self.named_attributes]

    @property
    def attributes_option(self) -> str:
        return "edge_columns" if self.id_columns == 2 else "node_columns"

    def refuse_table_options(self, name: str) -> None:
        if self.columns is not None:
            raise ValueError(f"{name}: columns applies to tables only; drop it")
        if self.named_attributes:
            raise ValueError(f"{name}: {self.attributes_option} applies to tables only; drop it")


def checked_request(request: Request) -> Request:
    columns, attributes, missing = request.columns, request.attributes, request.missing
    if columns is not None:
        if request.id_columns == 2 and (isinstance(columns, str) or len(columns) not in (2, 3)):
            raise ValueError(f"columns is (src, dst) or (src, dst, weight), not {columns!r}")
        columns = [each if isinstance(each, str) else operator.index(each) for each in columns]
    if attributes is not None and not (isinstance(attributes, str) and attributes == "all"):
        attributes = _texts(attributes, f'{request.attributes_option} is "all", or a list of names')
    if missing is not None:
        missing = _texts(missing, "missing is a list of the texts that stand for no value")
        if len(missing) > MOST_WORDS:
            raise ValueError(f"missing has {len(missing)} texts, and the limit is {MOST_WORDS}")
    if request.format not in (None, *FORMATS):
        raise ValueError(f"format is one of {', '.join(FORMATS)}, not {request.format!r}")
    return replace(request, columns=columns, attributes=attributes, missing=missing)


def _texts(given: Sequence[str], rule: str) -> list[str]:
    texts = [given] if isinstance(given, str) else list(given)
    if not all(isinstance(each, str) for each in texts):
        raise TypeError(f"{rule}, not {given!r:.80}")
    return texts
