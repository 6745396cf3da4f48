"""The printed IR: xdsl accepts it, refuses it when damaged, and it tells computations apart."""

import os
import re
import subprocess
import sys
import weakref
from functools import partial

import numpy as np
import pytest

import tiga as tg
from tests.distributed.support import NODES, graph_and_placed, on_ranks
from tests.messages.support import REDUCERS, call_of, every_role, graph_named, inputs_for, program
from tiga.compiler import dialects, mlir
from tiga.compiler.ir import OPS, Node, Op
from tiga.compiler.ops import elementwise, indexing, reductions, views
from tiga.compiler.verifier import InvalidIRError

GRAPH = graph_named("rectangular")
SQUARE = graph_named("empty rows")


@pytest.fixture(autouse=True)
def _nothing_is_compiled(monkeypatch):
    monkeypatch.setenv("TIGA_TENSOR_BACKEND", "python")


def values(*shape, dtype="float32"):
    return tg.from_numpy(np.ones(shape, dtype), requires_grad=np.dtype(dtype).kind in "fc")


def layer_and_result(reducer):
    layer = every_role(reducer)
    inputs = [tg.from_torch(each) for each in inputs_for(GRAPH)]
    return layer, layer(**call_of(GRAPH, *inputs)), inputs


def spread(x, graph=SQUARE, reducer=None):
    return program(lambda src, dst, edge: src.x, reducer)(graph, src={"x": x}, dst={})


def tensor_expression(x):
    index = tg.tensor([2, 0, 2, 1])
    parts = [
        x[::-2, 1:].T.reshape(-1),
        (x @ x.T).cumsum(1, reverse=True).max(0),
        x.gather(index).segment_sum(index, 3).min(1),
        x.segment_max(index, 3).sum(0) + x.segment_min(index, 3).sum(0),
        x.checkpoint().topk(2).values.astype(tg.float16).sum(1) * x.detach().argmax(),
    ]
    return tg.concat(parts).sum()


def test_every_operation_on_tensors_is_printed_and_verified():
    x, z = values(4, 3), values(4, 3, dtype="complex64")
    everything = [op for op in OPS.values() if type(op) is elementwise.Elementwise]
    operands = {"f": x, "i": x.astype(tg.int64), "c": z}
    kinds = [next(k for k in "fic" if k in op._kinds) for op in everything]
    nodes = [op(*[operands[k].node] * op.arity) for op, k in zip(everything, kinds, strict=True)]
    nodes += [views.alias(x.node), views.transfer(x.node, tg.Device("cuda"))]
    texts = [tg.Tensor(node).mlir(verify=True) for node in nodes]
    kinds = {"kind": np.zeros(GRAPH.num_edges, np.int64)}
    rows = tg.map_edges(lambda src, dst, edge: x[edge.kind], GRAPH, edge=kinds)
    texts += [each.mlir(verify=True) for each in (rows, *tg.autograd.grad(rows.sum(), [x]))]
    texts += [tensor_expression(x).mlir(verify=True)]
    texts += [tg.autograd.grad_mlir(tensor_expression(x), x, lower=each) for each in (True, False)]
    for text in texts[-2:]:
        dialects.verify(text)
    printed = set(re.findall(r'"(gf_tensor\.\w+)"', "".join(texts)))
    members = (
        x for module in (elementwise, views, reductions, indexing) for x in vars(module).values()
    )
    declared = {f"gf_tensor.{op.name}" for op in members if isinstance(op, Op)}
    assert declared - printed <= {"gf_tensor.take"}  # which is only ever inside a kernel


def test_the_text_of_a_small_expression():
    x = values(2, 3)
    assert (x * 2).sum(1, keepdims=True).mlir(verify=True).splitlines() == [
        "func.func @main(%0: tensor<2x3xf32>) -> (tensor<2x1xf32>) {",
        '  %1 = "gf_tensor.constant"() {value = 2.0 : f32} : () -> tensor<2x3xf32>',
        '  %2 = "gf_tensor.mul"(%0, %1) : (tensor<2x3xf32>, tensor<2x3xf32>) -> tensor<2x3xf32>',
        '  %3 = "gf_tensor.sum"(%2) {axes = [1]} : (tensor<2x3xf32>) -> tensor<2x1xf32>',
        '  "func.return"(%3) : (tensor<2x1xf32>) -> ()',
        "}",
    ]


@pytest.mark.parametrize(
    ("dtype", "constants"),
    [
        ("float16", [0.1, 65504, 6e-8, -np.inf]),
        ("float32", [0.1, -0.0, 1e-45, 3e38, 1e10, np.inf, np.nan]),
        ("float64", [1 / 3, 5e-324, 1e300, -np.inf]),
        ("complex64", [1.5 - 0.1j, complex(np.inf, 0)]),
        ("int32", [-(2**31)]),
        ("int64", [2**63 - 1, -(2**63)]),
        ("bool", [True, False]),
    ],
)
def test_constants_read_back_with_the_same_bits(dtype, constants):
    for constant in constants:
        text = tg.full((2,), constant, dtype=dtype).mlir(verify=True)
        value = dialects.parse(text)[0].regions[0].operations[0].attributes["value"]
        value = complex(*value) if dtype == "complex64" else value
        assert np.array(value, dtype).tobytes() == np.array(constant, dtype).tobytes()


@pytest.mark.parametrize("name", ["mean", "max", "softmax", "variance", "tanh cell"])
def test_each_stage_of_a_call_and_its_gradient_verify(name):
    layer, result, inputs = layer_and_result(REDUCERS[name]())
    text = result.mlir(verify=True)
    assert text.count('"gf.message"') == 1
    dialects.verify(tg.autograd.grad_mlir(result.sum(), inputs[0]))
    stages = {"domain": "gf.message", "fused": "gf.fused", "iter": "gf_iter.pages"}
    stages |= {"kernel": "gf.kernel", "task": "gf_task.launch"}
    for stage, operation in stages.items():
        assert operation in layer.ir(stage)
        assert layer.ir(f"gf.{stage}") == layer.ir(stage)
        dialects.verify(layer.ir(stage))
    assert layer.ir("iteration") == layer.ir("iter")
    with pytest.raises(KeyError, match="'llvm' was not produced"):
        layer.ir("llvm")


def test_the_iteration_stage_has_the_plan_that_ran():
    layer = program(lambda src, dst, edge: src.x)
    layer(SQUARE, src={"x": values(14)}, dst={}, page_rows=5).realize()
    plan = dialects.parse(layer.ir("iter"))[0].attributes
    assert (plan["layout"], plan["strategy"], plan["page_rows"]) == ("csr", "resident sources", 5)


def test_a_loop_and_its_gradient_do_not_grow_with_the_count():
    x = values(14)
    texts = []
    for count in (10, 10_000):
        y = tg.while_loop(x, lambda v: v.sum() < 9, lambda v: spread(v) * x, max_iterations=count)
        y = tg.repeat(y, lambda v: v.tanh(), iterations=count)
        texts.append(y.mlir(verify=True) + tg.autograd.grad_mlir(y.sum(), x))
        dialects.verify(tg.autograd.grad_mlir(y.sum(), x))
    assert {"gf_control.while", "gf_control.repeat", "gf_control.reverse"} <= set(
        re.findall(r"gf_control\.\w+", texts[0])
    )
    assert texts[0] == texts[1].replace("10000", "10") != texts[1]


def test_a_solve_and_its_adjoint_verify():
    rhs, shift = values(14), values(14)
    x = tg.solvers.solve(
        lambda v: spread(v) + 9 * shift * v, rhs, method="bicgstab", rtol=1e-4, max_iterations=50
    ).solution
    assert x.mlir(verify=True).count('"gf_linalg.solve"') == 1
    backward = tg.autograd.grad_mlir(x.sum(), shift)
    dialects.verify(backward)
    assert backward.count('"gf_linalg.solve"') == 2
    with pytest.raises(InvalidIRError, match="its results should be"):
        dialects.verify(x.mlir().replace("tensor<i1>, tensor<i64>", "tensor<i1>, tensor<i32>"))


def test_the_operations_of_several_ranks_verify():
    def texts(runtime, mesh):
        _, placed = graph_and_placed("random", mesh)
        x = values(NODES // 2, 2)
        loss = placed.all_reduce(spread(x, placed).sum())
        return loss.mlir(verify=True), tg.autograd.grad_mlir(loss, x)

    for forward, backward in on_ranks(2, texts):
        assert "gf_dist.all_reduce" in forward and "gf_dist.halo_exchange" in backward
        dialects.verify(backward)
        with pytest.raises(InvalidIRError, match="halo_exchange is not valid"):
            dialects.verify(backward.replace("sends = [", "sends = [1, "))


def test_a_computed_value_still_has_its_ir_and_keeps_no_graph_alive():
    graph = tg.Graph.regular(6, 2)
    y = tg.repeat(tg.ones(6), partial(spread, graph=graph), iterations=2)
    before, relation = y.mlir(), weakref.ref(graph.relation)
    assert y.tolist() == [4] * 6
    del graph
    assert relation() is None
    assert y.mlir(verify=True) == before


def test_grad_mlir_gives_the_request_or_the_gradient():
    x = values(2, 2)
    loss = x.sin().sum()
    request, lowered = (tg.autograd.grad_mlir(loss, x, lower=each) for each in (False, True))
    assert "gf_tensor.vjp" in request and "gf_tensor.cos" not in request
    assert "gf_tensor.vjp" not in lowered and "gf_tensor.cos" in lowered
    assert tg.autograd.grad_mlir(loss.realize(), x, lower=False) == request
    with pytest.raises(ValueError, match="pass grad_output"):
        tg.autograd.grad_mlir(x * 2, x)
    with pytest.raises(ValueError, match="does not depend"):
        tg.autograd.grad_mlir(loss, values(2))
    with pytest.raises(TypeError, match="not list"):
        tg.autograd.grad_mlir(loss, [x])


@pytest.mark.parametrize("name", REDUCERS)
def test_a_reducer_has_four_regions(name):
    reducer = REDUCERS[name]()
    text = reducer.mlir(message_dtypes=[tg.float16] * (1 + (name == "softmax")))
    dialects.verify(text)
    (operation,) = dialects.parse(text)
    assert (operation.name, len(operation.regions)) == ("gf.reducer", 4)
    assert operation.attributes["sym_name"] == reducer.name
    assert operation.attributes["commutative"] == reducer.commutative


def test_the_regions_of_a_reducer_are_its_functions():
    class Decayed(tg.Reducer):
        rate = tg.tensor(0.5)

        def identity(self):
            return 0.0

        def lift(self, message):
            return message.exp()

        def combine(self, left, right):
            return left * self.rate + right

        def finalize(self, state):
            return state.log()

    symbol = 'a "b"\\ é'
    (operation,) = dialects.parse(Decayed().mlir(symbol=symbol))
    assert operation.attributes["sym_name"] == symbol
    names = [{x.name.partition(".")[2] for x in each.operations} for each in operation.regions]
    assert [each - {"reshape"} for each in names] == [
        {"constant"},
        {"exp"},
        {"mul", "add"},
        {"log"},
    ]


def test_a_reducer_of_complex_or_integer_messages():
    assert "tensor<complex<f32>>" in tg.prod().mlir(message_dtypes=[tg.complex64])
    assert "{value = -2147483648 : i32}" in tg.max().mlir(message_dtypes=[tg.int32])


def test_bad_arguments_of_a_reducers_mlir():
    with pytest.raises(TypeError, match="sequence of dtypes"):
        tg.sum().mlir(message_dtypes=tg.float32)
    with pytest.raises(ValueError, match="does not take 2 messages"):
        tg.sum().mlir(message_dtypes=[tg.float32] * 2)
    with pytest.raises(ValueError, match="symbol"):
        tg.sum().mlir(symbol="")
    with pytest.raises(TypeError, match="score, value"):
        tg.online_softmax().mlir()


def sound_text():
    x = values(14, 2)
    y = tg.repeat(spread(x[:, ::-1] * 2).T, lambda v: v.exp(), iterations=3)
    return y.sum(1).mlir(verify=True)


@pytest.mark.parametrize(
    ("old", "new", "complaint"),
    [
        ("gf_tensor.exp", "gf_tensor.explode", "not valid MLIR"),
        ('"gf_tensor.mul"(%1', '"gf_tensor.mul"(%99', "not valid MLIR"),
        ('"gf_tensor.mul"(%1', '"gf_tensor.mul"(%3', "before its definition"),
        ("gf_tensor.mul", "gf_tensor.neg", "number of operands"),
        ("gf_tensor.mul", "gf_tensor.lt", "should be .*i1"),
        ("gf_tensor.mul", "gf_tensor.matmul", "matmul needs"),
        ("axes = [1]", "axes = [0]", "should be .*1x14"),
        ("axes = [1]", 'axes = "1"', "gf_tensor.sum is not valid"),
        (" {axes = [1]}", "", "axes"),
        ("order = [1, 0]", "order = [0, 1]", "permute is not valid"),
        ("start = 1", "start = 2", "leaves an axis"),
        ("num_src = 14", "num_src = 15", "src value should be .*15x2"),
        ("num_dst = 14", "num_dst = 15", "dst value should be .*15x2"),
        ("relation = @graph0", "relation = @other", "lacks 'other'"),
        ('roles = ["src"]', 'roles = ["edge"]', "edge value should be .*30x2"),
        ("associative = true", "associative = false", "do not match"),
        ("iterations = 3", "iterations = -3", "negative count"),
        ("gf_control.repeat", "gf_control.while", "lacks 'max_iterations'"),
        ("f64", "f32", "merge's arguments"),
        ("tensor<2xf32>", "tensor<?xf32>", "not the type of a Tiga tensor"),
        ('"gf.yield"', '"func.return"', "not valid MLIR"),
    ],
)
def test_damaged_ir_is_refused(old, new, complaint):
    text = sound_text()
    assert old in text
    with pytest.raises(InvalidIRError, match=complaint):
        dialects.verify(text.replace(old, new))


def test_an_implicit_broadcast_is_refused():
    a, b = values(2, 3).node, values(1, 3).node
    with pytest.raises(ValueError, match="need a cast or a broadcast"):
        tg.Tensor(Node(elementwise.add, (a, b), a.shape, a.dtype)).mlir(verify=True)


def test_parsing_and_printing_again_keeps_the_operations():
    text = sound_text()
    (function,) = [each for each in dialects.parse(text) if each.name == mlir.FUNCTION]
    names = re.findall(r'^  (?:\S+ = )?"([\w.]+)"', text, re.MULTILINE)
    assert [each.name for each in function.regions[0].operations] == names[:-1]


def test_different_computations_have_different_hashes():
    x, y, twin = values(14, 14), values(14, 14), graph_named("empty rows")
    band, softmax = tg.Graph.dense(14), tg.online_softmax

    def attend(reducer):
        layer = program(lambda src, dst, edge: reducer(src.x[:, 0], src.x), reducer)
        return layer(band, src={"x": x}, dst={})

    results = [
        *(x - y, y - x, x - x, x * 0.0, x * -0.0, x * 1.0000001, x * 1, x.astype(tg.float64)),
        *(x[:7], x[7:], x[::2], x[:, :7].T, x.cumsum(0), x.cumsum(1), x.cumsum(1, reverse=True)),
        *(x.topk(2).indices, x.topk(2, largest=False).indices),
        *(spread(x, reducer=each) for each in (tg.sum(), tg.sum(deterministic=True), tg.max())),
        *(spread(x) + spread(y, graph) for graph in (SQUARE, twin)),
        *(attend(softmax(block_prune_threshold=each)) for each in (None, 0.1, 0.2)),
        *(tg.repeat(x, tg.Tensor.sin, iterations=count) for count in (1, 2)),
        tg.repeat(x, tg.Tensor.cos, iterations=2),
    ]
    hashes = {(each + 0).realize().execution["semantic_hash"] for each in results}
    assert len(hashes) == len(results)


def test_the_order_of_building_does_not_change_the_text():
    x = values(3)
    first, second = x.sin(), x.cos()
    later_second, later_first = x.cos(), x.sin()
    assert (first - second).mlir() == (later_first - later_second).mlir()


def test_the_hash_is_the_same_in_other_processes():
    source = """if True:
        import sys, tiga as tg
        class Mean(tg.MessagePassing):
            reducer = tg.mean()
            def edge(self, src, dst, edge): return src.x * dst.x
        x, graph = tg.tensor([1.0, 2.0, 3.0], requires_grad=True), tg.Graph.regular(3, 2)
        y = tg.repeat(x, lambda v: Mean()(graph, ndata={"x": v}) * x, iterations=3)
        print(tg.autograd.grad(y.sum(), x).realize().execution["semantic_hash"])
        assert "xdsl" not in sys.modules
    """
    command = [sys.executable, "-c", source]
    outputs = {
        subprocess.check_output(command, env=os.environ | {"PYTHONHASHSEED": seed}) for seed in "12"
    }
    assert len(outputs) == 1


def test_only_verifying_needs_xdsl(monkeypatch):
    monkeypatch.setitem(sys.modules, "xdsl", None)
    assert "gf.reducer" in tg.sum().mlir()
    assert "gf_tensor.neg" in (-values(2)).mlir()
    with pytest.raises(ModuleNotFoundError, match="pip install xdsl"):
        (-values(2)).mlir(verify=True)
