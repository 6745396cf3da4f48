"""Import and PageRank as the graph grows, checked on a sample of the generator's own edges."""

import ctypes
import multiprocessing
import os
import shutil
import time
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field

import numpy as np

import tiga as tg
from benchmarks.graphs import CHUNK, LEVELS, Workload, rmat_table
from benchmarks.harness import peak_rss
from benchmarks.rows.analytics import DAMPING, budget
from tiga.kernels.toolchain import load_library

# The scale, the edges, and how many steps are timed.
SIZES = [(20, 20_000_000, 15), (23, 200_000_000, 5), (26, (1 << 31) + (1 << 20), 3)]
FLOOR, GOAL = 2.5, 1.5  # of a step's time for an edge, on the largest graph over the smallest
WATCHED = 1 << 12  # nodes, evenly spread, whose degrees and ranks are checked

# The method of `Workload.chunks`, which in NumPy would take longer than the import.
GENERATOR = f"""
typedef __UINT32_TYPE__ u32;
typedef __UINT64_TYPE__ u64;

static u64 splitmix(u64 counter) {{
  u64 z = counter * 0x9e3779b97f4a7c15u;
  z = (z ^ z >> 30) * 0xbf58476d1ce4e5b9u;
  z = (z ^ z >> 27) * 0x94d049bb133111ebu;
  return z ^ z >> 31;
}}

/* Uniform without a table. `ends` gets the sources, and then the destinations. */
void generate(u64 first, u64 count, u64 scale, const u64 *table, u32 *ends) {{
  u32 mask = (1u << scale) - 1;
  for (u64 i = 0; i < count; i++) {{
    u64 bits[] = {{splitmix(2 * (first + i) + 1), splitmix(2 * (first + i) + 2)}};
    u64 pair = table ? 0 : bits[0];
    for (int draw = 0; table && draw < 7; draw++)
      pair = pair << {LEVELS} | table[bits[draw / 4] >> 16 * (draw % 4) & 0xffff];
    ends[i] = pair & mask, ends[count + i] = pair >> 32 & mask;
  }}
  for (int round = 0; table && round < 2; round++)
    for (u64 i = 0; i < 2 * count; i++) {{
      u32 id = ends[i] * 0x9e3779b1u & mask;
      ends[i] = id ^ id >> scale / 2;
    }}
}}
"""


@dataclass(frozen=True)
class Watched(Workload):
    """Notes, as its edges go by, those into and out of every `stride`th node."""

    edges_in: list = field(default_factory=list)
    sources_out: list = field(default_factory=list)

    @property
    def stride(self):
        return max(self.nodes // WATCHED, 1)

    def chunks(self):
        generate, table = load_library(GENERATOR).handle.generate, rmat_table()
        generate.argtypes = [ctypes.c_uint64] * 5
        address = table.ctypes.data if self.kind == "rmat" else 0
        for start in range(0, self.edges, CHUNK):
            src, dst = ends = np.empty((2, min(CHUNK, self.edges - start)), np.int32)
            generate(start, len(src), self.scale, address, ends.ctypes.data)
            self.edges_in.append(ends[:, np.flatnonzero(dst & self.stride - 1 == 0)])
            self.sources_out.append(src[src & self.stride - 1 == 0])
            yield src, dst


def _run(workload, steps):
    """The seconds of the import, up to the first step's end, and of a later step; then memory."""
    idle, started, ends = peak_rss(), time.perf_counter(), []
    graph = tg.load(workload.store())
    imported = time.perf_counter()

    def save_ranks(name, iterations):
        tg.algorithms.pagerank(
            graph, iterations=iterations, progress=lambda: ends.append(time.perf_counter())
        ).save(workload.path(f"-{name}.npy"))

    with budget(workload, "1GiB"):
        save_ranks("before", steps)
        graph.out_degree().save(workload.path("-degree.npy"))
        os.sync()  # so that writing the files out takes no CPU from the steps
        save_ranks("last", steps + 1)
    step, rss = np.median(np.diff(ends[steps:])), peak_rss()
    _check(workload)
    return imported - started, ends[0] - imported, step, rss, rss - idle


def _check(workload):
    """One more step from the ranks before the last, over the generator's edges, not the store's."""
    names, stride = ("before", "last", "degree"), workload.stride
    before, last, degree = (np.load(workload.path(f"-{name}.npy")) for name in names)
    count, (src, dst) = workload.nodes // stride, np.concatenate(workload.edges_in, axis=1)
    counted = np.bincount(np.concatenate(workload.sources_out) // stride, minlength=count)
    np.testing.assert_array_equal(degree[::stride], counted)
    np.testing.assert_equal(degree.sum(), workload.edges)
    base = (1 - DAMPING + DAMPING * before[degree == 0].sum(dtype=float)) / workload.nodes
    expected = base + DAMPING * np.bincount(dst // stride, before[src] / degree[src], count)
    np.testing.assert_allclose(last[::stride], expected, 1e-5)
    np.testing.assert_allclose(last.sum(dtype=float), 1, 1e-5)


def run(folder, shrink, sizes, kinds):
    """Returns whether a step's growth is above its floor."""
    print("Nanoseconds for each edge. The first step counts the degrees and builds any tiles.\n")
    print("| Graph | Nodes | Edges | Import | First step | Later | Growth | Peak MiB | Added |")
    print("|---" * 9 + "|")
    growth = {}
    for kind in kinds:
        steps = []
        for scale, edges, timed in SIZES[:sizes]:
            workload = Watched(kind, scale - shrink, edges >> shrink, folder / "scale")
            workload.folder.mkdir()
            try:
                with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                    *seconds, rss, added = process.submit(_run, workload, timed).result()
            finally:
                shutil.rmtree(workload.folder)
            rates = [1e9 * each / workload.edges for each in seconds]
            steps.append(rates[-1])
            growth[kind] = steps[-1] / steps[0]
            cells = [kind, f"{workload.nodes:,}", f"{workload.edges:,}"]
            cells += [*(f"{x:.2f}" for x in (*rates, growth[kind])), rss >> 20, added >> 20]
            print("|", " | ".join(map(str, cells)), "|", flush=True)
    print()
    for kind, figure in growth.items():
        print(f"{kind}: a step grows by {figure:.2f}; the floor is {FLOOR} and the goal {GOAL}")
    return max(growth.values()) > FLOOR
