import numpy as np

import tiga as tg
from tiga.paging.traversal.edge_reader import Edges

TINY, ROOMY = "200KiB", "256MiB"  # under the first, every round is a pass


def within(budget):
    return tg.execution(memory={"ram": budget})


def page_small_graphs(monkeypatch, threads):
    """Lets that many threads read a graph through caches of a few lines."""
    monkeypatch.setenv("TIGA_NUM_THREADS", str(threads))
    monkeypatch.setattr(Edges, "room_to_read", lambda _: 40_000)


def random_edges(nodes, count, seed):
    """With loops, duplicates, hubs and isolated nodes."""
    random = np.random.default_rng(seed)
    edges = random.permutation(nodes)[(random.random((2, count)) ** 2 * 0.9 * nodes).astype(int)]
    return np.c_[edges, edges[:, : count // 10], edges[[0, 0], : count // 20]]


def stored(folder, src, dst, nodes, both_directions=False, **fields):
    graph = tg.Graph.from_coo(src.copy(), dst.copy(), num_src=nodes, num_dst=nodes)
    edge = {name: x[graph.edge_order.to_numpy()] for name, x in fields.items()}
    tg.save(graph, folder / "g.gfg", fields={"edge": edge}, both_directions=bool(both_directions))
    return tg.load(folder / "g.gfg")
