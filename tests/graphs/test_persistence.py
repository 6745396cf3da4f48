"""Saving graphs with their fields, and what a paged graph offers."""

import numpy as np
import pytest
import torch

import tiga as tg
from tests.tensors.support import Place, sample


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
        loaded.fields("node")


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
