"""Filtering a store, and writing a result as CSV."""

from functools import partial

import numpy as np

import tiga as tg
from benchmarks.harness import Row
from benchmarks.rows.analytics import budget, connect_duckdb
from benchmarks.rows.importing import fingerprint
from tiga.cli.results import Result, result_writer

MEMORY = "128MiB"


def _weighted_text(workload):
    import pyarrow as pa
    from pyarrow import csv

    path, random = workload.path("-weighted.csv"), np.random.default_rng(0)
    if not path.exists():
        schema = pa.schema({"source": pa.int32(), "target": pa.int32(), "weight": pa.int32()})
        with csv.CSVWriter(path, schema) as writer:
            for src, dst in workload.chunks():
                weights = random.integers(100, size=len(src), dtype=np.int32)
                writer.write(pa.record_batch([src, dst, weights], schema))
    return path


def _imported(workload, suffix):
    return tg.import_edges(
        _weighted_text(workload), workload.path(suffix), memory=MEMORY, overwrite=True
    )


def _heavy_edges(graph):
    offsets, columns = (each.to_numpy() for each in graph.resolve_csr())
    ids, heavy = (
        graph.ids_of(np.arange(graph.num_dst)),
        graph.fields("edge")["weight"].to_numpy() >= 50,
    )
    return fingerprint(ids[columns][heavy], ids.repeat(np.diff(offsets))[heavy])


def our_subgraph(workload):
    graph = _imported(workload, "-whole.gfg")

    def run():
        with budget(workload, MEMORY):
            return partial(_heavy_edges, graph.subgraph(edges=graph.fields("edge")["weight"] >= 50))

    return run


def our_import(workload):
    return lambda: partial(_heavy_edges, _imported(workload, "-again.gfg"))


def _ranks(workload):
    ranks = np.random.default_rng(0).pareto(2, workload.nodes).astype(np.float32) + 1
    return ranks / ranks.sum()


def _read_back(path):
    ids, values = connect_duckdb().read_csv(str(path)).fetchnumpy().values()
    return values * len(values) + ids % 7


def our_csv(workload):
    path, graph = workload.path("-ours.csv"), tg.load(workload.store())
    result = Result(graph, tg.tensor(_ranks(workload), dtype=tg.float32), values_are_rows=False)

    def run():
        with budget(workload, MEMORY), result_writer(path) as write:
            write(result)
        return partial(_read_back, path)

    return run


def duckdb_csv(workload):
    import pyarrow as pa

    path, database = workload.path("-duckdb.csv"), connect_duckdb()
    table = pa.table({"id": np.arange(workload.nodes), "value": _ranks(workload)})
    database.from_arrow(table).create("ranks")

    def run():
        database.table("ranks").write_csv(str(path))  # COPY
        return partial(_read_back, path)

    return run


ROWS = [
    Row(
        "subgraph",
        "Tiga's import",
        our_subgraph,
        our_import,
        floor=7,
        goal=10,
        needs=_weighted_text,
    ),
    Row("out-csv", "DuckDB", our_csv, duckdb_csv, scale=23, floor=1.25, goal=2, kinds=("uniform",)),
]
