"""Where 32-bit counts, float32 sums and the operating system's limits give out."""

import mmap
import os
import resource
from unittest import mock

import numpy as np
import pytest
import torch

import tiga as tg
from tests.graphs.importing.support import assert_has_edges, edges_of
from tests.robustness.programs import Gather
from tests.storage.processes import in_fork
from tests.storage.stores import edit_manifest, write_foreign_snapshot, write_old_store
from tiga.paging.sorting import external as sorting
from tiga.storage.files.io import read_exactly, write_all
from tiga.storage.formats.metadata import MAX_RANK


def write_at(path, offset, values):
    with path.open("r+b") as sparse:
        sparse.seek(offset)
        sparse.write(values.tobytes())


@pytest.mark.parametrize("edges", [2**31 + 2, 2**32 + 2])
def test_rows_and_fields_far_into_a_store(tmp_path, edges):
    path = write_old_store(tmp_path / "g.gfg", [0, edges - 2, edges], [])
    write_at(path / "col_idx.bin", (edges - 2) * 8, np.array([1, 0]))
    (path / "w.bin").touch()
    write_at(path / "w.bin", (edges - 2) * 4, np.array([3, 4], np.float32))
    field = {"role": "edge", "name": "w", "shape": [edges], "dtype": "float32", "file": "w.bin"}
    edit_manifest(path, format="tiga.gfg.csr.v2", num_edges=edges, fields=[field])
    graph = tg.load(path)
    weights = graph.fields("edge")["w"]
    assert graph.paged_rows(1, 2) == ((0, 2), (1, 0))
    assert graph.in_degree().tolist() == [edges - 2, 2]
    assert (weights[-3:] * 2).tolist() == [0, 6, 8]
    assert weights.gather(tg.tensor([edges - 1, 0], dtype=tg.int64)).tolist() == [4, 0]


def test_a_kernel_reaches_sources_past_32_bits(tmp_path):
    x = np.lib.format.open_memmap(tmp_path / "x.npy", "w+", np.float32, (2**32 + 2,))
    sources = np.array([2**31 + 1, 2**32 + 1, 1])
    x[sources] = 1, 20, 300
    graph = tg.Graph.from_csr(np.array([0, 2, 3]), sources, num_src=len(x))
    # A Torch tensor is used at once. A lazy call on an array would hash all 16 GiB twice.
    for field in (torch.from_numpy(x), tg.open_array(tmp_path / "x.npy")):
        with tg.execution(memory={"ram": "64MiB"}):
            assert Gather()(graph=graph, src={"x": field}, dst={}).tolist() == [21, 300]


def test_one_transfer_may_exceed_what_the_system_moves_at_once(tmp_path):
    """The memory and the disk are spared all but the last byte of each call."""
    size, preadv, pwrite = 2**31 + 4096, os.preadv, os.pwrite

    def last_byte(move, data, at):
        assert len(data) < 2**31
        return len(data) - 1 + move(data[-1:], at + len(data) - 1)

    def read(file, into, at):
        return last_byte(lambda byte, at: preadv(file, [byte], at), *into, at)

    def write(file, data, at):
        return last_byte(lambda byte, at: pwrite(file, byte, at), data, at)

    (path := tmp_path / "sparse").touch()
    write_at(path, size - 1, np.uint8(7))
    with mmap.mmap(-1, size, mmap.MAP_PRIVATE) as memory, memoryview(memory) as view:
        with path.open("rb") as file, mock.patch("os.preadv", read):
            read_exactly(file.fileno(), 0, view, path)
        assert view[-1] == 7
        with path.open("w+b") as file, mock.patch("os.pwrite", write):
            write_all(file.fileno(), 1, view, path)
            assert os.pread(file.fileno(), 2, size) == b"\7"


@pytest.mark.parametrize("budget", ["1MiB", "1GiB"], ids=["split", "whole"])
def test_a_row_of_more_edges_than_float32_can_count(tmp_path, budget):
    edges = 2**24 + 2**22
    path = write_old_store(tmp_path / "g.gfg", [0, edges], [], index_dtype="int32")
    os.truncate(path / "col_idx.bin", edges * 4)
    edit_manifest(path, num_edges=edges)
    call = {"graph": tg.load(path), "src": {"x": tg.tensor([1.1], dtype=tg.float32)}, "dst": {}}
    with tg.execution(memory={"ram": budget}):
        assert Gather(tg.sum())(**call).item() == pytest.approx(1.1 * edges, rel=1e-6)
        assert Gather(tg.mean())(**call).item() == pytest.approx(1.1, rel=1e-6)


def test_ids_at_both_ends_of_int64(tmp_path):
    edges = [(2**63 - 1, -(2**63)), (-(2**63), 0), (2**63 - 2, 2**53 + 1), (-1, 2**63 - 1)]
    (text := tmp_path / "edges.txt").write_text("".join(f"{s} {d}\n" for s, d in edges))
    graph = tg.import_edges(text, tmp_path / "g.gfg")
    assert edges_of(graph.store) == edges
    assert graph.rows_of([2**63 - 1, -(2**63), 2**63 - 2]).tolist() == [5, 0, 4]


def test_thousands_of_runs_with_256_descriptors(tmp_path, monkeypatch):
    src, dst = np.random.default_rng(0).integers(0, 500, (2, 4000 + 2100))
    chunks = [(src[:4000], dst[:4000]), *zip(src[4000:, None], dst[4000:, None], strict=True)]
    add = sorting.Sorter.add

    def add_as_a_run(sorter, *record):  # full runs in such numbers would take gigabytes
        if sorter.count:
            sorter._spill()
        add(sorter, *record)

    monkeypatch.setattr(sorting.Sorter, "_rows_within", lambda *_: 4000)
    monkeypatch.setattr(sorting.Sorter, "add", add_as_a_run)

    def child():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
        with mock.patch.object(sorting, "_Run", wraps=sorting._Run) as runs:
            graph = tg.import_edges(chunks, tmp_path / "g.gfg")
        assert runs.call_count > 2000
        assert_has_edges(graph.store, src, dst)

    assert in_fork(child) == 0


def test_the_limit_on_the_rank(tmp_path):
    most = np.ones((1,) * MAX_RANK)
    for name in ("x.npy", "x.tga"):
        assert tg.load(tg.from_numpy(most).save(tmp_path / name)).to_numpy().shape == most.shape
    write_foreign_snapshot(path := tmp_path / "deep.tga", most, shape=[1] * (MAX_RANK + 1))
    with pytest.raises(ValueError, match=rf"deep\.tga .*{MAX_RANK} axes"):
        tg.load(path)
