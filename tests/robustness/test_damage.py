"""What a store contains cannot lead a kernel astray, or change its code."""

import os

import numpy as np
import pytest

import tiga as tg
from tests.robustness.programs import Gather
from tests.storage.stores import COLUMNS, OFFSETS, flip_bit, write_old_store, write_store

X = tg.from_numpy(np.arange(4.0))
JOBS = {
    "kernel": lambda graph: Gather()(graph=graph, src={"x": X}, dst={}, page_rows=3).tolist(),
    "out-degree": lambda graph: graph.out_degree().tolist(),
    "components": lambda graph: tg.algorithms.connected_components(graph).tolist(),
    "triangles": lambda graph: tg.algorithms.triangles(graph),
    "cores": lambda graph: tg.algorithms.core_number(graph),
    "transpose": lambda graph: graph.transpose(),
    "rows": lambda graph: graph.paged_rows(0, 4),
    "copy": lambda graph: tg.save(graph, graph.store.path.with_name("copy.gfg")),
}


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("index_dtype", ["int32", "int64"])
def test_indices_without_checksums_are_checked_before_they_are_followed(tmp_path, job, index_dtype):
    limits = np.iinfo(index_dtype)
    arrays = {"columns": COLUMNS} | ({} if job == "out-degree" else {"offsets": OFFSETS})
    for name, sound in arrays.items():
        for at in range(len(sound)):
            for value in (-1, 7, limits.min, limits.max):
                (harmed := sound.copy())[at] = value
                path = tmp_path / f"{name}{at}{value}.gfg"
                write_old_store(path, index_dtype=index_dtype, **{name: harmed})
                with pytest.raises(ValueError, match=path.name):
                    JOBS[job](tg.load(path))


@pytest.mark.parametrize("job", JOBS)
@pytest.mark.parametrize("harm", [flip_bit, os.truncate])
def test_harm_to_an_open_store_reaches_the_caller(tmp_path, job, harm):
    graph = tg.load(write_store(tmp_path / "g.gfg"))
    harm(tmp_path / "g.gfg" / "col_idx.bin", 4)
    with pytest.raises(ValueError, match=r"col_idx\.bin is (damaged: block 0|truncated)"):
        JOBS[job](graph)
    assert list(tmp_path.iterdir()) == [tmp_path / "g.gfg"]


@pytest.mark.parametrize("name", ["*/\n#error\n/*", "../../x", "a[0]; int b", "\0", "é" * 300])
def test_a_field_name_reaches_neither_the_source_nor_a_path(tmp_path, name):
    def source_for(name, path):
        class Named(tg.MessagePassing):
            def edge(self, src, dst, edge):
                return getattr(edge, name)

        tg.save(tg.Graph.regular(2, 1), path, fields={"edge": {name: np.array([1.0, 2.0])}})
        graph = tg.load(path)
        result = Named()(graph=graph, src={}, dst={}, edge=graph.fields("edge"))
        assert result.tolist() == [1, 2]
        return result.generated_code("c"), sorted(file.name for file in path.iterdir())

    code, files = source_for(name, tmp_path / "odd.gfg")
    assert "kernel(" in code
    assert (code, files) == source_for("w", tmp_path / "plain.gfg")
    assert len(list(tmp_path.iterdir())) == 2
