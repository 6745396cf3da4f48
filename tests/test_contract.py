"""Return types, defaults and exceptions that the API states and no test of a feature pins down.

`public_api.txt` holds the names and the signatures.
"""

import dataclasses
import gc
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import tiga as tg
from tests.messages.support import program
from tests.tensors.support import DTYPES, scratch_files
from tiga.kernels.threads import thread_count
from tiga.storage import budgets
from tiga.storage.budgets import MiB
from tiga.storage.memory import scope

OFFSETS, COLUMNS = [0, 2, 3, 3], [0, 1, 1]


@pytest.fixture(autouse=True)
def _nothing_to_compile(monkeypatch, tmp_path):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def x():
    return tg.tensor([[1.0, 2.0, 3.0], [4.0, 5.0, 6.0]], requires_grad=True)


@pytest.fixture
def graph():
    return tg.Graph.from_csr(tg.tensor(OFFSETS), tg.tensor(COLUMNS))


# Tensors.


@pytest.mark.parametrize("name", DTYPES)
def test_only_floats_and_complex_numbers_require_gradients(name):
    dtype = getattr(tg, name)
    like = tg.empty(2, dtype=dtype)
    assert isinstance(dtype, tg.DType) and not like.requires_grad
    for make in (
        lambda: tg.empty(2, dtype=dtype, requires_grad=True),
        lambda: tg.zeros_like(like, requires_grad=True),
        lambda: tg.ones_like(like, requires_grad=True),
        lambda: tg.from_torch(torch.ones(2, dtype=getattr(torch, name)), requires_grad=True),
    ):
        if name.startswith(("float", "complex")):
            assert (make().dtype, make().shape, make().requires_grad) == (dtype, (2,), True)
        else:
            with pytest.raises(TypeError, match="gradient"):
                make()


@pytest.mark.parametrize(
    ("view", "shape"),
    [
        (lambda x: x.reshape((3, -1)), (3, 2)),
        (lambda x: x.permute([1, 0]), (3, 2)),
        (lambda x: x[None].T, (3, 2, 1)),
        (lambda x: x[None, :1].squeeze(-2), (1, 3)),
        (lambda x: x.unsqueeze(-1), (2, 3, 1)),
        (lambda x: x.broadcast_to((4, 2, 3)), (4, 2, 3)),
        (lambda x: x[None].sum((0, 2)), (2,)),
        (lambda x: x.sum(keepdims=True), (1, 1)),
        (lambda x: x.checkpoint(), (2, 3)),
    ],
)
def test_results_are_lazy_tensors(x, view, shape):
    result = view(x * 2)
    assert (type(result), result.shape, result.execution) == (tg.Tensor, shape, None)
    assert not result.residency["resident"]


def test_conversions_give_python_numpy_and_torch_values(x):
    assert type(x.sum().tolist()) is float and x.conj().tolist() == x.tolist()
    assert type(x.to_numpy()) is np.ndarray and type(x.expression()) is str
    assert torch.equal(x.T.to_torch(copy=True), torch.arange(1.0, 7.0).view(2, 3).T)


def test_topk_is_a_pair(x):
    values, indices = x.topk(1)
    assert (values.tolist(), indices.tolist(), indices.dtype) == ([[3], [6]], [[2], [2]], tg.int64)


def test_auto_is_a_back_end(monkeypatch, x):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "auto")
    assert (x * 2).realize().execution["backend"] == "cpu-c"


def test_a_joint_plan_gives_a_tuple_for_a_sequence(x):
    plan = tg.autograd.joint_plan((x * x).sum(), [x])
    value, (gradient,) = plan.run()
    assert type(plan) is tg.autograd.JointAutogradPlan and type(plan.explain()) is str
    assert (value.item(), gradient.tolist()) == (91, (2 * x).tolist())


# Graphs.


@pytest.mark.parametrize("device", [None, "cpu", tg.Device("cpu")], ids=repr)
def test_every_way_to_name_the_cpu(device, graph, x):
    tg.save(graph, "g.gfg")
    with tg.execution(device=device):
        made = [
            *(tg.tensor(1, device=device), tg.empty(1, device=device)),
            *(tg.load(x.save("x"), device=device), tg.Graph.open("g.gfg", device=device)),
            *(tg.Graph.regular(2, 1, device=device), tg.Graph.stencil((2,), device=device)),
            *(tg.Graph.dense(2, device=device), tg.Graph.triangular(2, device=device)),
        ]
    assert {each.device for each in made} == {tg.Device("cpu")}


def test_native_indices_come_back_native(graph):
    flipped = graph.transpose()
    assert [(type(each), each.tolist()) for each in graph.resolve_csr()] == [
        (tg.Tensor, OFFSETS),
        (tg.Tensor, COLUMNS),
    ]
    assert tg.tensor([5, 6, 7]).gather(flipped.edge_order).tolist() == [5, 6, 7]
    assert tg.Graph.cu_seqlens(tg.tensor([0, 2, 5])).num_edges == 9
    assert type(graph.ids_of([0])) is type(graph.rows_of([0])) is np.ndarray


def test_statistics_are_python_numbers(graph):
    counts = [*graph.degree_bounds(), *graph.degree_statistics(), *graph.degree_histogram()]
    assert {type(each) for each in [*counts, tg.Graph.regular(3, 2).fixed_degree()]} == {int}
    assert type(graph.source_index_span_ratio()) is float


def test_statistics_are_kept(graph):
    tg.save(graph, "g.gfg")
    with tg.execution() as run:
        paged = tg.load("g.gfg")
        reads = [
            (paged.degree_histogram(), paged.source_index_span_ratio())
            and run.memory_report()["bytes_read"]
            for _ in range(2)
        ]
    assert reads[0] == reads[1] > 0


def test_schemas_of_geometric_graphs():
    points = torch.tensor([[0.0], [1.0], [3.0]])
    graphs = {"radius": tg.Graph.radius(points, 1), "knn": tg.Graph.knn(points, 1)}
    for kind, graph in graphs.items():
        assert isinstance(graph, tg.Graph) and graph.num_edges is None
        schema = dataclasses.astuple(graph.schema)[:5]
        assert schema == (3, 3, f"geometric_{kind}", "dynamic", f"procedural_{kind}")
        with pytest.raises(ValueError, match="cannot be saved"):
            tg.save(graph, "g.gfg")
    with pytest.raises(TypeError, match="metric"):
        tg.Graph.knn(points, 1, metric=lambda src, dst, edge: edge.distance)


def test_an_implicit_graph_is_transposed_into_a_csr():
    flipped = tg.Graph.dense(3, 2).transpose()
    assert (flipped.num_src, flipped.num_dst) == (2, 3)
    assert flipped.schema.realization == "materialized_csr"


def test_importing_gives_a_paged_graph_and_takes_a_budget_inside_a_scope():
    Path("e.txt").write_text("7 9 0.5\n")
    with tg.execution(memory={"ram": "8MiB"}):
        graph = tg.import_edges("e.txt", "g.gfg", memory="auto")
    assert (type(graph), graph.schema.realization) == (tg.Graph, "paged_csr")
    assert graph.fields("edge")["weight"].dtype == tg.float64
    with pytest.raises(KeyError, match="8"):
        graph.rows_of([8])


def test_progress_is_shown_on_a_terminal(monkeypatch, capsys):
    monkeypatch.setattr(sys.stderr, "isatty", lambda: True)
    Path("e.txt").write_text("7 9\n")
    tg.import_edges("e.txt", "g.gfg")
    assert "reading e.txt" in capsys.readouterr().err


def test_algorithms_give_a_native_vector():
    graph, jobs = tg.Graph.from_coo(torch.tensor([0, 1]), torch.tensor([1, 0])), tg.algorithms
    results = [jobs.pagerank(graph), jobs.connected_components(graph), jobs.bfs(graph, 0)]
    assert [(type(each), each.shape) for each in results] == [(tg.Tensor, (2,))] * 3
    assert [each.dtype for each in results] == [tg.float32, tg.int64, tg.int64]


# Message passing.


def test_a_program_sums_and_passes_the_sum_on_by_default(graph):
    class Copy(tg.MessagePassing):
        def edge(self, src, dst, edge):
            return src.x

    call = {"graph": graph, "src": {"x": tg.tensor([2.0, 3.0])}, "dst": {}}
    assert Copy().reference(**call).tolist() == Copy()(**call).tolist() == [5, 3, 0]
    assert (type(Copy().reference(**call)), type(Copy()(**call))) == (torch.Tensor, tg.Tensor)
    assert type(Copy()(**call | {"src": {"x": torch.ones(2)}})) is torch.Tensor


def test_what_a_program_reports(graph):
    layer = program(lambda src, dst, edge: src.x)
    with pytest.raises(RuntimeError, match="not been called"):
        layer.last_variant  # noqa: B018
    result = layer(graph=graph, src={"x": tg.ones(2)}, dst={})
    assert layer.cache_info == {"hits": 0, "misses": 1, "variants": 1}
    result.realize()
    for records, kind in [
        (layer.diagnostics, tg.AnalysisFinding),
        (layer.schedules, tg.MachineSchedule),
        (layer.variants, tg.CompiledVariant),
    ]:
        assert type(records) is tuple and {type(each) for each in records} == {kind}
    verdicts = {"accepted", "rejected", "warning", "unknown", "remark"}
    for finding in layer.diagnostics:
        assert finding.disposition in verdicts and finding.message in layer.explain()
    variant = layer.last_variant
    assert (variant.backend, variant.provider, variant.lowering) == (
        "python-oracle",
        "numpy",
        "csr",
    )
    assert "plan" in variant.passes
    assert layer.ir() == layer.ir("domain") == variant.artifacts["domain"]
    assert layer.ir("gf.kernel") == layer.ir("kernel")
    with pytest.raises(KeyError, match="domain"):
        layer.ir("ttgir")


@pytest.mark.parametrize(
    ("make", "kind"),
    [
        (tg.sum, tg.SumReducer),
        (tg.mean, tg.MeanReducer),
        (tg.prod, tg.ProductReducer),
        (tg.min, tg.MinReducer),
        (tg.max, tg.MaxReducer),
        (tg.online_softmax, tg.OnlineSoftmaxReducer),
    ],
)
def test_built_in_reducers(make, kind):
    reducer = make()
    assert type(reducer) is kind and isinstance(reducer, tg.Reducer)
    assert (reducer.associative, reducer.commutative, reducer.deterministic) == (True, True, False)
    assert make(deterministic=True).deterministic


def test_a_reducer_of_ones_own_claims_nothing_until_it_says_so():
    class Exact(tg.Reducer):
        deterministic = True

    plain = tg.Reducer()
    assert (plain.associative, plain.commutative, plain.deterministic) == (False, False, False)
    assert Exact().deterministic and tg.Reducer(deterministic=True).deterministic


def test_calling_a_reducer_only_packs_its_messages(x):
    call, item = tg.sum()(x), tg.online_softmax()(score := x[:, 0], x)
    assert type(call) is tg.ReducerCall and call.messages[0] is x
    assert type(item) is tg.OnlineSoftmaxItem and item.score is score and item.value is x


@pytest.mark.parametrize("dtype", [tg.float64, torch.float64], ids=repr)
def test_softmax_accumulates_in_the_dtype_asked_for(dtype):
    softmax = tg.online_softmax(accumulation_dtype=dtype, block_prune_threshold=1)
    layer = program(lambda src, dst, edge: softmax(src.x * 0, src.x), softmax)
    result = layer(graph=tg.Graph.dense(3, 1), src={"x": torch.tensor([3e38] * 3)}, dst={})
    assert (result.dtype, result.item()) == (torch.float32, pytest.approx(3e38))


# Execution and storage.


def test_a_scope_without_budgets_sets_no_limit():
    with tg.execution() as run:
        assert type(run) is tg.ExecutionScope and run.memory_report()["budget_bytes"] == {}
    tiers = {"hbm": 1, "host-pinned": "2 KiB", "ram": 3, "ssd": 4}
    limits = tg.execution(memory=tiers).memory_report()["budget_bytes"]
    assert limits == {"device": 1, "host-pinned": 2048, "ram": 3, "nvme": 4}


def test_a_device_that_is_not_there_fails_when_it_is_used_and_an_argument_outranks_the_scope():
    outside = tg.tensor([1.0])
    with tg.execution(device="cuda:99"):
        assert tg.tensor([1.0], device="cpu").device == outside.device == tg.Device("cpu")
        with pytest.raises(RuntimeError, match="cuda:99"):
            tg.tensor([1.0])
    assert tg.tensor([1.0]).device == tg.Device("cpu")


def test_auto_is_a_budget_in_three_places_and_the_default(monkeypatch):
    monkeypatch.setattr(budgets, "cgroup_limits", lambda: [])
    share = budgets.auto_budget()
    limit = tg.execution(memory={"ram": "auto"}).memory_report()["budget_bytes"]["ram"]
    with tg.runtime.auto_offload("auto"):
        threshold = scope.offload_threshold()
    monkeypatch.setenv("TIGA_GRAPH_RAM_BUDGET", "auto")
    assert [limit, threshold, scope.offload_threshold()] == pytest.approx([share] * 3, rel=0.2)
    assert scope.current_scope().memory_report()["eviction_policy"] == "lru"


def test_outside_a_scope_a_value_beyond_the_budget_goes_to_disk(monkeypatch):
    monkeypatch.setenv("TIGA_GRAPH_RAM_BUDGET", "64MiB")
    assert tg.empty(65 * MiB, dtype=tg.bool).residency["backing"] == "temporary-spill"


def test_a_spill_file_goes_with_its_tensor(tmp_path):
    with tg.execution(spill_dir=tmp_path):
        value = tg.tensor([1.0, 2.0]).spill()
        assert scratch_files(tmp_path)
        del value
        gc.collect()
        assert not scratch_files(tmp_path)


def test_errors_of_the_file_system_pass_through(x):
    Path("file").touch()
    with tg.execution(spill_dir="file/spill"), pytest.raises(NotADirectoryError):
        tg.tensor([1.0]).spill()
    with pytest.raises(OSError, match="file"):
        x.save("file/x")


def test_saving_leaves_the_value_its_history_and_the_disk_budget_alone(x):
    with tg.execution(memory={"nvme": 0}):
        y = (x * x).realize()
        assert y.save("y") == Path("y") and tg.save(y, "y", overwrite=True) is None
    assert y.residency["resident"] and tg.autograd.grad(y.sum(), x).tolist() == (2 * x).tolist()


def test_named_snapshots_default_to_the_cache_folder(monkeypatch, tmp_path, x):
    monkeypatch.setenv("HOME", str(tmp_path))
    for name in ("TIGA_SPILL_DIR", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    x.disk(name="kept")
    assert [path.stem for path in (tmp_path / ".cache/tiga/spill").iterdir()] == ["kept"]
    assert not tg.from_disk("kept").requires_grad


def test_threads_default_to_the_cpus_that_may_be_used(monkeypatch):
    monkeypatch.delenv("TIGA_NUM_THREADS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 4, 6}, raising=False)
    assert thread_count() == 3
    monkeypatch.setenv("TIGA_NUM_THREADS", "5")
    assert thread_count() == 5


WITHOUT_TORCH = """
import sys
sys.modules["torch"] = None
import tiga as tg

class Copy(tg.MessagePassing):
    def edge(self, src, dst, edge):
        return src.x

x = tg.tensor([2.0, 3.0, 4.0], requires_grad=True)
with tg.runtime.auto_offload(0):
    graph = tg.Graph.stencil((3,), tg.stencil.moore())
print(tg.autograd.grad(Copy()(graph=graph, ndata={"x": x}).sum(), x).tolist(), graph.store.path)
"""


def test_torch_is_optional_and_an_offloaded_graph_goes_at_exit(monkeypatch):
    monkeypatch.delenv("TIGA_SPILL_DIR", raising=False)
    out = subprocess.check_output([sys.executable, "-c", WITHOUT_TORCH], text=True)
    gradient, store = out.rsplit(maxsplit=1)
    assert gradient == "[2.0, 3.0, 2.0]" and not Path(store).exists()
