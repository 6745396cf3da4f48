"""Time Tiga against the best peer for each kind of work, and print a Markdown table."""

import argparse
import importlib
import json
import os
import pkgutil
import tempfile
from fnmatch import fnmatch
from pathlib import Path

import benchmarks.rows
from benchmarks import budgets, growth, machine, report, scale
from benchmarks.graphs import KINDS, Workload
from benchmarks.harness import compare
from benchmarks.rows import training
from tiga.kernels.threads import thread_count
from tiga.storage.memory.scratch import default_root

MODULES = [
    importlib.import_module(module.name)
    for module in pkgutil.walk_packages(benchmarks.rows.__path__, "benchmarks.rows.")
]
ROWS = [row for module in MODULES for row in getattr(module, "ROWS", ())]
ALGORITHMS = [each for module in MODULES for each in getattr(module, "ALGORITHMS", ())]


def parse():
    parser = argparse.ArgumentParser(
        description=__doc__, epilog="Rows: " + ", ".join(row.name for row in ROWS)
    )
    parser.add_argument("rows", nargs="*", default=["*"], help="names or patterns; all by default")
    parser.add_argument("--graph", choices=KINDS, help="only this kind of graph")
    parser.add_argument("--repeats", type=int, default=5, help="timed runs of each side")
    parser.add_argument("--shrink", type=int, default=0, help="halve each size this many times")
    parser.add_argument(
        "--cora", type=Path, help="the Planetoid Cora .npz, for the row of that name"
    )
    parser.add_argument(
        "--pyg-lib", metavar="PYTHON", help="a Python with PyG and pyg-lib, for the loader's rows"
    )
    parser.add_argument("--keep", type=Path, help="make the graphs in this folder, and leave them")
    parser.add_argument("--json", type=Path, help="add the results to this file")
    parser.add_argument("--chart", type=Path, help="draw the results, with those in --json")
    parser.add_argument(
        "--scale",
        type=int,
        choices=(1, 2, 3),
        help="instead, grow a graph: to 20 M, 200 M or 2^31 edges",
    )
    parser.add_argument("--rss", action="store_true", help="instead, hold whole jobs to budgets")
    parser.add_argument(
        "--growth", action="store_true", help="instead, time the algorithms at two sizes"
    )
    parser.add_argument(
        "--products",
        type=int,
        metavar="EPOCHS",
        help="instead, train GraphSAGE at the size of ogbn-products under 1 GiB",
    )
    return parser.parse_args()


def main():
    options, threads = parse(), thread_count()

    def is_chosen(name):
        return any(fnmatch(name, pattern) for pattern in options.rows)

    for name in ("TIGA_NUM_THREADS", "OMP_NUM_THREADS", "MKL_NUM_THREADS"):
        os.environ[name] = str(threads)
    os.environ |= {"TIGA_CORA": str(options.cora), "TIGA_PYG_LIB": str(options.pyg_lib)}
    os.environ["PYTHONWARNINGS"] = "ignore::UserWarning"
    with tempfile.TemporaryDirectory(dir=default_root()) as temporary:
        folder = options.keep or Path(temporary)
        folder.mkdir(parents=True, exist_ok=True)
        kinds = [options.graph] if options.graph else KINDS
        grows_too_fast = options.scale and scale.run(folder, options.shrink, options.scale, kinds)
        if options.rss:
            jobs = [*budgets.JOBS, *(algorithm.rss_job() for algorithm in ALGORITHMS)]
            budgets.run(folder, options.shrink, [x for x in jobs if is_chosen(x[0].__name__)])
        if options.growth:
            algorithms = [each for each in ALGORITHMS if is_chosen(each.name)]
            growth.run(folder, options.shrink, algorithms, kinds, options.repeats)
        if options.products:
            training.products(folder, options.shrink, options.products)
        if options.scale or options.rss or options.growth or options.products:
            return int(bool(grows_too_fast))
        results = measure([x for x in ROWS if is_chosen(x.name)], options, folder, threads)
    if options.chart:
        report.chart(results, options.chart)
    return int(any(map(report.misses_floor, results)))


def measure(rows, options, folder, threads):
    """Returns their results with the earlier ones of `--json`."""
    limits = {"memory": machine.memory_bandwidth(threads)}
    if any(row.limit == "disk" for row in rows):
        limits["disk"] = machine.disk_bandwidth(folder, options.shrink)
    rates = ", ".join(f"{name} {rate / 1e9:.1f} GB/s" for name, rate in limits.items())
    print(f"{threads} threads; {rates}\n\n{report.HEADER}", flush=True)
    earlier = json.loads(options.json.read_text()) if options.json and options.json.exists() else []
    results = {(result["name"], result["graph"]): result for result in earlier}
    for row in rows:
        if row.option and not getattr(options, row.option.replace("-", "_")):
            print(f"| {row.name} | skipped: pass --{row.option} |")
            continue
        for kind in row.kinds:
            if kind in KINDS and options.graph not in (None, kind):
                continue
            workload = Workload(
                kind, row.scale - options.shrink, row.edges >> options.shrink, folder
            )
            results[row.name, kind] = report.record(compare(row, workload, options.repeats), limits)
            print(report.line(results[row.name, kind]), flush=True)
            if options.json:
                options.json.write_text(json.dumps(list(results.values())))
    return list(results.values())
