"""Import and PageRank as the graph grows, checked by a streaming computation in NumPy."""

import multiprocessing
import shutil
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tiga as tg
from benchmarks.graphs import Workload
from benchmarks.harness import peak_rss
from benchmarks.rows.analytics import DAMPING, budget

SIZES = [(20, 20_000_000), (23, 200_000_000), (26, (1 << 31) + (1 << 20))]
STEPS = 2
WATCHED = 1 << 12  # the ranks of the first rows are checked


def _run(workload):
    started = time.perf_counter()
    graph = tg.load(workload.store())
    imported = time.perf_counter()
    with budget(workload, "1GiB"):
        times = []
        rank = tg.algorithms.pagerank(
            graph, iterations=STEPS + 1, progress=lambda: times.append(time.perf_counter())
        )
        rank.save(workload.path("-last.npy"))
        tg.algorithms.pagerank(graph, iterations=STEPS).save(workload.path("-before.npy"))
    return imported - started, (times[-1] - times[0]) / STEPS, peak_rss()


def _check(workload):
    """One more step from the ranks before the last, over the generator's edges, not the store's."""
    before, last = (np.load(workload.path(f"-{name}.npy")) for name in ("before", "last"))
    degree, sources, rows = np.zeros(workload.nodes, np.int32), [], []
    for src, dst in workload.chunks():
        np.add.at(degree, src, np.int32(1))
        sources.append(src[watched := dst < WATCHED])
        rows.append(dst[watched])
    sources, rows = np.concatenate(sources), np.concatenate(rows)
    base = (1 - DAMPING + DAMPING * before[degree == 0].sum(dtype=float)) / workload.nodes
    expected = base + DAMPING * np.bincount(rows, before[sources] / degree[sources], WATCHED)
    np.testing.assert_allclose(last[:WATCHED], expected, 1e-5)
    np.testing.assert_allclose(last.sum(dtype=float), 1, 1e-5)


def run(folder, shrink, sizes):
    print("| Nodes | Edges | Import, ns an edge | PageRank step, ns an edge | Peak MiB |")
    print("|---" * 5 + "|")
    for scale, edges in SIZES[:sizes]:
        workload = Workload("uniform", scale - shrink, edges >> shrink, folder / "scale")
        workload.folder.mkdir()
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            *seconds, rss = process.submit(_run, workload).result()
        _check(workload)
        shutil.rmtree(workload.folder)
        rates = " | ".join(f"{1e9 * each / workload.edges:.1f}" for each in seconds)
        print(f"| {workload.nodes:,} | {workload.edges:,} | {rates} | {rss >> 20} |", flush=True)
