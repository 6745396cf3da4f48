"""Imports under 128 MiB, against DuckDB doing the same work with all the memory that it likes."""

from functools import partial
from itertools import chain

import numpy as np

import tiga as tg
from benchmarks.graphs import Workload
from benchmarks.harness import Row
from benchmarks.rows.analytics import connect_duckdb

ATTRIBUTES = ["amount", "at", "kind"]
WIDTH = 128
KINDS = ["transfer", "payment", "refund", "fee"]


def _write_once(workload, suffix, open_writer, columns):
    import pyarrow as pa

    path = workload.path(suffix)
    if not path.exists():
        batches = (pa.record_batch(columns(src, dst)) for src, dst in workload.chunks())
        first = next(batches)
        with open_writer(path, first.schema) as writer:
            for batch in chain([first], batches):
                writer.write(batch)
    return path


def named_text(workload):
    """The edges as CSV, with ids such as `user-2718`."""
    import pyarrow as pa
    import pyarrow.compute as pc
    from pyarrow import csv

    def named(ids):
        return pc.binary_join_element_wise("user", pa.array(ids).cast(pa.string()), "-")

    options = csv.WriteOptions(quoting_style="none")
    return _write_once(
        workload,
        "-named.csv",
        partial(csv.CSVWriter, write_options=options),
        lambda src, dst: {"src": named(src), "dst": named(dst)},
    )


def parquet(workload):
    """The edges with a float, a time and a text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    random = np.random.default_rng(0)

    def columns(src, dst):
        return {
            "src": src.astype(np.int64),
            "dst": dst.astype(np.int64),
            "amount": random.random(len(src)),
            "at": random.integers(16 * 10**14, 17 * 10**14, len(src)).view("datetime64[us]"),
            "kind": pa.array(KINDS).take(random.integers(len(KINDS), size=len(src))),
        }

    return _write_once(workload, "-attributes.parquet", pq.ParquetWriter, columns)


def huge_ids(workload):
    """The edges as text, with ids of 20 kB."""
    path = workload.path("-huge.txt")
    if not path.exists():
        with path.open("w") as file:
            for src, dst in workload.chunks():
                file.writelines(f"n{a:020000} n{b:020000}\n" for a, b in zip(src, dst, strict=True))
    return path


def wide_nodes(workload):
    """A table of nodes in no order, with `WIDTH` columns of floats in a single row group."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    workload.text()
    path, random = workload.path("-nodes.parquet"), np.random.default_rng(0)
    if not path.exists():
        columns = {f"f{k}": random.random(workload.nodes, np.float32) for k in range(WIDTH)}
        table = pa.table({"id": random.permutation(workload.nodes), **columns})
        pq.write_table(table, path, row_group_size=workload.nodes)
    return path


def fingerprint(src, dst, amount=0):
    """For each destination, a sum over its edges that hardly depends on their order."""
    return np.bincount(dst, src % 1009 + amount)


def our_import(workload, source, by_id=False, **options):
    """`by_id` checks the result under the ids, for a peer that does not number them."""
    target, path = workload.path("-imported.gfg"), source(workload)

    def run():
        graph = tg.import_edges(
            path, target, memory="128MiB", overwrite=True, progress=False, **options
        )

        def fetch():
            offsets, columns = (each.to_numpy() for each in graph.resolve_csr())
            rows = np.arange(graph.num_dst)
            ids = graph.ids_of(rows) if by_id else rows
            amount = graph.fields("edge")["amount"].to_numpy() if "edge_columns" in options else 0
            return fingerprint(ids[columns], ids.repeat(np.diff(offsets)), amount)

        return fetch

    return run


def duckdb_sort(workload):
    database, target = connect_duckdb(), str(workload.path(".parquet"))

    def run():
        types = {"src": "INTEGER", "dst": "INTEGER"}
        edges = database.read_csv(
            str(workload.text()), sep="\t", header=False, columns=types, auto_detect=False
        )
        edges.order("dst").write_parquet(target, compression="uncompressed")
        return lambda: fingerprint(**database.read_parquet(target).fetchnumpy())

    return run


def duckdb_join_and_sort(workload, source, attributes=()):
    """It numbers the distinct ids in order, joins both ends to them, and writes both tables."""
    database, path = connect_duckdb(), str(source(workload))
    target, ids = (str(workload.path(f"-{name}.parquet")) for name in ("sorted", "ids"))
    read = database.read_parquet if path.endswith(".parquet") else database.read_csv

    def run():
        database.sql("DROP TABLE IF EXISTS edges")
        read(path).create("edges")
        database.sql(
            "CREATE OR REPLACE TABLE ids AS "
            "SELECT id, (row_number() OVER (ORDER BY id) - 1)::INTEGER AS row "
            "FROM (SELECT src AS id FROM edges UNION SELECT dst FROM edges)"
        )
        database.table("ids").write_parquet(ids, compression="uncompressed")
        kept = "".join(f', "{name}"' for name in attributes)
        database.sql(
            f"SELECT a.row AS src, b.row AS dst{kept} FROM edges "
            "JOIN ids a ON edges.src = a.id JOIN ids b ON edges.dst = b.id ORDER BY b.row"
        ).write_parquet(target, compression="uncompressed")
        checked = ["src", "dst", *attributes[:1]]
        return lambda: fingerprint(**database.read_parquet(target).select(*checked).fetchnumpy())

    return run


def _row(name, source, ours, peer, floor, goal, stored_bytes=4):
    return Row(
        name,
        "DuckDB",
        partial(our_import, source=source, **ours),
        peer,
        scale=22,
        edges=20_000_000,
        floor=floor,
        goal=goal,
        moved=lambda workload: source(workload).stat().st_size + stored_bytes * workload.edges,
        needs=source,
    )


ROWS = [
    _row("import", Workload.text, {"relabel": False}, duckdb_sort, 2, 3),
    _row("import-relabel", Workload.text, {"by_id": True}, duckdb_sort, 1.1, 1.5),
    _row(
        "import-text-ids", named_text, {}, partial(duckdb_join_and_sort, source=named_text), 1.2, 2
    ),
    _row(
        "import-parquet",
        parquet,
        {"edge_columns": ATTRIBUTES},
        partial(duckdb_join_and_sort, source=parquet, attributes=ATTRIBUTES),
        1.2,
        2,
        stored_bytes=24,
    ),
]
