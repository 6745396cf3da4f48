"""The loaders' batches, against PyG's and against the graph itself."""

import copy
import pickle
from collections import Counter

import numpy as np
import pytest
import torch
from scipy.stats import chisquare
from torch.testing import assert_close
from torch_geometric.data import Data, HeteroData
from torch_geometric.nn import GraphSAGE
from torch_geometric.transforms import RandomLinkSplit
from torch_geometric.utils import subgraph

import tiga as tg
import tiga.pyg
from tests.pyg.loaders import cases
from tests.pyg.loaders.cases import CASES, LINKS, NODES, SEEDS, TIMES, plain
from tiga.graphs.sampling.sampler import shuffled
from tiga.pyg import LinkNeighborLoader, NeighborLoader

pytestmark = pytest.mark.usefixtures("oracle")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    tiga.pyg.save(plain(), path := tmp_path_factory.mktemp("loaders") / "g.gfg")
    return path


@pytest.fixture(params=["ordinary", "stored"])
def data(request, store):
    return plain() if request.param == "ordinary" else tiga.pyg.load(store)


def assert_same_batches(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert type(ours) is type(theirs)
        for mine, reference in zip(ours.stores, theirs.stores, strict=True):
            assert set(mine) == set(reference)
            for name, value in reference.items():
                assert type(mine[name]) is type(value), name
                if isinstance(value, torch.Tensor):
                    assert_close(mine[name], value, rtol=0, atol=0, msg=name)
                else:
                    assert mine[name] == value, name


@pytest.mark.parametrize("case", CASES)
def test_batches_are_pygs(case, store):
    expected = cases.expected(case)
    loader = cases.loader(tiga.pyg, case)
    assert len(loader) == len(expected)
    assert_same_batches(loader, expected)
    if CASES[case][0] is plain:
        with tg.execution(memory={"ram": "1MiB"}):
            assert_same_batches(cases.loader(tiga.pyg, case, tiga.pyg.load(store)), expected)


def check_edges(batch):
    whole = plain()
    assert_close(batch.n_id[batch.edge_index], whole.edge_index[:, batch.e_id])
    assert_close((batch.x, batch.edge_attr), (whole.x[batch.n_id], whole.edge_attr[batch.e_id]))


@pytest.mark.parametrize("replace", [False, True])
def test_drawn_edges_exist_and_are_counted(data, replace):
    degrees, seeds = plain().edge_index[1].bincount(minlength=NODES), []
    options = {"input_nodes": data.train_mask, "batch_size": 4, "shuffle": True}
    for batch in NeighborLoader(data, [3, 2], replace=replace, **options):
        check_edges(batch)
        assert len(batch.n_id.unique()) == batch.num_nodes
        fanouts = torch.tensor([3, 2, 0]).repeat_interleave(torch.tensor(batch.num_sampled_nodes))
        wanted = (
            fanouts * (degrees[batch.n_id] > 0) if replace else fanouts.min(degrees[batch.n_id])
        )
        assert_close(batch.edge_index[1].bincount(minlength=batch.num_nodes), wanted)
        assert replace or len(batch.e_id.unique()) == batch.num_edges
        seeds += batch.n_id[: batch.batch_size].tolist()
    assert seeds != sorted(seeds) == plain().train_mask.nonzero()[:, 0].tolist()


def test_with_all_neighbours_a_model_gives_its_full_graph_outputs(data):
    model, whole, seeds = GraphSAGE(3, 8, 2).double(), plain(), torch.tensor([3, 9, 3, 3, 0, 9, 7])
    expected = model(whole.x.double(), whole.edge_index)[seeds]
    outputs = [
        model(batch.x.double(), batch.edge_index)[: batch.batch_size]
        for batch in NeighborLoader(data, [-1, -1], seeds, batch_size=4)
    ]
    assert_close(torch.cat(outputs), expected)


def test_an_induced_subgraph_has_every_edge_between_its_nodes(data):
    for batch in NeighborLoader(data, [2, 2], batch_size=9, subgraph_type="induced"):
        check_edges(batch)
        is_kept = subgraph(batch.n_id, plain().edge_index, num_nodes=NODES, return_edge_mask=True)
        assert_close(batch.e_id.sort().values, is_kept[2].nonzero()[:, 0])


@pytest.mark.parametrize("weight", [None, "w"])
@pytest.mark.parametrize("is_stored", [False, True])
def test_draws_have_their_chances_from_batch_to_batch(weight, is_stored, tmp_path):
    edge_index = torch.tensor([[1, 0, 2, 3, 4], [0, 5, 0, 0, 0]])
    data = Data(edge_index=edge_index, w=torch.tensor([1.0, 50, 2, 3, 4]), num_nodes=6)
    if is_stored:
        tiga.pyg.save(data, tmp_path / "g.gfg")
        data = tiga.pyg.load(tmp_path / "g.gfg")
    loader = NeighborLoader(data, [1], [0] * 2000, batch_size=10, weight_attr=weight)
    counts = torch.cat([batch.n_id[batch.edge_index[0]] for batch in loader]).bincount()[1:]
    assert chisquare(counts, [200, 400, 600, 800] if weight else None).pvalue > 0.001


def test_every_order_of_a_shuffle_is_as_likely():
    orders = Counter(tuple(shuffled(np.arange(4), 4, key)) for key in range(4800))
    assert len(orders) == 24 and chisquare(list(orders.values())).pvalue > 0.001


def test_a_seed_fixes_batches_on_any_threads_and_budget(store):
    def epochs(data, **options):
        torch.manual_seed(3)
        loader = LinkNeighborLoader(
            data,
            [2, 2],
            batch_size=8,
            shuffle=True,
            neg_sampling_ratio=1,
            transform=lambda batch: batch.update({"noise": torch.rand(2)}),
            **options,
        )
        return [*loader, *loader]

    expected = epochs(plain(), num_workers=1)
    assert not torch.equal(expected[0].input_id, expected[len(expected) // 2].input_id)
    assert_same_batches(epochs(plain(), num_workers=4, persistent_workers=True), expected)
    with tg.execution(memory={"ram": "256KiB"}):
        assert_same_batches(epochs(tiga.pyg.load(store)), expected)


def test_random_negatives(data):
    links, drawn = LINKS.repeat(1, 200), []
    for batch in LinkNeighborLoader(data, [1], links, batch_size=99, neg_sampling_ratio=1.5):
        ends, count = batch.n_id[batch.edge_label_index], len(batch.input_id)
        assert_close(batch.edge_label, (torch.arange(count + -(-3 * count // 2)) < count).float())
        assert_close(ends[:, :count], links[:, batch.input_id])
        drawn.append(ends[:, count:].flatten())
    assert chisquare(torch.cat(drawn).bincount(minlength=NODES)).pvalue > 0.001


def test_nothing_in_a_batch_is_later_than_its_seed(data):
    options = {"time_attr": "time", "edge_label_time": TIMES, "batch_size": 5}
    negatives = {"mode": "triplet", "amount": 4}
    (batch,) = LinkNeighborLoader(data, [2, 2], LINKS, neg_sampling=negatives, **options)
    check_edges(batch)
    assert batch.num_edges and (batch.time <= TIMES[batch.batch])[10:].all()
    assert (batch.batch[batch.dst_neg_index] == torch.arange(5)[:, None]).all()


def test_attributes_that_torch_selects():
    data = plain()
    data.x.requires_grad_()
    data.words, data.names = [str(i) for i in range(NODES)], np.arange(NODES).astype(str)
    data.sparse = torch.eye(NODES).to_sparse()
    batch = NeighborLoader(data, [2], SEEDS)([0, 3])
    assert batch.words == batch.names.tolist() == [str(i) for i in batch.n_id.tolist()]
    assert_close(batch.sparse.to_dense().argmax(1), batch.n_id)
    batch.x.sum().backward()
    assert_close(data.x.grad[:, 0].nonzero()[:, 0], batch.n_id.sort().values)


def test_changes_to_the_data_reach_the_next_batch(data):
    loader = NeighborLoader(copy.copy(data), [1], batch_size=8)
    del loader.data.y
    loader.data.visits, loader.data.edge_attr = torch.zeros(NODES), data.edge_attr * 2
    for number, batch in enumerate(loader):
        assert "y" not in batch and (batch.visits == number).all()
        assert_close(batch.edge_attr, plain().edge_attr[batch.e_id] * 2)
        loader.data.visits += 1


def test_a_loader_can_be_sent_to_another_process():
    loader = pickle.loads(pickle.dumps(cases.loader(tiga.pyg, "labels")))
    assert_same_batches(loader, cases.expected("labels"))


def test_a_store_with_two_sets_of_nodes_needs_a_hetero_data(tmp_path):
    fields = {"src": {"x": np.arange(5.0)}, "dst": {"y": np.arange(2)}}
    graph = tg.Graph.from_csr(np.array([0, 1, 3]), np.array([0, 1, 4]))
    tg.save(graph, tmp_path / "g.gfg", fields=fields)
    data, typed = tiga.pyg.load(tmp_path / "g.gfg"), HeteroData()
    with pytest.raises(ValueError, match=r"5 sources and 2 targets.*HeteroData"):
        NeighborLoader(data, [-1])
    typed["user"].x, typed["item"].y = data.x, data.y
    typed["user"].num_nodes, typed["item"].num_nodes = 5, 2
    typed["user", "item"].edge_index = data.edge_index
    (batch,) = NeighborLoader(typed, [-1], ("item", [1]))
    assert batch["user"].x.tolist() == [1, 4] and batch["item"].y.tolist() == [1]


def test_links_that_a_script_picks_from_a_store(store):
    data, whole = tiga.pyg.load(store), plain()
    loader = LinkNeighborLoader(data, [1], data.edge_index[:, 5:20], batch_size=15)
    with loader.enable_cpu_affinity():
        (batch,) = loader
    assert_close(batch.n_id[batch.edge_label_index], whole.edge_index[:, 5:20])
    data.edge_index = torch.tensor(data.edge_index.numpy())
    _, split, _ = RandomLinkSplit()(data)
    (batch,) = LinkNeighborLoader(split, [2], split.edge_label_index, batch_size=whole.num_edges)
    assert_close(batch.n_id[batch.edge_label_index], split.edge_label_index)
    assert_close(batch.n_id[batch.edge_index], split.edge_index[:, batch.e_id])
    assert_close(batch.x, whole.x[batch.n_id])


def test_no_seeds_and_no_edges():
    data = Data(x=torch.ones(3, 1), edge_index=torch.zeros(2, 0).long())
    assert list(NeighborLoader(data, [2], torch.zeros(3).bool(), shuffle=True)) == []
    assert list(LinkNeighborLoader(data, [2])) == []
    assert [batch.num_edges for batch in NeighborLoader(data, [2, 2], batch_size=2)] == [0, 0]


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"neighbor_sampler": object()}, TypeError, "does not support neighbor_sampler"),
        ({"transform_sampler_output": print}, TypeError, "transform_sampler_output"),
        ({"fanout": 3}, TypeError, "no argument 'fanout'"),
        ({"num_neighbors": 3}, TypeError, "num_neighbors is a list"),
        ({"num_neighbors": [-2]}, ValueError, "num_neighbors must be at least 0"),
        ({"input_nodes": [NODES]}, IndexError, "input_nodes has 40, outside"),
        ({"input_nodes": [0.5]}, TypeError, "input_nodes must be integers"),
        ({"input_nodes": torch.ones(3).bool()}, ValueError, "a mask of 3"),
        ({"batch_size": 0}, ValueError, "batch_size"),
        ({"weight_attr": "y"}, ValueError, "weight_attr is 'y'"),
        ({"weight_attr": "edge_time"}, ValueError, "weight_attr 'edge_time' has the value -"),
        ({"time_attr": "x"}, TypeError, "time_attr must be integers"),
        ({"time_attr": "edge_time"}, ValueError, "pass input_time"),
        ({"subgraph_type": "induced", "disjoint": True}, ValueError, "disjoint"),
        ({"data": (None, None)}, TypeError, "FeatureStore"),
        ({"data": Data(num_nodes=2, adj_t=torch.eye(2))}, ValueError, "in place of adj_t"),
        ({"data": Data(edge_index=LINKS, num_nodes=5)}, IndexError, "has the node 9"),
    ],
)
def test_what_is_refused(options, error, message):
    with pytest.raises(error, match=message):
        next(iter(NeighborLoader(**{"data": plain(), "num_neighbors": [2]} | options)))
