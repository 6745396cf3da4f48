"""How large a Parquet column's pages are. Arrow decodes one whole, and does not tell its size."""

from __future__ import annotations

from typing import Any, NamedTuple

_HEADER_BYTES = 40
_INT32, _RECORD = 5, 12  # types in Thrift's compact protocol


class Page(NamedTuple):
    size: int = 0
    packed: int = 0
    values: int = 0


class Pages(NamedTuple):
    dictionary: Page
    first: Page

    @property
    def open_bytes(self) -> int:
        """What a reader of the column holds. Pages after a full dictionary are about its size."""
        pages = self.dictionary, self.first
        return self.dictionary.size + max(page.size + page.packed for page in pages)


def pages_of(file: Any, chunk: Any) -> Pages:
    """`chunk` is the metadata of a column in a row group."""
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else 0
    return Pages(_page(file, start) if start else Page(), _page(file, chunk.data_page_offset))


def _page(file: Any, offset: int) -> Page:
    """A header is the type, the two sizes, perhaps a checksum, and a record led by the count."""
    numbers: list[int] = []
    header = iter(file.read_at(_HEADER_BYTES, offset) if 0 <= offset < file.size() else b"")
    is_last = False
    for tag in header:
        if tag & 15 == _RECORD and len(numbers) >= 3 and not is_last:
            is_last = True
            continue
        if tag & 15 != _INT32:
            break
        value = 0
        for place, byte in enumerate(header):
            value |= (byte & 127) << 7 * place
            if byte < 128:
                break
        numbers.append(value >> 1)
        if is_last:
            return Page(numbers[1], numbers[2], numbers[-1])
    return Page()  # damaged, which Arrow will report
