"""The C scanner may refuse any block. What it accepts, it must read as the general reader does."""

import io

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.graphs.importing.support import assert_scanner_agrees, general
from tiga.graphs.importing.dialect import Dialect
from tiga.graphs.importing.lines import Lines
from tiga.graphs.importing.scanner import Scanner
from tiga.graphs.importing.text import read_rows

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
NOISE = [*' \t,;"\r\n#%-+.e0\0\x0b\ufeffé', '""', "\r\n", "#N/A "]


@st.composite
def blocks(draw):
    delimiter = draw(st.sampled_from(" \t,;\n"))
    width = 1 if delimiter == "\n" else draw(st.integers(1, 4))
    order = draw(st.permutations(range(width)))
    ids = tuple(order[: draw(st.integers(0, 2))])
    numbers = tuple(order[len(ids) :][: draw(st.integers(not ids, 2))])
    integral, mark = draw(st.booleans()), draw(st.sampled_from(".,"))
    dialect = Dialect(delimiter.encode(), width, ids, numbers, integral, mark.encode())

    weights = INTEGERS if integral else REALS.map(lambda text: text.replace(".", mark))
    names = draw(st.sampled_from([INTEGERS, INTEGERS | WORDS]))
    row = st.tuples(*(weights if column in numbers else names for column in range(width)))
    template = draw(st.sampled_from(["{}", "{}", '"{}"', " {} "]))
    rows = draw(st.lists(row, min_size=1, max_size=5))
    ending = draw(st.sampled_from(["\n", "\r\n"]))
    text = ending.join(delimiter.join(map(template.format, each)) for each in rows)
    for noise in draw(st.lists(st.sampled_from(NOISE), max_size=2)):
        at = draw(st.integers(0, len(text)))
        text = text[:at] + noise + text[at:]
    return dialect, (text + ending).encode()


@settings(max_examples=400, derandomize=True, deadline=None, database=None)
@given(blocks())
def test_agrees_with_the_general_reader(case):
    dialect, block = case
    if scanned := Scanner(dialect, len(block)).scan(block):
        assert_scanner_agrees(dialect, block, scanned)


@pytest.mark.parametrize(
    ("dialect", "line"),
    [
        (Dialect(b"\t", 2, (0, 1)), "{0}\t{1}\n"),
        (Dialect(b" ", 2, (1, 0)), "# comment\r\n{0} {1}\r\n\r\n"),
        (Dialect(b" ", 3, (0, 1), (2,)), " -{0}1  {1} {2:.17g}\n"),
        (Dialect(b",", 4, (0, 1), (3,)), '"é {0}",n{1},,{2:.3f}\n'),
    ],
)
def test_accepts_ordinary_lines(dialect, line):
    rng = np.random.default_rng(0)
    ids = 1 + rng.integers(0, 10 ** rng.integers(0, 18, (2, 2000)))
    weights = rng.normal(size=2000) * 10.0 ** rng.integers(-30, 30, 2000)
    block = "".join(map(line.format, *ids, weights)).encode()
    assert_scanner_agrees(dialect, block, Scanner(dialect, len(block)).scan(block))


def test_a_block_boundary_may_fall_anywhere():
    text = '\ufeff1,"é"\r\n# c\r\n\r\n22,b\r333,"c""d"\n\n\r4,e\r\n'.encode() * 2 + b"5,f"
    dialect = Dialect(b",", 2, (0, 1))
    whole = general(dialect, text + b"\n")
    expected = [(whole.locate(i), whole.ids[0].item(i), whole.ids[1].item(i)) for i in range(9)]
    for block_bytes in range(1, len(text) + 1):
        lines = Lines("block", io.BytesIO(text).read, block_bytes, threads=2)
        found = [
            (rows.locate(i), rows.ids[0].item(i), rows.ids[1].item(i))
            for rows in read_rows(lines, dialect)
            for i in range(len(rows.ids[0]))
        ]
        assert found == expected, block_bytes
