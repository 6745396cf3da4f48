"""PageRank, against Torch and DuckDB."""

import os
import shutil
from functools import partial

import numpy as np

import tiga as tg
from benchmarks.graphs import drop_from_cache
from benchmarks.harness import Row

DAMPING = 0.85
STEPS = 20


def budget(workload, size):
    return tg.execution(memory={"ram": size}, eviction="lru", spill_dir=workload.folder / "spill")


def our_pagerank(workload, size="128MiB", steps=STEPS, cold=False):
    """A whole job: opening the store, counting degrees and building any layout are timed too."""

    def chill():
        if cold:
            drop_from_cache(workload.store(), workload.folder / "spill")

    def run():
        chill()
        with budget(workload, size):
            graph = tg.load(workload.store())
            return tg.algorithms.pagerank(graph, iterations=steps, progress=chill).realize()

    return run


def our_pagerank_step(workload):
    class Spread(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.share

    graph, spread = tg.load(workload.store()), Spread()

    def run():
        with budget(workload, "128MiB"):
            share = tg.from_numpy(ranks) / degree
            return (DAMPING * spread(graph=graph, src={"share": share}, dst={})).realize()

    ranks = np.full(workload.nodes, 1 / workload.nodes, np.float32)
    with budget(workload, "128MiB"):
        degree = graph.out_degree().astype(tg.float32).realize()
    return run


def _power_iteration(matrix_for_step, degree):
    import torch

    nodes, stranded = len(degree), (degree == 0).float()
    inverse, rank = (1 - stranded) / degree.clamp(min=1), torch.full((nodes,), 1 / nodes)
    for _ in range(STEPS):
        base = (1 - DAMPING + DAMPING * (rank * stranded).sum()) / nodes
        rank = torch.addmv(base.expand(nodes), matrix_for_step(), rank * inverse, alpha=DAMPING)
    return rank


def torch_pagerank(workload):
    """The matrix and the degrees are in memory before the clock starts."""
    import torch

    offsets, columns = map(torch.from_numpy, workload.csr())
    shape, degree = (workload.nodes,) * 2, torch.bincount(columns, minlength=workload.nodes)
    matrix = torch.sparse_csr_tensor(
        offsets, columns, torch.ones(len(columns)), shape, check_invariants=False
    )
    return lambda: _power_iteration(lambda: matrix, degree)


def _padded_columns(workload):
    """Torch's AVX-512 kernel loads a vector past the last column, which must still be mapped."""
    path = workload.path("-mapped") / "columns.bin"
    if not path.exists():
        path.parent.mkdir(exist_ok=True)
        shutil.copyfile(workload.store() / "col_idx.bin", path)
        os.truncate(path, path.stat().st_size + 64)
        drop_from_cache(path.parent)  # so that writing it out is not timed
    return path


def mapped_pagerank(workload):
    """Only the columns come from the disk: the offsets, values and degrees stay in memory."""
    import torch

    offsets = torch.from_numpy(
        np.fromfile(workload.store() / "row_ptr.bin", "<i8").astype(np.int32)
    )
    values, shape = torch.ones(workload.edges), (workload.nodes,) * 2
    path = _padded_columns(workload)

    def columns():
        return torch.from_numpy(np.memmap(path, "<i4", "c")[: workload.edges])

    def cold_matrix():
        drop_from_cache(path.parent)
        return torch.sparse_csr_tensor(offsets, columns(), values, shape, check_invariants=False)

    degree = torch.bincount(columns(), minlength=workload.nodes)
    return lambda: _power_iteration(cold_matrix, degree)


def connect_duckdb():
    import duckdb

    return duckdb.connect(config={"threads": int(os.environ["TIGA_NUM_THREADS"])})


def duckdb_pagerank_step(workload):
    import pyarrow as pa

    (offsets, columns), nodes, database = workload.csr(), workload.nodes, connect_duckdb()
    rows = np.arange(nodes, dtype=np.int32).repeat(np.diff(offsets))
    database.from_arrow(pa.table({"src": columns, "dst": rows})).create("edges")
    database.sql(
        f"CREATE TABLE nodes AS SELECT src AS id, ({1 / nodes} / count(*))::FLOAT AS share "
        "FROM edges GROUP BY src"
    )

    def fetch():
        ranks, found = np.zeros(nodes), database.sql("FROM ranks").fetchnumpy()
        ranks[found["dst"]] = found["rank"]
        return ranks

    def run():
        database.sql(
            f"CREATE OR REPLACE TABLE ranks AS SELECT dst, {DAMPING} * sum(share) AS rank "
            "FROM edges JOIN nodes ON src = id GROUP BY dst"
        )
        return fetch

    return run


def _pagerank_bytes(workload, steps=STEPS):
    return steps * (4 * workload.edges + 24 * workload.nodes)


ROWS = [
    Row(
        "pagerank",
        "torch.sparse",
        our_pagerank,
        torch_pagerank,
        22,
        1 << 26,
        1.8,
        3,
        _pagerank_bytes,
    ),
    Row(
        "pagerank-cold",
        "Torch, mapped",
        partial(our_pagerank, size="512MiB", cold=True),
        mapped_pagerank,
        25,
        1 << 29,
        3,
        5,
        lambda w: STEPS * (4 * w.edges + 8 * w.nodes),
        "disk",
        long=True,
    ),
    Row(
        "pagerank-step",
        "DuckDB",
        our_pagerank_step,
        duckdb_pagerank_step,
        22,
        1 << 26,
        20,
        30,
        partial(_pagerank_bytes, steps=1),
    ),
]
