import gzip
import os
import threading

import numpy as np
import pytest

from tests.graphs.importing.support import by_destination, bytes_of, edges_of, rows_read
from tiga.dtypes import float16, float32, int32, int64
from tiga.graphs.importing.request import Request
from tiga.graphs.importing.text.lines import MAX_LINE_BYTES
from tiga.storage.formats.gfg.ids import MAX_ID_BYTES

MANY = "1 2\n" * 1100  # more than the sample that settles the dialect
MANY_WEIGHTED = "1 2 3\n" * 1100


def lines(rows, template="{} {} {}\n"):
    return "".join(template.format(*row) for row in rows)


def csv(rows):
    return lines(rows, "{},{},{}\n")


DIALECTS = {
    "tabs": lambda rows: lines(rows, "{}\t{}\t{}\n"),
    "runs of blanks": lambda rows: lines(rows, "  {}   {} \t{}  \n"),
    "runs of tabs": lambda rows: lines(rows, "{}\t\t{}\t\t{}\n"),
    "tabs, then spaces": lambda rows: lines(rows[:-1], "{}\t{}\t{}\n") + lines(rows[-1:]),
    "commas": csv,
    "commas and spaces": lambda rows: lines(rows, "{}, {} , {}\n"),
    "semicolons": lambda rows: lines(rows, "{};{};{}\n"),
    "decimal commas": lambda rows: lines(rows, "{};{};{}\n").replace(".", ","),
    "decimal commas and tabs": lambda rows: lines(rows, "{}\t{}\t{}\n").replace(".", ","),
    "CRLF": lambda rows: lines(rows).replace("\n", "\r\n"),
    "CR": lambda rows: lines(rows).replace("\n", "\r"),
    "BOM": lambda rows: "\ufeff" + csv(rows),
    "no final newline": lambda rows: lines(rows).rstrip(),
    "blank lines": lambda rows: lines(rows, "\n{} {} {}\n \t\n"),
    "comments": lambda rows: lines(rows, '# a, "b\n{} {} {}\n  % 1 2 3\n'),
    "header": lambda rows: "SOURCE,Target,Weight\n" + csv(rows),
    "unusual header": lambda rows: "payer,payee,amount\n" + csv(rows),
    "title": lambda rows: "Payments, by month\n\nfrom,to,weight\n" + csv(rows),
    "title and unusual header": lambda rows: "Payments 2024,,\n,,\nu,v,w\n" + csv(rows),
    "columns by name": lambda rows: ",w,weight,dst,src\n" + lines(rows, "9,,{2},{1},{0}\n"),
    "concatenated": lambda rows: "".join(
        "\ufeffsrc,dst,w\n" + csv(p) for p in (rows[:2], rows[2:])
    ),
    "quoted": lambda rows: '"src","dst","w"\n' + lines(rows, '"{}","{}","{}"\n'),
    "empty cells": lambda rows: lines(rows, "{},{},{},,\n,,,,\n"),
    "bars": lambda rows: "a|b|weight\n" + lines(rows, "{}|{}|{}\n"),
    "notes of several lines": lambda rows: (
        "src,dst,w,note\n" + lines(rows, '{},{},{},"a\n1,2,3,""b"""\n')
    ),
    "backslashes": lambda rows: "src,dst,w,note\n" + lines(rows, '{},{},{},"a \\"b\\" c"\n'),
    "dictionaries": lambda rows: lines(rows, "{} {} {{'weight': {}}}\n"),
    "more columns": lambda rows: lines(rows, "{} {} {} 2024-01-01\n"),
}


@pytest.mark.parametrize(
    ("name", "count"),
    [(str, 3), ("né{}".format, 3), (str, 1500)],
    ids=["integers", "strings", "several blocks"],
)
def test_every_dialect_gives_the_store_of_the_clean_file(name, count, imported, saved):
    rng = np.random.default_rng(0)
    numbers = rng.integers(-50, 500, (count, 3)).tolist()
    rows = [(name(src), name(dst), weight / 4) for src, dst, weight in numbers]
    clean = imported(saved(lines(rows)))
    assert [(str(s), str(d), w) for s, d, w in edges_of(clean)] == sorted(
        rows, key=lambda row: int(row[1]) if name is str else row[1]
    )
    for dialect, write in DIALECTS.items():
        assert bytes_of(imported(saved(write(rows)), memory="1MiB")) == bytes_of(clean), dialect


def test_every_dialect_with_a_boundary_after_each_byte(saved):
    rows = [(row % 7, row % 11, row / 4) for row in range(12)]
    for dialect, write in DIALECTS.items():
        found = [rows_read(saved(write(rows)), Request(np.dtype(float)), size) for size in (1, 23)]
        assert found == [[tuple(map(str, row)) for row in rows]] * 2, dialect


@pytest.mark.parametrize(
    ("text", "options", "edges"),
    [
        ("a b", {}, [("a", "b")]),
        ("007 7\n7 -0\n", {}, [("007", "7"), ("7", "-0")]),
        (MANY + "2 x", {}, [("1", "2")] * 1100 + [("2", "x")]),
        ("x 1\n1 2\n2 3\n", {}, [("x", "1"), ("1", "2"), ("2", "3")]),
        (MANY + f"{2**63 - 1} {-(2**63)}\n", {}, [(1, 2)] * 1100 + [(2**63 - 1, -(2**63))]),
        (MANY + f"1 {2**63}\n", {}, [(1, 2)] * 1100 + [(1, 2**63)]),
        (MANY + f"-1 {2**63}\n", {}, [("1", "2")] * 1100 + [("-1", str(2**63))]),
        (
            "New York,San José\nRome,New York\n",
            {},
            [("New York", "San José"), ("Rome", "New York")],
        ),
        ("Smith, J\tLee, K\n", {}, [("Smith, J", "Lee, K")]),
        ('"a, ""b""","#c"\n"#c",東京\n', {}, [('a, "b"', "#c"), ("#c", "東京")]),
        ('"a b" 5"\n', {}, [("a b", '5"')]),
        (MANY + "#N/A 2\n#Note 2\n", {"missing": []}, [("1", "2")] * 1100 + [("#N/A", "2")]),
        ("1\t2\n" * 1100 + "3 4\n", {}, [(1, 2)] * 1100 + [(3, 4)]),
        ("1 2 0,5\n", {}, [(1, 2, 0.5)]),
        ('1,2,"0,5"\n', {}, [(1, 2, 0.5)]),
        ("1;2;1,234\n", {}, [(1, 2, 1.234)]),
        ("1;2;1.234\n1;2;0.500\n", {}, [(1, 2, 1.234), (1, 2, 0.5)]),
        ("1 2 -.5\n1 2 1D2\n1 2 +inf\n", {}, [(1, 2, -0.5), (1, 2, 100), (1, 2, np.inf)]),
        (f"1 2 {2**62 + 1}\n1 2 3.0\n", {"weight_dtype": int64}, [(1, 2, 2**62 + 1), (1, 2, 3)]),
        ("1 2 0.1\n", {"weight_dtype": float32}, [(1, 2, float(np.float32(0.1)))]),
        ("u v\n1 2\n", {}, [(1, 2)]),
        ("u v\n1 2\n", {"header": False}, [("u", "v"), ("1", "2")]),
        ("u v\na b\n", {"header": True}, [("a", "b")]),
        ("0,1\n5,6\n", {"header": True}, [(5, 6)]),
        ("from to\na b\n", {}, [("a", "b")]),
        ("from to\na b\n", {"header": False}, [("from", "to"), ("a", "b")]),
        ("My graph\nfrom to\na b\n", {"header": True}, [("a", "b")]),
        ("My graph\nfrom to\n1 2\n", {}, [(1, 2)]),
        ("Friends\nwho,whom\na,b\n", {"header": True}, [("a", "b")]),
        ("x,1,2,3\n", {"columns": (2, 1)}, [(2, 1)]),
        ("a,b,c,d\nx,1,2,3\n", {"columns": ("C", 1, "d")}, [(2, 1, 3)]),
        (MANY, {"columns": (0, 1, 1)}, [(1, 2, 2)] * 1100),
        (b"# caf\xe9\n1 2\n", {}, [(1, 2)]),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_reads(text, options, edges, imported, saved):
    assert edges_of(imported(saved(text), **options)) == by_destination(edges)


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "has no edges"),
        ("# nothing\n\n", {}, "has no edges"),
        ("source,target\n", {}, "has no edges"),
        ("u v\na b\n", {}, "line 1: .* may be a header or an edge"),
        ("1 2\n3\n", {}, "line 2: '3' has 1 field where 2"),
        ("3\n1 2\n", {}, "line 1: '3' has 1 field"),
        ("1,2\n3 4\n", {}, "line [12]: .* has 1 field"),
        (MANY + "# c\n\n1 2 3\n", {}, "line 1103: .* has 3 fields"),
        (MANY.replace("\n", "\r\n") + "1\r\n", {}, "line 1101"),
        ("a\tb\n" * 1100 + "New York\n", {}, "line 1101: 'New York' has 1 field"),
        ("1,2\n,3\n", {}, "line 2: an id is empty"),
        ("1,2\n3,\n", {}, "line 2: an id is empty"),
        ("1\t2\t3\n1\t\t3\n1\t2\t3\n", {}, "line 2: an id is empty"),
        ("1,2,3\n1,2,\n", {}, "line 2: the weight is empty"),
        ("1,2,\n1,2,\n1,2,3\n", {}, "line [13]"),
        ("1 2 abc\n1 2 3\n", {}, "line 1: the weight 'abc' is not a number"),
        (MANY_WEIGHTED + "1 2 nan\n", {}, "line 1101: the weight 'nan' is not a number"),
        (MANY_WEIGHTED + "1 2 1_0\n", {}, "line 1101: the weight '1_0'"),
        (MANY_WEIGHTED + "1 2 1e999\n", {}, "line 1101: .* too large"),
        (MANY_WEIGHTED + "\n1 2 1e9\n", {"weight_dtype": float16}, "line 1102: .* not fit float16"),
        (f"1 2 {2**40}\n", {"weight_dtype": int32}, "line 1: .* not fit int32"),
        ("1 2 1.5\n", {"weight_dtype": int64}, "line 1: .* not a 64-bit integer"),
        ("1;2;0,5\n1;2;1.234\n", {}, "line 2: the weight '1.234' is ambiguous"),
        ('1,2,"1,234"\n', {}, "line 1: the weight '1,234' is ambiguous"),
        ("My graph\nfrom to\na b\n", {}, "line 1: .* may be an edge, or a title"),
        ('a,b\n"c,d\n', {}, "line 2: a quoted field"),
        (MANY.encode() + b"caf\xe9 1\n", {}, "line 1101: .* not UTF-8"),
        ("1 2\n".encode("utf-16"), {}, "line 1: .*UTF-16"),
        (MANY + "1 " + "x" * (MAX_ID_BYTES + 1), {}, "line 1101: an id has 65537 bytes"),
        (MANY + "#\n1 x\n", {"relabel": False}, "line 1102: 'x' is not a row number"),
        ("1 007\n", {"relabel": False}, "line 1: '007' is not a row number"),
        (MANY + "1 -1\n", {"relabel": False}, "line 1101: the id -1 is negative"),
        (MANY + "\n3 1\n", {"relabel": False, "num_nodes": 3}, "line 1102: the id 3 is out of"),
        (f"1 {2**63 - 1}\n", {"relabel": False}, "line 1: .* import with relabelling"),
        ("a,b\n1,2\n", {"columns": ("a", "z")}, "has no column 'z'; its columns are 'a', 'b'"),
        ("1,2\n", {"columns": (0, 2)}, "has no column 2"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_refuses(text, options, message, imported, saved):
    with pytest.raises(ValueError, match=rf"edges\.txt,? {message}"):
        imported(saved(text), **options)


@pytest.mark.parametrize("memory", ["1MiB", "1GiB"])
def test_the_limit_on_a_line_is_exact(memory, imported, saved):
    longest = "#" * MAX_LINE_BYTES
    assert imported(saved(f"{MANY}{longest}\r\n1 2"), memory=memory).num_edges == 1101
    with pytest.raises(ValueError, match="line 1101: it is longer than the limit of 1 MiB"):
        imported(saved(f"{MANY}{longest}#\n1 2"), memory=memory)


def test_an_endless_line_is_refused_before_it_is_read(imported, saved):
    # Reading on would end in another error: the last member is cut short.
    bomb = gzip.compress(b"7" * 4 * MAX_LINE_BYTES) * 8
    with pytest.raises(ValueError, match="line 1: it is longer than"):
        imported(saved(bomb[:-9], "edges.gz"))


def test_reads_a_pipe(imported, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    feeder = threading.Thread(target=pipe.write_text, args=[MANY + "1 x\n"], daemon=True)
    feeder.start()
    assert edges_of(imported(pipe)) == [("1", "2")] * 1100 + [("1", "x")]


def test_each_file_has_its_own_dialect(imported, saved):
    files = [saved("", "0.txt"), saved("src,dst\n1,2\n", "1.csv"), saved("x\t2\n", "2.tsv")]
    assert edges_of(imported(files)) == [("1", "2"), ("x", "2")]
    with pytest.raises(ValueError, match=r"3\.txt has the edge fields weight .* no edge fields"):
        imported([*files, saved("1 2 3\n", "3.txt")])


@pytest.mark.parametrize(
    ("listing", "ids"),
    [
        ("9\n1\n9\n", [1, 2, 9]),
        ("id,name\n9,Ann Lee\n", [1, 2, 9]),
        ("handle,city\nann,Oslo\n", ["1", "2", "ann"]),
        ("member\n9\n", [1, 2, 9]),
        ("9 Ann\n8 Bob\n", [1, 2, 8, 9]),
        ("New York\nSan José\n", ["1", "2", "New York", "San José"]),
        ("", [1, 2]),
    ],
)
def test_a_list_of_nodes_adds_isolated_ones(listing, ids, imported, saved):
    store = imported(saved("1 2\n"), nodes=saved(listing, "nodes.txt"))
    assert store.ids.ids_of(np.arange(store.num_dst)).tolist() == ids
    assert edges_of(store) == [(ids[0], ids[1])]
