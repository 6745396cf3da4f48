"""The C scanner may stop at any line. What it takes, it must read as the general reader does."""

from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs.importing.support import assert_scanner_agrees, rows_read
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.text.cells import Cells, Spelling
from tiga.graphs.importing.text.dialect import Dialect, Marked, Selection
from tiga.graphs.importing.text.scanner import Scanner

INTEGERS = st.one_of(
    st.integers(0, 10**9),
    st.integers(-(2**63) - 2, 2**63 + 2),
    st.sampled_from([2**63 - 1, 2**63, -(2**63), 2**64 + 1, 10**19, 10**7, 10**8]),
).map(str)
REALS = st.one_of(
    st.floats().map(repr),
    st.builds("{}{}.{}e{}".format, st.sampled_from("+-0"), *[st.integers(0, 10**12)] * 2, INTEGERS),
    st.builds("{}.{}D{}".format, st.integers(0, 999), st.integers(0, 10**9), st.integers(-30, 30)),
    st.sampled_from(["1,234", "1.234", "-.5", "5.", "0,5", "-0", "9007199254740993", "007"]),
)
WORDS = st.text('ab é"#', min_size=1, max_size=4)
NOISE = [*' \t,;|"\r\n#%-+.e0\0\x0b\ufeffé', '""', "\r\n", "#N/A "]


@st.composite
def blocks(draw):
    delimiter = draw(st.sampled_from(" \t,;|\n"))
    width = 1 if delimiter == "\n" else draw(st.integers(1, 4))
    order = draw(st.permutations(range(width)))
    ids = tuple(order[: draw(st.integers(0, 2))])
    numbers = tuple(order[len(ids) :][: draw(st.integers(not ids, 2))])
    integral, mark = draw(st.booleans()), draw(st.sampled_from(".,"))
    cells = tuple(order[len(ids + numbers) :][: draw(st.integers(0, 2))])
    selection = Selection(ids, numbers, cells, integral, nan=draw(st.booleans()))
    marked = draw(st.sampled_from(Marked))
    dialect = Dialect(delimiter.encode(), width, Spelling(mark.encode()), marked=marked)

    weights = INTEGERS if integral else REALS.map(lambda text: text.replace(".", mark))
    names = draw(st.sampled_from([INTEGERS, INTEGERS | WORDS]))
    row = st.tuples(*(weights if column in numbers else names for column in range(width)))
    template = draw(st.sampled_from(["{}", "{}", '"{}"', " {} "]))
    rows = draw(st.lists(row, min_size=1, max_size=5))
    ending = draw(st.sampled_from(["\n", "\r\n", "\r"]))
    text = ending.join(delimiter.join(map(template.format, each)) for each in rows)
    for noise in draw(st.lists(st.sampled_from(NOISE), max_size=2)):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + noise + text[at:]
    return dialect, selection, (text + ending).encode()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(blocks())
def test_agrees_with_the_general_reader(case):
    dialect, selection, block = case
    if scanned := Scanner(dialect, selection, len(block)).scan(block):
        assert_scanner_agrees(dialect, selection, block, scanned)


@pytest.mark.parametrize(
    ("dialect", "selection", "line"),
    [
        (Dialect(b"\t", 2), Selection((0, 1)), "{0}\t{1}\n"),
        (Dialect(b" ", 2), Selection((1, 0)), "# comment\r\n{0} {1}\r\n\r\n"),
        (Dialect(b" ", 3), Selection((0, 1), (2,)), " -{0}1  {1} {2:.17g}\r"),
        (Dialect(b",", 4), Selection((0, 1), (3,)), '"é {0}",n{1},,{2:.3f}\n,,,\n'),
        (Dialect(b",", 4, marked=Marked.ROW), Selection((1, 2)), ',{0},{1},"a ""b""\nc"\n#note\n'),
        (Dialect(b"|", 3, marked=Marked.ROW), Selection((0, 1), cells=(2,)), "#{0}|%{1}|\n"),
    ],
)
def test_takes_all_of_ordinary_lines(dialect, selection, line):
    rng = np.random.default_rng(0)
    ids = 1 + rng.integers(0, 10 ** rng.integers(0, 18, (2, 1000)))
    weights = rng.normal(size=1000) * 10.0 ** rng.integers(-30, 30, 1000)
    block = "".join(map(line.format, *ids, weights)).encode()
    scanned = Scanner(dialect, selection, len(block)).scan(block)
    assert scanned.end == len(block)
    assert_scanner_agrees(dialect, selection, block, scanned)


def test_a_block_boundary_may_fall_anywhere(saved):
    text = '\ufeff1,"é"\r\n# c\r\n\r\n22,b\r333,"c""d"\n\n\r4,"e\n\n5,e\n"\r\n' * 2 + "5,f"
    rows = [("1", "é"), ("22", "b"), ("333", 'c"d'), ("4", "e\n\n5,e\n")] * 2 + [("5", "f")]
    for block_bytes in range(1, len(text) + 1):
        assert rows_read(saved(text), Request(np.dtype(float)), block_bytes) == rows, block_bytes


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    st.from_regex(
        r"-?(0|[1-9][0-9]{0,20})(\.[0-9]{0,2}0{1,19})?(e[+-]?[12]?[0-9])?", fullmatch=True
    )
)
def test_whole_numbers_are_exact(text):
    exact, found = Decimal(text), Cells.of_fields([text.encode()], Spelling()).whole_numbers()
    is_whole = exact == int(exact) and -(2**63) <= exact < 2**64 and (exact or text[0] != "-")
    assert (None if found is None else found.tolist()) == ([int(exact)] if is_whole else None)
