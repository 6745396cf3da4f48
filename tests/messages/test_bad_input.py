import math

import numpy as np
import pytest
import torch
from torch.nn import functional as F

import tiga as tg
from tests.messages.support import graph_named, normal, program

GRAPH = graph_named("rectangular")  # 19 sources, 5 destinations, 25 edges
X = normal(19, 3)
COPY = program(lambda src, dst, edge: src.x)


def overwrite(x):
    x[0] = 1


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: torch.fft.fft(x), "fft_fft is not supported"),
        (lambda x: x.sort(), "sort is not supported"),
        (lambda x: np.median(x), "median is not supported"),
        (lambda x: np.asarray(x), "no values yet"),
        (lambda x: np.spacing(x), "spacing is not supported"),
        (lambda x: F.alpha_dropout(x, training=True), "alpha_dropout is not among the random"),
        (lambda x: x.unsqueeze_(1), "unsqueeze_ is not supported"),
        (lambda x: x - x.mean(0), "mean mixes values along the first axis"),
        (lambda x: x / x.sum(), "sum mixes values along the first axis"),
        (lambda x: torch.softmax(x, 0), "softmax mixes values along the first axis"),
        (lambda x: torch.cat([x, x]), "cat mixes values along the first axis"),
        (lambda x: x[1:], "mixes values along the first axis"),
        (lambda x: x @ x.T, "mixes values along the first axis"),
        (lambda x: torch.nn.BatchNorm1d(3)(x), "batch_norm in training"),
        (lambda x: x * torch.ones_like(x).sum(), "sum mixes values along the first axis"),
        (lambda x: x * X[0].expand_as(x).sum(0), "sum mixes values along the first axis"),
        (lambda x: x * tg.ones(x.shape).reshape(-1).sum(), "first"),
        (lambda x: x[:24], "mixes values along the first axis"),
        (lambda x: x + torch.zeros(x.shape[0], 3), "lengths as one tuple"),
        (lambda x: x if x > 0 else -x, "no truth value"),
        (lambda x: x[x > 0], "indexing"),
        (lambda x: math.exp(x), "single element"),
        (lambda x: torch.roll(x, 1), "this form of roll"),
    ],
)
def test_an_untraceable_operation_is_named_with_its_line(function, cause):
    with pytest.raises(TypeError, match=f"the edge function cannot be traced: .*{cause}") as error:
        program(lambda src, dst, edge: function(src.x))(graph=GRAPH, src={"x": X}, dst={})
    assert f'"{__file__}", line {function.__code__.co_firstlineno}:' in str(error.value)


def test_errors_in_the_node_function_say_so():
    layer = program(lambda src, dst, edge: src.x, node=lambda dst, total: overwrite(total))
    with pytest.raises(TypeError, match=r"(?s)node function.*first axis.*x\[0\] = 1"):
        layer(graph=GRAPH, src={"x": X}, dst={})


def test_a_shape_error_speaks_of_rows():
    layer = program(lambda src, dst, edge: src.x * edge.w)
    with pytest.raises(ValueError, match=r"(?s)\(rows, 3\).*\(rows,\).*src.x \* edge.w"):
        layer(graph=GRAPH, src={"x": X}, dst={}, edge={"w": normal(25)})


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ({"dst": None}, TypeError, "both src and dst"),
        ({"ndata": {"x": X}}, TypeError, "not both"),
        ({"src": None, "dst": None, "ndata": {"x": X}}, ValueError, "19 and 5"),
        ({"src": {"x": X[1:]}}, ValueError, r"src field 'x' has shape \(18, 3\).*\(19, 3\)"),
        ({"dst": {"y": X}}, ValueError, r"dst field 'y' has shape \(19, 3\).*\(5, 3\)"),
        ({"edge": {"w": X[:, 0]}}, ValueError, r"edge field 'w' has shape \(19,\).*\(25,\)"),
        ({"src": {"x": X.sum()}}, ValueError, r"src field 'x' has shape \(\)"),
        ({"src": {"x": X.to("meta")}}, ValueError, "src field 'x' is on meta"),
        ({"src": {"x": X.to(torch.uint16)}}, TypeError, "src field 'x' is torch.uint16"),
        ({"src": {"x": [1.0] * 19}}, TypeError, "src field 'x' must be .* not list"),
        ({"src": X}, TypeError, "src maps names to fields"),
        ({"src": {"z": X}}, TypeError, "no src field 'x'; the call has: 'z'"),
        ({"graph": "g.gfg"}, TypeError, "tg.Graph, not str"),
        ({"alpha": 2}, TypeError, "has a parameter 'alpha'"),
        ({"page_rows": 0}, ValueError, "page_rows must be a positive integer"),
        ({"prefetch_depth": -1}, ValueError, "prefetch_depth must be a positive integer"),
        (
            {"graph": tg.Graph.knn(X, 1), "edge": {"distance": X}},
            ValueError,
            "provides the edge field 'distance' itself",
        ),
    ],
)
@pytest.mark.parametrize("run", [COPY, COPY.reference], ids=["call", "reference"])
def test_bad_calls(run, call, error, message):
    with pytest.raises(error, match=message):
        run(**{"graph": GRAPH, "src": {"x": X}, "dst": {}} | call)


class Unequal(tg.Reducer):
    def identity(self):
        return 0.0, 0.0


class LearnedStart(tg.Reducer):
    associative = True

    def identity(self):
        return normal(3)


class Growing(tg.Reducer):
    def identity(self):
        return 0.0

    def combine(self, left, right):
        return torch.cat([left, right], -1)


SOFTMAX = tg.online_softmax()


@pytest.mark.parametrize(
    ("edge", "reducer", "error", "message"),
    [
        (lambda x: x, tg.sum, TypeError, r"an instance such as tg.sum\(\)"),
        (lambda x: None, tg.sum(), TypeError, "must return a tensor, not NoneType"),
        (lambda x: torch.ones(3), tg.sum(), TypeError, "first axis is not that of its fields"),
        (lambda x: x.to(torch.uint16), tg.sum(), TypeError, "uint16"),
        (lambda x: (x, x), tg.sum(), TypeError, "sum takes one message, but edge.. gave 2"),
        (lambda x: x * 1j, tg.max(), TypeError, "complex messages have no max"),
        (lambda x: x, SOFTMAX, TypeError, r"self.reducer\(score, value\)"),
        (lambda x: SOFTMAX(x, x[:, 0]), SOFTMAX, ValueError, r"\(rows, 3\) and \(rows,\)"),
        (lambda x: SOFTMAX(x, x), tg.sum(), TypeError, "called online_softmax"),
        (lambda x: x, tg.Reducer(), TypeError, r"needs an identity\(\)"),
        (lambda x: x, Unequal(), TypeError, r"2 values, but lift\(\) gives 1"),
        (lambda x: x, LearnedStart(), TypeError, "set associative = False"),
        (lambda x: x, Growing(), ValueError, r"reducer Growing.*\(rows, 6\).*\(rows, 3\)"),
    ],
)
def test_bad_programs(edge, reducer, error, message):
    with pytest.raises(error, match=message):
        program(lambda src, dst, _: edge(src.x), reducer)(graph=GRAPH, src={"x": X}, dst={})


@pytest.mark.parametrize(
    ("make", "options", "error"),
    [
        (tg.sum, {"identity": "0"}, TypeError),
        (tg.mean, {"empty": None}, TypeError),
        (tg.online_softmax, {"block_prune_threshold": 0}, ValueError),
        (tg.online_softmax, {"block_prune_threshold": 1.5}, ValueError),
        (tg.online_softmax, {"accumulation_dtype": tg.int32}, TypeError),
    ],
)
def test_bad_reducer_options(make, options, error):
    with pytest.raises(error, match=next(iter(options))):
        make(**options)


@pytest.mark.parametrize("edge", [0, (1 << 21) - 1, 1 << 21, 5_000_000 - 1])
def test_a_bad_column_is_found_in_any_part_of_a_large_graph(edge):
    columns = np.zeros(5_000_000, np.int32)
    graph = tg.Graph.from_csr(np.array([0, len(columns)], np.int32), columns, num_src=19)
    columns[edge] = 19
    with pytest.raises(ValueError, match=f"col_idx has 19 at edge {edge},"):
        COPY(graph=graph, src={"x": X}, dst={}).tolist()
