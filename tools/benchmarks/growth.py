"""Each algorithm's time for an edge, on a graph and on one with ten times the edges."""

import time

import tiga as tg
from benchmarks.graphs import Workload

SCALE, EDGES = 17, 1_700_000  # the larger graph has eight times the nodes


def _nanoseconds(algorithm, workload, repeats):
    """For each edge, in a first run and in the fastest of the later ones."""
    run, seconds = algorithm.contender(workload), []
    for _ in range(1 + repeats):
        started = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - started)
    edges = tg.load(algorithm.store(workload)).num_edges
    return 1e9 * seconds[0] / edges, 1e9 * min(seconds[1:]) / edges


def run(folder, shrink, algorithms, kinds, repeats):
    print(f"Nanoseconds for each edge, at {EDGES >> shrink:,} edges and at ten times as many\n")
    print("| Algorithm | Graph | First run | At 10x | Growth | Repeated | At 10x | Growth |")
    print("|---" * 8 + "|")
    for algorithm in algorithms:
        for kind in kinds:
            algorithm.contender(Workload(kind, 10, 1 << 14, folder))()  # compiles
            small, large = (
                _nanoseconds(algorithm, Workload(kind, scale, edges >> shrink, folder), repeats)
                for scale, edges in ((SCALE - shrink, EDGES), (SCALE + 3 - shrink, 10 * EDGES))
            )
            cells = (f"{a:.1f} | {b:.1f} | {b / a:.2f}" for a, b in zip(small, large, strict=True))
            print(f"| {algorithm.name} | {kind} | {' | '.join(cells)} |", flush=True)
