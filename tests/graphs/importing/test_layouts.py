"""Which columns are the ids and the weight, where the header is, and which way edges go."""

import io
import random

import networkx as nx
import numpy as np
import pandas as pd
import pytest

from tests.graphs.importing.support import account_of, edges_of, rows_read
from tiga.graphs.importing.request import Request

NUMBERS = [(11, 12), (12, 13), (13, 11), (14, 12), (11, 15)]
NAMES = [("ana", "bo"), ("bo", "cy"), ("cy", "ana"), ("di", "bo"), ("ana", "eli")]


def table(header, template, edges):
    rows = (
        template.format(s=src, d=dst, k=k, n=k + 1, w=k + 0.5, t=1_700_000_000 + 60 * k)
        for k, (src, dst) in enumerate(edges)
    )
    return "".join(f"{line}\n" for line in filter(None, [header, *rows]))


# A header, a row, and whether {w} is the weight.
LAYOUTS = [
    (",user,friend", "{k},{s},{d}", False),
    (",Unnamed: 0,p,q,r", "{k},{k},{s},{d},{w}", True),
    ("index,0,1", "{k},{s},{d}", False),
    (" 0 1 2", "{k} {s} {d} {w}", True),
    ("0,1,2", "{s},{d},{w}", True),
    ("", "{k},{s},{d}", False),
    ('"V1" "V2"', '"{n}" {s} {d}', False),
    ("tx_id,payer_acct,payee_acct,amount", "900{k},{s},{d},{w}", True),
    ("step,type,amount,nameOrig,oldbalanceOrg,nameDest", "1,CASH,{w},{s},0.5,{d}", False),
    ("hash,to_address,from_address", "0xa{k},{d},{s}", False),
    ("year,carrier,origin,dest,origin_city,dest_city", "2024,AA,{s},{d},Rome,Oslo", False),
    ("src_ip,src_port,dst_ip,dst_port", "{s},80,{d},443", False),
    ("source,target,from,to", "{s},{d},2024-01-01,2024-02-01", False),
    ("user,friend,city1,city2", "{s},{d},Rome,Rome", False),
    ("date,who,whom", "2024-01-0{n},{s},{d}", False),
    (":TYPE,:END_ID(P),:START_ID(P),weight:double", "KNOWS,{d},{s},{w}", True),
    ("~id,~label,~to,~from,dist:int", "{k},route,{d},{s},{w}", True),
    ("creationDate|Person1Id|Person2Id", "2021-03-01T09:15:27.104+0000|{s}|{d}", False),
    ("tail\trelation\thead", "{d}\t{k}\t{s}", False),
    ("h,r,t", "{s},{k},{d}", False),
    ("src,dst,edge_type", "{s},{d},{k}", False),
    ("subject,predicate,object", "{s},knows,{d}", False),
    ("src,dst,f0,f1,f2", "{s},{d},{w},{w},{w}", False),
    ("src,dst,edge_id", "{s},{d},{k}", False),
    ("src,dst,year", "{s},{d},200{k}", False),
    ("src,dst,travel_time", "{s},{d},{w}", True),
    ("src,dst,seen", "{s},{d},{t}000", False),
    ("", "{s} {d} 2024010{n}", False),
    ("", "{s} {d} {w} {t}", True),
    ("", "{s},{d},friend", False),
    ("# target source", "{d} {s}", False),
    ("#u,v,w", "{s},{d},{w}", True),
]


@pytest.mark.parametrize("edges", [NUMBERS, NAMES], ids=["numbers", "names"])
def test_layouts_that_tools_write(edges, imported, saved):
    for header, template, weighted in LAYOUTS:
        expected = [(*edge, k + 0.5)[: 2 + weighted] for k, edge in enumerate(edges)]
        store = imported(saved(table(header, template, edges)))
        assert sorted(edges_of(store)) == sorted(expected), (header, template)


@pytest.mark.parametrize(
    ("text", "edges"),
    [
        ("0 1 5\n1 2 3\n2 3 1\n3 0 2\n", [(0, 1, 5), (1, 2, 3), (2, 3, 1), (3, 0, 2)]),
        ("0,1\n1,2\n2,3\n3,4\n4,5\n", [(k, k + 1) for k in range(5)]),
        ("id,parent_id,w\n1,0,1\n2,1,2\n3,1,2\n4,2,3\n", [(1, 0), (2, 1), (3, 1), (4, 2)]),
        ("1,0,9\n2,0,1\n3,1,2\n4,1,3\n5,2,1\n", [(1, 0), (2, 0), (3, 1), (4, 1), (5, 2)]),
        ("1,5,2\n4,7,2\n8,7,5\n9,6,4\n", [(1, 5), (4, 7), (8, 7), (9, 6)]),
        ("1700000000,900000000,1\n", [(1700000000, 900000000)]),
        ("1700000000,7,8\n", [(7, 8)]),
        ("node1 node2\nnode2 node3\n", [("node1", "node2"), ("node2", "node3")]),
        ("u1,u2\nu3,u4\n", [("u1", "u2"), ("u3", "u4")]),
        ("a is b\nb has c\n", [("a", "b"), ("b", "c")]),
        ("src dst\n#a #b\n# a note\n#b %c\n", [("#a", "#b"), ("#b", "%c")]),
        ("#a,#b\n# made by me, today\n#b,c\n", [("#a", "#b"), ("#b", "c")]),
        ("1,2\n#see below, please\n#note\n2,3\n", [(1, 2), (2, 3)]),
        ("1 2.0\n1e+00 3.000000000000000000e+00\n", [(1, 2), (1, 3)]),
        (f"{2**53 + 1} 1.0\n{2**53}.0 1\n", [(2**53 + 1, 1), (2**53, 1)]),
        ("1 1.0\n" * 1100 + "1e0 x\n", [("1", "1.0")] * 1100 + [("1e0", "x")]),
        ('src,dst\n"NULL",a\nNA,a\n', [("NULL", "a"), ("NA", "a")]),
        ("a b {'weight': np.float64(2.0), 'to': [1, 2]}\nb c {}\n", [("a", "b", 2), ("b", "c", 1)]),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_reads(text, edges, imported, saved):
    found = [edge[: len(edges[0])] for edge in edges_of(imported(saved(text)))]
    assert sorted(found) == sorted(edges)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            table("src,dst,sender,receiver", "{s},{d},{s},{d}", NAMES),
            r"columns=\('src', 'dst'\) or",
        ),
        (
            table(
                "Source airport,Source airport ID,Dest airport,Dest airport ID",
                "{s},{k},{d},{n}",
                NAMES,
            ),
            "first rows are",
        ),
        (table("", "2B,410,{s},{s}_,{d},{d}_", NAMES), r"columns=\(2, 4\) or columns=\(3, 5\)"),
        (table("", "{s}\t0\t{d}", NUMBERS), r"triples.*columns=\(0, 2\)"),
        ("0,1,2\n1,2,3\n2,3,1\n3,4,2\n4,1,5\n5,1,3\n", "column 0 may be an index"),
        (table("gaffer,protege", "{s},{d}", NAMES), "line 1: .* header=True"),
        (table("0,1", "{s},{d}", NUMBERS), "line 1: .* header=True"),
        (table(",friend,weight", "{s},{d},{w}", NAMES), "is an index, and may hold the sources"),
        (",a,b,c\na,0,1,0\nb,1,0,1\nc,0,0,0\n", "adjacency matrix"),
        ("4 5\n1 2\n2 3\n3 4\n4 1\n1 3\n", "count the nodes and the edges"),
        ("0 1 0\n1 0 1\n0 0 0\n", "adjacency matrix"),
        ("1 2 3 4\n2 1\n3 1 4\n4\n5 1 2 3 4\n", "format='adjacency'"),
        ("1,2\n" * 1100 + "NA,2\n", "line 1101: among numbers, the id 'NA'"),
        ("src,dst\na,b\nb,\\N\n", "line 3: the id .* stands for a missing value"),
        ('"from","to"\n"a","b"\n"b",NA\n', "line 3: the id 'NA' stands for a missing value"),
        ('src,dst,weight\na,b,"$1,200.50"\n', "line 2: the weight .* is not a number"),
        ("a b {}\n" * 1100 + "a b {'weight': 2}\n", "line 1101: it has a weight"),
        ('{"nodes": [{"id": 1}], "links": []}\n', "is JSON, but"),
        ('<?xml version="1.0"?>\n<graphml>\n', "GraphML"),
        ("*Vertices 2\n1 a\n", "Pajek"),
    ],
    ids=lambda value: repr(value)[-40:],
)
def test_refuses(text, message, imported, saved):
    with pytest.raises(ValueError, match=rf"edges\.txt.*{message}"):
        imported(saved(text))


def test_a_first_row_is_an_edge_if_its_id_comes_again_anywhere(imported, saved):
    words = ["".join(each) for each in np.random.default_rng(0).choice([*"xyz"], (2400, 12))]
    text = "ana bo\n" + "".join(map("{} {}\n".format, words[::2], words[1::2]))
    assert imported([saved(text), saved("cy ana\n", "more.txt")]).num_edges == 1202


def test_a_plain_list_of_edges_is_never_read_another_way(saved):
    """Chance gives small files many patterns. One may cause a refusal, and rarely does."""
    rng, refused = random.Random(0), 0
    for _ in range(150):
        nodes, count = rng.choice([5, 20, 10**4, 10**9]), rng.choice([2, 4, 6, 30])
        name, most = rng.choice([str, "n{}".format]), rng.choice([1, 5, 100])
        edges = [(rng.randrange(nodes), rng.randrange(nodes)) for _ in range(count)]
        edges = sorted(edges) if rng.random() < 0.5 else edges
        rows = [(name(src), name(dst), str(rng.randint(1, most))) for src, dst in edges]
        path = saved("\n".join(map(rng.choice(" ,\t").join, rows)))
        try:
            found = rows_read(path, Request(np.dtype(np.int64)))
        except ValueError:
            refused += 1
        else:
            assert found == rows
    assert refused < 3


def test_a_sorted_edge_list_after_an_index_without_a_header(imported, saved):
    edges = sorted(nx.gnm_random_graph(40, 300, seed=0, directed=True).edges)
    pd.DataFrame(edges).to_csv(text := io.StringIO(), header=False)
    assert sorted(edges_of(imported(saved(text.getvalue())))) == edges


@pytest.mark.parametrize(
    "text",
    [
        "% sym unweighted\n1 2\n2 3\n3 2\n3 3\n",
        "# Undirected graph: a.txt\n1\t2\n2\t3\n3\t3\n",
        "Source,Target,Type\n1,2,Undirected\n2,3,Undirected\n3,3,Undirected\n",
        "c a comment\np tw 3 3\n1 2\nc another\n2 3\n3 3\n",
        "p edge 3 3\ne 1 2\ne 2 3\ne 3 3\n",
    ],
)
def test_what_a_file_says_of_its_direction_holds(text, imported, saved):
    store = imported(saved(text))
    assert sorted(edges_of(store)) == [(1, 2), (2, 1), (2, 3), (3, 2), (3, 3)]
    assert store.symmetric
    assert (2, 1) not in edges_of(imported(saved(text), undirected=False))


def test_each_of_gephi_s_edges_has_its_own_direction(imported, saved):
    text = "Source,Target,Type\n" + "a,b,Directed\n" * 1100 + "b,c,Undirected\nc,b,Undirected\n"
    store = imported(saved(text + "c,d,Undirected\n"))
    both_ways = [("b", "c"), ("c", "b"), ("c", "d"), ("d", "c")]
    assert sorted(edges_of(store)) == [("a", "b")] * 1100 + both_ways
    assert not store.symmetric
    with pytest.raises(ValueError, match="line 1104: the type 'Sideways'"):
        imported(saved(text + "c,d,Sideways\n"))


@pytest.mark.parametrize(
    ("text", "options", "edge"),
    [
        ("user,item\n1,1.0\n", {"bipartite": True}, ("user:1", "item:1")),
        ("1 1\n", {"bipartite": True, "reverse": True}, ("dst:1", "src:1")),
        ("% bip unweighted\n1 1\n", {}, ("src:1", "dst:1")),
        ("Person.id|Post.id\n1|1\n", {}, ("Person:1", "Post:1")),
        ("Person.id|Post.id\n1|2\n", {}, (1, 2)),
    ],
)
def test_two_kinds_of_node_are_kept_apart(text, options, edge, imported, saved):
    assert edges_of(imported(saved(text), **options)) == [edge]


def test_two_kinds_of_node_that_share_an_id_late_are_refused(imported, saved):
    with pytest.raises(ValueError, match="bipartite=True"):
        imported(saved(":START_ID(A),:END_ID(B)\n" + "1,2\n" * 1100 + "2,3\n"))


def test_the_account(imported, saved):
    text = "Payments\n# by month\n,to,from,at,note\n"
    text += "0,b,a,1700000000,x\n\n1,b,a,1700000001,y\n2,NA,NA,1700000002,z\n"
    assert account_of(imported(saved(text, "pay.csv"))).splitlines() == [
        "read: pay.csv",
        "format: text, commas",
        "header: line 3 (it names the columns)",
        "edges: from 'from' to 'to' (by their names)",
        "weight: none ('at' holds times)",
        "left out: column 0 (an index), 'at', 'note'; edge_columns keeps columns",
        "direction: directed (nothing says otherwise)",
        "ids: 'NA' taken as the name of a node, not as missing",
        "skipped: 2 blank or comment lines, 1 title line",
        "loops: 1",
        "duplicates: 1",
    ]


@pytest.mark.parametrize("line", ["\n", "\r", " \t\r\n", "#\n", ",,,\n", "#x\n", "% a, b\n"])
def test_blank_and_comment_lines_never_reach_the_general_reader(line, imported, saved, monkeypatch):
    monkeypatch.setattr("tiga.graphs.importing.text.rows.GeneralReader.parse", None)
    filler = line * 100_000
    store = imported(saved(f"{filler}src,dst\n{filler}1,2\n{filler}2,3\n{filler}"), memory="4MiB")
    assert edges_of(store) == [(1, 2), (2, 3)]
    assert store.account["skipped_lines"] == 400_000
