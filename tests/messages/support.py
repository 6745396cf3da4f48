"""Graphs, reducers and comparisons that the tests of message passing share."""

import numpy as np
import torch

import tiga as tg
from tests.paging.support import tune
from tiga.paging.planning.tuning import tuning

PLANS = "resident sources", "coalesced source reads", "shuffled sources", "source blocks"
RESIDENT, COALESCED, SHUFFLE, BLOCKS = PLANS
PANELS = "column panels"  # only for edge functions that treat columns apart
USED = "only the sources in use"


def program(edge, reducer=None, node=None):
    """A `MessagePassing` instance from plain functions."""
    members = {"edge": staticmethod(edge), "reducer": reducer or tg.sum()}
    if node:
        members["node"] = staticmethod(node)
    return type("Program", (tg.MessagePassing,), members)()


def _random_edges(num_src, num_dst, count):
    generator = np.random.default_rng(count)
    return generator.integers(num_src, size=count), generator.integers(num_dst, size=count)


def _long_row():
    src, dst = _random_edges(30, 30, 420)
    dst[:300], src[280:] = 4, 9  # row 4 is split going forward, and source 9 going backward
    return src, dst, 30, 32


EDGES = {
    "empty rows": (*_random_edges(12, 7, 30), 14, 14),
    "no edges": (*_random_edges(1, 1, 0), 5, 5),
    "no nodes": (*_random_edges(1, 1, 0), 0, 0),
    "duplicates": (np.array([1, 1, 1, 0, 2, 2]), np.array([0, 0, 0, 0, 2, 2]), 3, 3),
    "split row": _long_row(),
    "rectangular": (*_random_edges(19, 4, 25), 19, 5),
}


def graph_named(name):
    src, dst, num_src, num_dst = EDGES[name]
    src, dst = torch.from_numpy(src), torch.from_numpy(dst)
    return tg.Graph.from_coo(src, dst, num_src=num_src, num_dst=num_dst)


def normal(*shape, seed=0, dtype=torch.float64):
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, dtype=dtype, generator=generator).requires_grad_()


def assert_same(actual, expected, inputs, **tolerances):
    """The values are close, and so are their gradients for `inputs`."""
    torch.testing.assert_close(actual, expected, **tolerances)
    if not expected.requires_grad:
        return
    cotangent = normal(*expected.shape, seed=99, dtype=expected.dtype).detach()
    ours, theirs = (
        torch.autograd.grad(x, inputs, cotangent, materialize_grads=True, retain_graph=True)
        if x.requires_grad
        else tuple(map(torch.zeros_like, inputs))
        for x in (actual, expected)
    )
    torch.testing.assert_close(ours, theirs, **tolerances)


def assert_matches_reference(layer, inputs, **call):
    assert_same(layer(**call), layer.reference(**call), inputs)


def plan_of(layer):
    """The plan of the forward pass, as `explain()` gives it."""
    return layer.explain().partition("forward: plan: ")[2].partition(",")[0]


class Variance(tg.Reducer):
    associative = commutative = True

    def identity(self):
        return 0, 0.0, 0.0

    def lift(self, message):
        return 1, message, message * message

    def combine(self, left, right):
        return tuple(a + b for a, b in zip(left, right, strict=True))

    def finalize(self, state):
        count, total, squares = state
        count = count.clamp(min=1)
        return squares / count - (total / count) ** 2


class SmoothOr(tg.Reducer):
    associative = commutative = True

    def identity(self):
        return 0.0

    def lift(self, message):
        return torch.sigmoid(message - 4)

    def combine(self, left, right):
        return left + right - left * right


class Recurrence(tg.Reducer):
    """h -> gate * h + message along a row: associative, but the order matters."""

    associative = True

    def identity(self):
        return 1.0, 0.0

    def lift(self, message):
        return message.sigmoid(), message

    def combine(self, left, right):
        (gate, value), (next_gate, next_value) = left, right
        return gate * next_gate, value * next_gate + next_value

    def finalize(self, state):
        return state[1]


class TanhCell(tg.Reducer):
    """Neither associative nor commutative."""

    def identity(self):
        return 0.25

    def combine(self, left, right):
        return torch.tanh(0.5 * left + right)


REDUCERS = {
    "sum": lambda **options: tg.sum(identity=2, **options),
    "mean": lambda **options: tg.mean(empty=0, **options),
    "min": lambda **options: tg.min(empty=0, **options),
    "max": lambda **options: tg.max(empty=0, **options),
    "prod": tg.prod,
    "softmax": tg.online_softmax,
    "variance": Variance,
    "smooth or": SmoothOr,
    "recurrence": Recurrence,
    "tanh cell": TanhCell,
}
ORDERED = ("recurrence", "tanh cell")


def every_role(reducer):
    """A program that reads a source, a destination and an edge field, and a parameter."""

    def edge(src, dst, edge, scale):
        message = 1 + (src.x * edge.w[:, None] + dst.y) * scale / 8
        if isinstance(reducer, tg.OnlineSoftmaxReducer):
            return reducer(message.sum(-1), message)
        return message

    return program(edge, reducer, lambda dst, aggregate: aggregate * dst.y)


def inputs_for(graph, width=3, dtype=torch.float64):
    shapes = [(graph.num_src, width), (graph.num_dst, width), (graph.num_edges,), (width,)]
    return [normal(*shape, seed=seed, dtype=dtype) for seed, shape in enumerate(shapes)]


def call_of(graph, x, y, w, scale):
    return {"graph": graph, "src": {"x": x}, "dst": {"y": y}, "edge": {"w": w}, "scale": scale}


def take_plan(plan):
    """Run every pass that may by `plan`, with pages and source blocks small enough to be many.

    The planner itself would keep the fields of any graph that `gradcheck` can afford in memory.
    """
    tune(strategy=plan, most_page_edges=tuning.get().block_edges, most_block_rows=8)
