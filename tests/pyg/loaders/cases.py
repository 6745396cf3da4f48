"""Loaders whose batches involve no chance, and PyG's batches for them. Nothing here uses Tiga.

Without pyg-lib, PyG's loaders run on a sampler in plain Python.
"""

import warnings
from contextlib import ExitStack
from unittest import mock

import numpy as np
import torch
import torch_geometric
from torch_geometric.data import Data, HeteroData
from torch_geometric.sampler import HeteroSamplerOutput, SamplerOutput

NODES, EDGES = 40, 110
BUYS, SOLD, KNOWS = ("user", "buys", "item"), ("item", "sold", "user"), ("user", "knows", "user")


def plain():
    """Unsorted and directed, with loops, repeated edges and isolated nodes."""
    torch.manual_seed(0)
    edge_index = torch.randint(1, NODES - 2, (2, EDGES))
    edge_index[:, 5], edge_index[:, -2:] = 3, edge_index[:, :2]
    return Data(
        x=torch.randn(NODES, 3),
        edge_index=edge_index,
        edge_attr=torch.randn(EDGES, 2, 2),
        y=torch.arange(NODES) % 3,
        train_mask=torch.arange(NODES) % 3 > 0,
        time=torch.randperm(NODES) - 9,
        edge_time=torch.randperm(EDGES) - 50,
        num_nodes=NODES,
    )


def odd():
    data = plain()
    del data.num_nodes
    data.name, data.scale, data.table = "odd", torch.tensor(2.0), torch.ones(7, 2)
    data.array, data.turned = np.arange(NODES * 2.0).reshape(-1, 2), torch.randn(2, NODES).T
    data.half, data.other_index = data.x.bfloat16(), data.edge_index.flip(0)
    data.n_id, data.e_id = torch.arange(NODES) + 100, torch.arange(EDGES) + 100
    data.nothing, data.batch = torch.ones(NODES, 0), torch.zeros(NODES).long()
    return data


def typed():
    torch.manual_seed(0)
    data = HeteroData(name="typed")
    data["user"].x, data["item"].num_nodes, data["other"].num_nodes = torch.randn(20, 2), 9, 2
    data["user"].time, data["item"].time = torch.randperm(20), torch.randperm(9)
    data[BUYS].edge_index = torch.stack([torch.randint(20, (30,)), torch.randint(9, (30,))])
    data[BUYS].edge_attr = torch.randn(30, 2)
    data[SOLD].edge_index = data[BUYS].edge_index.flip(0)
    data[KNOWS].edge_index = torch.randint(20, (2, 25))
    return data


SEEDS, LINKS = torch.tensor([9, 3, 0, 17, 5]), torch.tensor([[1, 9, 9, 4, 0], [2, 3, 8, 4, 1]])
TIMES = torch.tensor([0, 20, 5, -3, 11])
LAST = {"num_neighbors": [2, 1], "temporal_strategy": "last"}
NODE_CASES = {
    "all nodes": (plain, {}),
    "a mask": (plain, {"input_nodes": plain().train_mask, "drop_last": True}),
    "indices": (plain, {"input_nodes": SEEDS, "num_neighbors": [-1, 0, -1]}),
    "a list": (plain, {"input_nodes": [4, 2], "num_neighbors": [], "input_id": SEEDS[:2]}),
    "large fanouts": (plain, {"input_nodes": SEEDS, "num_neighbors": [99, 99]}),
    "a sampler": (plain, {"input_nodes": SEEDS, "sampler": [4, 0, 1, 2]}),
    "disjoint": (plain, {"input_nodes": SEEDS[[0, 0, 1]], "disjoint": True}),
    "bidirectional": (plain, {"input_nodes": SEEDS, "subgraph_type": "bidirectional"}),
    "node times": (plain, {"input_nodes": SEEDS, "time_attr": "time"}),
    "edge times": (
        plain,
        {"input_nodes": SEEDS, "time_attr": "edge_time", "input_time": TIMES, **LAST},
    ),
    "odd attributes": (odd, {"input_nodes": SEEDS}),
    "a type": (typed, {"input_nodes": "item"}),
    "fanouts by type": (
        typed,
        {
            "input_nodes": ("user", SEEDS),
            "num_neighbors": {BUYS: [0, -1], SOLD: [-1, 0], KNOWS: [-1, -1]},
        },
    ),
    "types and times": (typed, {"input_nodes": ("user", SEEDS), "time_attr": "time"}),
}
LINK_CASES = {
    "all edges": (plain, {"batch_size": 50}),
    "labels": (plain, {"edge_label_index": LINKS, "edge_label": torch.arange(5.0)}),
    "disjoint links": (plain, {"edge_label_index": LINKS, "disjoint": True}),
    "link times": (
        plain,
        {"edge_label_index": LINKS, "time_attr": "edge_time", "edge_label_time": TIMES, **LAST},
    ),
    "an edge type": (typed, {"edge_label_index": BUYS, "batch_size": 16}),
    "links of a type": (typed, {"edge_label_index": (KNOWS, LINKS)}),
    "disjoint types": (typed, {"edge_label_index": (BUYS, LINKS), "disjoint": True}),
}


def only(node):
    return torch.eye(NODES)[node]


for mode, amount in (("binary", 2), ("triplet", 1), ("triplet", 3)):
    negatives = {"mode": mode, "amount": amount, "src_weight": only(6), "dst_weight": only(11)}
    options = {"edge_label_index": LINKS[:, :4], "batch_size": 2, "neg_sampling": negatives}
    if mode == "binary":
        options["edge_label"] = torch.tensor([1, 2, 0, 1])
    LINK_CASES[f"{mode} {amount}"] = plain, options
    LINK_CASES[f"{mode} {amount}, disjoint"] = plain, options | {"disjoint": True}

CASES = NODE_CASES | LINK_CASES


def loader(library, case, data=None, **more):
    make, options = CASES[case]
    kind = library.NeighborLoader if case in NODE_CASES else library.LinkNeighborLoader
    options = {"num_neighbors": [-1, -1], "batch_size": 3} | options | more
    return kind(make() if data is None else data, **options)


def expected(case):
    """PyG leaves the order of a node's edges to an unstable sort, and ours is stable."""
    with ExitStack() as stack:
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        patches = {"sampler.utils.index_sort": lambda x: x.sort(stable=True)}
        if not torch_geometric.typing.WITH_PYG_LIB:
            patches["sampler.NeighborSampler._sample"] = _sample
            patches["typing.WITH_EDGE_TIME_NEIGHBOR_SAMPLE"] = True
        for name, value in patches.items():
            stack.enter_context(mock.patch(f"torch_geometric.{name}", value))
        return list(loader(torch_geometric.loader, case))


def _sample(self, seed, seed_time=None):
    """`NeighborSampler._sample`, for fanouts that take all edges, or the last ones."""
    is_typed = isinstance(seed, dict)

    def by_type(value):
        return (value or {}) if is_typed else {None: value}

    names = self.edge_types if is_typed else [None]
    fanouts = by_type(self.num_neighbors.get_values(names if is_typed else None))
    nodes, moments = {kind: [] for kind in (self.node_types if is_typed else [None])}, []
    for kind, seeds in by_type(seed).items():
        for at, node in enumerate(seeds.tolist()):
            nodes[kind].append((len(moments) * self.disjoint, node))
            given, own = by_type(seed_time).get(kind), by_type(self.node_time).get(kind)
            moments.append(given[at] if given is not None else None if own is None else own[node])
    node_counts = {kind: [len(each)] for kind, each in nodes.items()}
    edges, edge_counts = {name: [] for name in names}, {name: [] for name in names}
    for hop in range(self.num_neighbors.num_hops):
        for name in names:
            source, target = (name[0], name[2]) if name else (None, None)
            key, before = name and "__".join(name), len(edges[name])
            offsets, rows = (
                (self.colptr_dict[key], self.row_dict[key]) if name else (self.colptr, self.row)
            )
            times, of_nodes = by_type(self.edge_time).get(key), by_type(self.node_time).get(source)
            times = times if of_nodes is None else of_nodes[rows]
            for col in range(sum(node_counts[target][:-1]), sum(node_counts[target])):
                owner, node = nodes[target][col]
                found = range(offsets[node], offsets[node + 1])
                found = [e for e in found if times is None or times[e] <= moments[owner]]
                fanout = fanouts[name][hop]
                for edge in found if fanout < 0 else found[max(len(found) - fanout, 0) :]:
                    if (met := (owner, int(rows[edge]))) not in nodes[source]:
                        nodes[source].append(met)
                    edges[name].append((nodes[source].index(met), col, edge))
            edge_counts[name].append(len(edges[name]) - before)
        for kind, counts in node_counts.items():
            counts.append(len(nodes[kind]) - sum(counts))

    def column(records, at):
        tensors = {k: torch.tensor([x[at] for x in each]).long() for k, each in records.items()}
        return tensors if is_typed else tensors[None]

    return (HeteroSamplerOutput if is_typed else SamplerOutput)(
        *(column(nodes, 1), column(edges, 0), column(edges, 1), column(edges, 2)),
        column(nodes, 0) if self.disjoint else None,
        *(counts if is_typed else counts[None] for counts in (node_counts, edge_counts)),
    )
