"""Saving graphs with their fields, and what a paged graph offers."""

import pickle

import numpy as np
import pytest
import torch

import tiga as tg
from tests.storage import stores
from tests.tensors.support import Place, sample
from tiga.paging.topology import building


@pytest.fixture
def graph():
    return tg.Graph.from_csr(np.array([0, 2, 3, 3]), np.array([0, 1, 1]), sorted_by_dst=False)


def test_round_trip(graph, tmp_path):
    fields = {
        "src": {"x": torch.tensor([[1.0, 2.0], [3.0, 4.0]]).T, "nothing": np.ones((2, 0))},
        "dst": {"label": np.array([7, 8, 9])},
        "edge": {"weight": tg.arange(3) * 0.5},
    }
    assert tg.save(graph, tmp_path / "g.gfg", fields=fields) is None
    loaded = tg.load(tmp_path / "g.gfg")
    assert (loaded.schema.origin, loaded.schema.realization) == ("persistent", "paged_csr")
    assert not loaded.schema.sorted_by_dst and "g.gfg" in loaded.explain()
    assert (loaded.paged_rows(1, 3), loaded.paged_rows(2, 2)) == (((0, 1, 1), (1,)), ((0,), ()))
    for role, named in fields.items():
        stored = loaded.fields(role)
        assert not any(x.requires_grad or x.residency["resident"] for x in stored.values())
        assert {k: x.tolist() for k, x in stored.items()} == {
            k: x.tolist() for k, x in named.items()
        }
    assert loaded.fields("src", requires_grad=True)["x"].requires_grad
    with pytest.raises(ValueError, match="outside"):
        loaded.paged_rows(2, 4)
    with pytest.raises(ValueError, match="a role is"):
        loaded.fields("vertex")


def test_a_store_can_be_saved_over_itself_with_one_more_field(graph, tmp_path):
    path = tmp_path / "g.gfg"
    tg.save(graph, path, fields={"dst": {"a": tg.arange(3)}})
    with pytest.raises(FileExistsError):
        tg.save(graph, path)
    old = tg.load(path)
    tg.save(old, path, fields={"dst": {"b": old.fields("dst")["a"] * 2}}, overwrite=True)
    assert [x.tolist() for x in tg.load(path).fields("dst").values()] == [[0, 1, 2], [0, 2, 4]]
    assert old.fields("dst")["a"].tolist() == [0, 1, 2]


@pytest.mark.parametrize(
    ("error", "fields"),
    [
        (ValueError, {"src": {"x": np.ones(3)}}),
        (ValueError, {"edge": {"x": np.ones(())}}),
        (ValueError, {"node": {"x": np.ones(3)}}),
        (TypeError, {"dst": {"x": [1, 2, 3]}}),
    ],
)
def test_a_bad_field_leaves_no_store(graph, tmp_path, error, fields):
    with pytest.raises(error):
        tg.save(graph, tmp_path / "g.gfg", fields=fields)
    assert not list(tmp_path.iterdir())


def test_a_paged_transpose_takes_its_fields_along_within_the_budget(tmp_path):
    src, dst = np.random.default_rng(0).integers(0, 5000, (2, 60_000))
    graph, x = tg.Graph.from_coo(src, dst, num_src=5000, num_dst=5001), sample((5000, 8))
    ends = np.stack([src, dst], 1)[graph.edge_order.to_numpy()]
    tg.save(graph, tmp_path / "g.gfg", fields={"src": {"x": x}, "edge": {"ends": ends}})
    with Place(tmp_path, 512 << 10).scope("error"):
        flipped = tg.load(tmp_path / "g.gfg").transpose()
        offsets, columns = map(np.asarray, flipped.resolve_csr())
        expected = np.stack([np.arange(5000).repeat(np.diff(offsets)), columns], 1)
        np.testing.assert_array_equal(flipped.fields("edge")["ends"], expected)
        np.testing.assert_array_equal(flipped.fields("dst")["x"], x)
        assert flipped.fields("src") == {}
        del flipped


@pytest.mark.parametrize("ids", [[10, 20, 35], ["a", "b", "é"]])
def test_a_paged_transpose_keeps_the_ids(tmp_path, ids):
    (tmp_path / "edges.txt").write_text("{0} {1}\n{2} {1}\n".format(*ids), "utf-8")
    flipped = tg.import_edges(tmp_path / "edges.txt", tmp_path / "g.gfg", header=False).transpose()
    assert flipped.ids_of([0, 1, 2]).tolist() == ids
    assert flipped.paged_rows(0, 3) == ((0, 1, 1, 2), (1, 1))


def test_saving_keeps_all_that_a_store_has(tmp_path):
    for name in ("v4-unsigned-ids.gfg", "v4-string-ids.gfg"):
        tg.save(tg.load(stores.FIXTURES / name), tmp_path / name)
        for file in (stores.FIXTURES / name).glob("*.bin"):
            assert file.read_bytes() in {each.read_bytes() for each in (tmp_path / name).iterdir()}
        graph = tg.load(tmp_path / name)
        assert (graph.store.account, graph.store.times) == (stores.ACCOUNT, {("edge", "when")})
        assert graph.fields("node")["features"].shape == (4, 600)


def test_categories():
    graph = tg.load(stores.FIXTURES / "v4-string-ids.gfg")
    assert graph.categories("kind").tolist() == graph.transpose().categories("kind").tolist()
    assert graph.categories("kind").tolist() == stores.KINDS
    texts = graph.categories("kind", graph.fields("edge")["kind"])
    assert texts.tolist() == ["żyje", "", None, "knows", "knows", "żyje"]
    with pytest.raises(KeyError, match=r"it has 'kind' \(edge\)"):
        graph.categories("weight")
    with pytest.raises(IndexError, match="-1 to 2"):
        graph.categories("kind", [3])


def test_edge_order_is_real_wherever_a_graph_goes(tmp_path):
    src, dst = np.random.default_rng(0).integers(0, 9, (2, 50))
    order, graph = np.argsort(dst, kind="stable"), tg.Graph.from_coo(src, dst)
    with tg.runtime.auto_offload(ram=1):
        offloaded = tg.Graph.from_coo(src, dst)
    tg.save(graph, tmp_path / "g.gfg")
    loaded, placed = tg.load(tmp_path / "g.gfg"), graph.halo(tg.DeviceMesh("cpu", 2))
    for each in (offloaded, loaded, placed, *pickle.loads(pickle.dumps([graph, loaded]))):
        np.testing.assert_array_equal(each.edge_order, order, strict=True)
    joint = tg.Graph.cat([loaded, tg.Graph.regular(2, 1), graph])
    np.testing.assert_array_equal(joint.edge_order, [*order, 50, 51, *order + 52])
    tg.save(tg.Graph.regular(2, 1), tmp_path / "plain.gfg")
    assert tg.load(tmp_path / "plain.gfg").edge_order.tolist() == [0, 1]


def test_an_unknown_edge_order_is_an_error(graph, tmp_path):
    ends = np.array([0, 1]), np.array([1, 0])
    tg.save(tg.Graph.from_coo(*ends), tmp_path / "bare.gfg", edge_order=False)
    old = tg.load(stores.FIXTURES / "v3-integer-ids.gfg")
    tg.save(old, tmp_path / "again.gfg")
    imported = tg.import_edges([ends], tmp_path / "imported.gfg")
    saved = (tg.load(tmp_path / name) for name in ("bare.gfg", "again.gfg"))
    for each in (old, imported, tg.Graph.cat([graph, old]), *saved):
        with pytest.raises(ValueError, match="does not know the order"):
            each.edge_order  # noqa: B018


def test_a_stored_transpose_takes_the_place_of_sorting(tmp_path, monkeypatch):
    class Weighted(tg.MessagePassing):
        reducer = tg.sum()

        def edge(self, src, dst, edge):
            return src.x * edge.w

    src, dst = np.random.default_rng(0).integers(0, 30, (2, 400))
    graph, weights = tg.Graph.from_coo(src, dst, num_src=30, num_dst=33), np.arange(400.0)
    fields = {"edge": {"w": weights[graph.edge_order.to_numpy()]}}
    tg.save(graph, tmp_path / "g.gfg", fields=fields, both_directions=True)
    expected = graph.transpose()
    monkeypatch.setattr(building, "Sorter", None)
    stored = pickle.loads(pickle.dumps(tg.load(tmp_path / "g.gfg")))
    x = tg.tensor(np.ones(30), dtype=tg.float64, requires_grad=True)
    out = Weighted()(graph=stored, src={"x": x}, dst={}, edge=stored.fields("edge"))
    np.testing.assert_array_equal(tg.autograd.grad(out.sum(), x), np.bincount(src, weights))
    flipped = stored.transpose()
    for ours, theirs in zip(flipped.resolve_csr(), expected.resolve_csr(), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    order = expected.edge_order.to_numpy()
    np.testing.assert_array_equal(flipped.edge_order, order, strict=True)
    np.testing.assert_array_equal(flipped.fields("edge")["w"], fields["edge"]["w"][order])


def test_a_field_that_is_given_again_keeps_its_texts(tmp_path):
    graph = tg.load(stores.FIXTURES / "v4-string-ids.gfg")
    kind, when = (graph.fields("edge")[name] for name in ("kind", "when"))
    fields = {"edge": {"kind": kind, "same": kind, "next": kind + 1, "when": when * 2}}
    tg.save(graph, tmp_path / "g.gfg", fields=fields)
    for each in (tg.load(tmp_path / "g.gfg"), graph.with_fields(**fields)):
        assert list(each.attributes.categories) == [("edge", "kind"), ("edge", "same")]
        assert each.categories("same").tolist() == stores.KINDS and not each.attributes.times
