"""Which format a text file has, by its first lines and its name."""

from __future__ import annotations

import re
from collections import Counter

from tiga.graphs.importing.chunks import shown
from tiga.graphs.importing.text.dialect import BadLine, require_text
from tiga.graphs.importing.text.lines import Head, Lines

BANNER = re.compile(rb"\s*%+\s*MatrixMarket\s+(.*)", re.IGNORECASE)
PROBLEM = re.compile(rb"p\s+([a-z]+)\s+([0-9]{1,18})\s+([0-9]{1,18})\s*")

_BY_SUFFIX = {".mtx": "mtx", ".metis": "metis", ".adjlist": "adjacency"}
_JSON_RECORD = re.compile(rb'\s*\{\s*".*\}\s*')
_NETWORKX_STAMP = re.compile(rb"# GMT \w{3} \w{3} ")
_FOREIGN = {
    "JSON, but not one record on each line": rb'\s*(?:[\[{]\s*$|\{\s*"|\[\s*[\[{])',
    "XML, such as GraphML or GEXF": rb"\s*<(?:\?xml|graphml|gexf)",
    "GML": rb'\s*(?:graph\s*\[|Creator\s+")',
    "Pajek": rb"(?i)\s*\*(?:vertices|network)\b",
    "DOT": rb"\s*(?:strict\s+)?(?:di)?graph\b[^,;\t]*\{",
}


def text_format(lines: Lines, id_columns: int) -> str:
    """One of `FORMATS`. Raises a ValueError that names a format which Tiga does not read."""
    head = lines.head
    for line in head.lines:
        try:
            require_text(line.text)
        except BadLine as cause:
            raise ValueError(f"{lines.name}, line {line.number}: {cause}") from None
    if lines.suffix in _BY_SUFFIX:
        return _BY_SUFFIX[lines.suffix]
    if head.lines and BANNER.match(head.lines[0].text):
        return "mtx"
    if not (rows := head.unmarked):
        return "edges"
    first = rows[0].text
    if _JSON_RECORD.fullmatch(first) and (len(rows) > 1 or b"[{" not in first.replace(b" ", b"")):
        return "jsonl"
    for name, pattern in _FOREIGN.items():
        if re.match(pattern, first):
            raise ValueError(
                f"{lines.name} is {name}; read it with NetworkX or pandas, and import the result"
            )
    if id_columns != 2:
        return "edges"
    if _is_dimacs(head, lines.suffix):
        return "dimacs"
    if _is_metis(head, lines.suffix):
        return "metis"
    if any(_NETWORKX_STAMP.match(line.text) for line in head.lines[:3]):
        if any(b"{" in row.text for row in rows):
            raise ValueError(
                f"{lines.name} is a multiline adjacency list; import it through NetworkX"
            )
        return "adjacency"
    _refuse_ragged(lines)
    return "edges"


def _is_dimacs(head: Head, suffix: str) -> bool:
    rows = [line.text for line in head.unmarked]
    problem = next((text for text in rows if not re.match(rb"c(\s|$)", text)), None)
    if problem is None:
        return suffix == ".gr"
    return bool((match := PROBLEM.fullmatch(problem)) and (len(match[1]) > 1 or suffix == ".gr"))


def _is_metis(head: Head, suffix: str) -> bool:
    """A first line of counts, and then each node's neighbours on a line of its own."""
    first, *rows = (line.text.split() for line in head.unmarked)
    if not 2 <= len(first) <= 4 or not rows:
        return False
    if not all(word.isdigit() and len(word) < 19 for row in (first, *rows) for word in row):
        return False
    nodes, edges, words = int(first[0]), int(first[1]), sum(map(len, rows))
    is_ragged = len({len(row) for row in (first, *rows)}) > 1
    if not head.is_whole_file:
        return suffix == ".graph" and is_ragged and nodes >= len(rows)
    if len(first) > 2 and int(first[2]):  # it has weights
        return suffix == ".graph" and nodes == len(rows) and words > 2 * edges
    in_range = all(1 <= int(word) <= nodes for row in rows for word in row)
    return (
        in_range and len(rows) <= nodes and words == 2 * edges and (is_ragged or suffix == ".graph")
    )


def _refuse_ragged(lines: Lines) -> None:
    """Rows of many lengths, where one damaged row would be reported by its line."""
    rows = lines.head.unmarked
    if any(re.search(rb'[,;|"{]', row.text) for row in rows):
        return
    tabbed = all(b"\t" in row.text for row in rows[len(rows) // 2 :])
    widths = Counter(len(row.text.split()) for row in rows[1:])
    is_numbers = all(word.isdigit() for row in rows[1:] for word in row.text.split())
    if len(widths) > 2 and (is_numbers or not tabbed) and 4 * max(widths.values()) < 3 * len(rows):
        first = "; ".join(shown(row.text) for row in rows[:3])
        raise ValueError(
            f"{lines.name} has lines of many lengths ({first}), as an adjacency list has. Pass "
            "format='adjacency' if each is a node and its targets, or format='metis'; "
            "if they are edges, put quotes around ids that have spaces"
        )
