"""Recognising PyG's `softmax`, so that weighting by it is one pass over the edges and not three.

That function is a fixed chain of calls, each of which passes a tag on. Its scatters are deferred.
If the messages turn out to be the weights times something else, an online softmax replaces them.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from tiga.compiler.ir import Node, ordered, substitute
from tiga.compiler.ops import views
from tiga.compiler.ops.elementwise import mul
from tiga.interop.traced import TracedTensor
from tiga.pyg.edges import Edges
from tiga.pyg.expressions import constant, gathered
from tiga.pyg.tensors import Deferred, EdgeValue, Symbolic, Tag, tag_of

_EPSILON = 1e-16  # PyG adds it to sums that are at least 1, where it is lost in rounding
_SCATTERS = {("amax", "scores"): "maxima", ("sum", "exponentials"): "sums"}


class _Softmax(NamedTuple):
    scores: Node
    edges: Edges
    end: int | None = None


_weights: weakref.WeakKeyDictionary[Node, _Softmax] = weakref.WeakKeyDictionary()


def follow(name: str, args: Sequence[Any], result: EdgeValue) -> Tag:
    """The tag of a traced call's result, if the call is a step of the chain."""
    if not args or not isinstance(first := args[0], EdgeValue):
        return Symbolic.tag
    step, last = (name.strip("_"), *(tag_of(x)[0] for x in args)), tag_of(args[-1])
    if step[0] == "detach":
        return "scores", _Softmax(first.traced.node, first.edges)
    if not isinstance(softmax := last[-1], _Softmax) or not _keeps_gradient(result, softmax):
        return Symbolic.tag
    if step[::2] == ("sub", "maxima") and first.traced.node is softmax.scores:
        return "shifted", softmax
    if step == ("exp", "shifted"):
        return "exponentials", softmax
    if step[0] in ("div", "truediv") and (first.tag, last[0]) == (
        ("exponentials", softmax),
        "sums",
    ):
        _weights[result.traced.node] = softmax
    return Symbolic.tag


def _keeps_gradient(value: EdgeValue, softmax: _Softmax) -> bool:
    is_wanted = softmax.scores.requires_grad
    return value.edges is softmax.edges and value.requires_grad == is_wanted


def deferred_scatter(
    reduce: str, messages: EdgeValue, end: int, count: int, run: Callable[[EdgeValue], torch.Tensor]
) -> Deferred | None:
    """`run(messages)`, if that is a scatter of the chain."""
    step, softmax = _SCATTERS.get((reduce, messages.tag[0])), messages.tag[-1]
    if step is None or softmax.end not in (None, end):
        return None
    if messages.requires_grad and not torch.is_grad_enabled():
        return None
    now = _value(messages, messages.traced.node)  # as it is before any later write

    def make() -> torch.Tensor:
        with torch.set_grad_enabled(now.requires_grad):
            return run(now)

    tag, shape = (step, softmax._replace(end=end)), (count, *messages.shape[1:])
    return Deferred.of(tag, make, shape, messages.dtype, messages.device)


def with_epsilon(sums: Any, other: Any, **options: Any) -> Deferred | None:
    is_step = isinstance(sums, Deferred) and sums.tag[0] == "sums" and not options
    if not (is_step and isinstance(other, float) and other == _EPSILON):
        return None
    is_recorded = torch.is_grad_enabled()

    def make() -> torch.Tensor:
        with torch.set_grad_enabled(is_recorded):
            return sums.made() + other  # type: ignore[no-any-return]

    return Deferred.of(sums.tag, make, sums.shape, sums.dtype, sums.device)


def deferred_gather(x: torch.Tensor, index: EdgeValue) -> EdgeValue | None:
    """`x[index]`, if that is a step of the chain."""
    softmax = tag_of(x)[-1]
    if not (isinstance(x, Deferred) and isinstance(softmax, _Softmax)) or index.end is None:
        return None
    is_cut_off = softmax.scores.requires_grad and not torch.is_grad_enabled()
    if (softmax.edges, softmax.end) != (index.edges, index.end) or is_cut_off:
        return None
    value = gathered(index.edges, index.end, x, x.tag[0] == "sums" and softmax.scores.requires_grad)
    value.tag = x.tag
    return value


def scores_and_values(messages: EdgeValue, end: int) -> tuple[EdgeValue, EdgeValue] | None:
    """If the messages are values times a softmax over the edges at that end."""
    messages.check_history()
    nodes = ordered([root := messages.traced.node])
    found = [node for node in nodes if node in _weights]
    if len(found) != 1 or (softmax := _weights[found[0]]).end != end:
        return None
    weights, users = found[0], {found[0]}
    for node in nodes:
        if not users.isdisjoint(node.args):
            users.add(node)
    node, heads = root, weights.ndim
    while node is not weights:
        factor, *others = (arg for arg in node.args if arg in users)
        keeps_heads = node.op is views.reshape and node.shape[:heads] == factor.shape[:heads]
        is_aligned = node.op in (mul, views.broadcast) and node.ndim == factor.ndim
        if others or not (keeps_heads or is_aligned):
            return None
        node = factor
    scores = _value(messages, softmax.scores)
    (values,) = substitute([root], {weights: constant(messages.edges, 1, scores).traced.node})
    return scores, _value(messages, values)


def _value(like: EdgeValue, node: Node) -> EdgeValue:
    return EdgeValue.of(like.edges, TracedTensor(node), like.device)
