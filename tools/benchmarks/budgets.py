"""Whole jobs under a budget, and each one's peak RSS above that of the same job on ten edges."""

import multiprocessing
import time
from concurrent.futures import ProcessPoolExecutor

import numpy as np

import tiga as tg
from benchmarks.graphs import Workload
from benchmarks.harness import peak_rss
from benchmarks.rows import edge_mlp, features, importing, sampling, training
from benchmarks.rows.analytics import budget

HEADS, WIDTH = 4, 64


class CausalAttention(tg.MessagePassing):
    reducer = tg.online_softmax()

    def edge(self, src, dst, edge):
        return self.reducer((src.k * dst.q).sum(-1) / WIDTH**0.5, src.v)


def import_and_pagerank(workload, size):
    graph = tg.import_edges(
        workload.text(), workload.path("-text.gfg"), memory=size, overwrite=True, progress=False
    )
    with budget(workload, size):
        np.testing.assert_allclose(tg.algorithms.pagerank(graph).sum().item(), 1, 1e-5)


def _import(source, workload, size, **options):
    target = workload.path("-budgeted.gfg")
    return tg.import_edges(source, target, memory=size, overwrite=True, progress=False, **options)


def import_text_ids(workload, size):
    assert _import(importing.named_text(workload), workload, size).num_edges == workload.edges


def import_huge_ids(workload, size):
    assert _import(importing.huge_ids(workload), workload, size).num_edges == workload.edges


def import_attributes_and_append(workload, size):
    path = importing.parquet(workload)
    store = _import(path, workload, size, edge_columns="all").store
    assert _import([store.path, path], workload, size).num_edges == 2 * workload.edges


def import_wide_nodes(workload, size):
    nodes = importing.wide_nodes(workload)
    graph = _import(workload.text(), workload, size, nodes=nodes, node_columns="all")
    assert graph.fields("node")["f"].shape == (workload.nodes, importing.WIDTH)


def attention(workload, size):
    """Inputs, result and gradients are all in files, so the budget covers everything."""
    with budget(workload, size):
        q, k, v = (
            tg.open_array(workload.path(f"-{name}.npy"), requires_grad=True) for name in "qkv"
        )
        out = CausalAttention()(tg.Graph.triangular(workload.nodes), {"k": k, "v": v}, {"q": q})
        out.realize().save(workload.path("-out.npy"), overwrite=True)
        _, gradients = tg.autograd.joint_plan((out * out).sum(), [q, k, v]).run()
        for name, gradient in zip("qkv", gradients, strict=True):
            gradient.save(workload.path(f"-d{name}.npy"), overwrite=True)


def _write_attention_inputs(workload):
    random = np.random.default_rng(0)
    for name in "qkv":
        np.save(
            workload.path(f"-{name}.npy"),
            random.standard_normal((workload.nodes, HEADS, WIDTH), np.float32),
        )


def _check_attention(workload):
    import torch

    def load(name):
        return torch.from_numpy(np.load(workload.path(f"-{name}.npy"))).transpose(0, 1)[None]

    inputs = [load(name).requires_grad_() for name in "qkv"]
    out = torch.nn.functional.scaled_dot_product_attention(*inputs, is_causal=True)
    expected = [out, *torch.autograd.grad((out * out).sum(), inputs)]
    actual = [load(name) for name in ("out", "dq", "dk", "dv")]
    torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-4)


def _measure(job, workload, size):
    started = time.perf_counter()
    job(workload, size)
    return time.perf_counter() - started, peak_rss()


def unchecked(workload):
    """For a job that checks itself, or that another row checks."""


JOBS = [
    (import_and_pagerank, 22, 1 << 26, "128MiB", Workload.text, unchecked),
    (import_text_ids, 22, 22_000_000, "64MiB", importing.named_text, unchecked),
    (import_huge_ids, 14, 14_000, "64MiB", importing.huge_ids, unchecked),
    (import_attributes_and_append, 22, 1 << 23, "64MiB", importing.parquet, unchecked),
    (import_wide_nodes, 20, 1 << 20, "64MiB", importing.wide_nodes, unchecked),
    (attention, 15, 0, "256MiB", _write_attention_inputs, _check_attention),
    (features.column_panels, 20, 8 << 20, "64MiB", features.stored, unchecked),
    (features.shuffled_sources, 18, 4 << 18, "64MiB", features.stored, unchecked),
    (edge_mlp.edge_mlp, 18, 1 << 21, "64MiB", edge_mlp.write_inputs, unchecked),
    (sampling.load_batches, 20, 1 << 24, "64MiB", sampling.dataset, unchecked),
    (training.train_sage, 19, 10_000_000, "128MiB", training.dataset, unchecked),
    (training.train_gat, 19, 10_000_000, "128MiB", training.dataset, unchecked),
]


def run(folder, shrink, jobs=JOBS):
    print("| Job | Budget | Peak MiB | On ten edges | Difference | Seconds |\n" + "|---" * 6 + "|")
    for job, scale, edges, size, prepare, check in jobs:
        peaks = []
        for workload in (
            Workload("rmat", 2, 10, folder),
            Workload("rmat", scale - shrink, edges >> shrink, folder),
        ):
            prepare(workload)
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                seconds, peak = process.submit(_measure, job, workload, size).result()
            check(workload)
            peaks.insert(0, peak >> 20)
        figures = f"{peaks[0]} | {peaks[1]} | {peaks[0] - peaks[1]} | {seconds:.0f}"
        print(f"| {job.__name__} | {size} | {figures} |", flush=True)
