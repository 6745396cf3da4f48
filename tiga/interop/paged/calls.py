"""The results of a message-passing call for Torch: ordinary if they fit, and otherwise paged."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import torch

from tiga.borrowed import check_intact, is_lent, uninterrupted
from tiga.compiler.ir import Node, ordered
from tiga.compiler.ops import views
from tiga.interop.paged.crossing import empty_beside, to_paged, watch_leaf
from tiga.interop.paged.elements import compute, copied, is_small
from tiga.interop.paged.expression import as_one_step
from tiga.interop.paged.tensor import PagedTensor, scope_for
from tiga.paging.execution.records import has_value, leaf, value_of
from tiga.paging.outputs import fit_the_caller
from tiga.storage.memory.scope import ExecutionScope
from tiga.tensors.operands import torch_inputs_of
from tiga.tensors.torch_bridge import Captured, run
from tiga.tensors.values import scope_of
from tiga.torch_tools import refuse_recording, refuse_transforms


def results(
    roots: Sequence[Node], captured: Captured, scope: ExecutionScope
) -> tuple[torch.Tensor, ...]:
    """The roots as Torch tensors. `captured` has the call's Torch inputs, with their leaves."""
    for tensor, _ in captured:
        if type(tensor) is PagedTensor:
            return _paged(roots, captured, scope)
    if fit_the_caller(roots, scope.memory):
        return run(roots, captured, scope)
    paged = _paged(roots, captured, scope)
    compute([x.elements.node for x in paged])  # as any call on ordinary tensors is
    return paged


def program_results(roots: Sequence[Node], scope: ExecutionScope) -> tuple[torch.Tensor, ...]:
    """`results`, for a program's values, whose Torch inputs were taken earlier."""
    paged = [pair for pair in torch_inputs_of(roots) if type(pair[0]) is PagedTensor]
    return results(roots, paged, scope)


def as_torch(node: Node) -> torch.Tensor:
    """A paged tensor. Gradients reach the Torch inputs of a program, and nothing else."""
    scope = scope_of(node)
    if torch_inputs_of([node]):
        return _paged([node], (), scope)[0]
    is_computed = not has_value(node)
    node = views.detach(node) if node.requires_grad else node
    with scope.activated():
        return PagedTensor.of(node, scope=scope if is_computed else None)


@uninterrupted
def _paged(
    roots: Sequence[Node], captured: Captured, scope: ExecutionScope
) -> tuple[PagedTensor, ...]:
    refuse_recording()
    refuse_transforms()
    nodes = set(ordered(roots))
    inputs = {x: tensor for tensor, x in (*torch_inputs_of(roots), *captured) if x in nodes}
    scope = scope if scope.explicit else scope_for(x for x, _ in captured if type(x) is PagedTensor)
    with scope.activated(), torch._C.DisableTorchFunctionSubclass():
        values = {x: _lasting(x, tensor) for x, tensor in inputs.items()}
        like = empty_beside(PagedTensor.of(roots[0], _torch_device(captured), scope))
        wanted = {
            values[x]: _entered(t, values[x], like) for x, t in inputs.items() if x.requires_grad
        }
        return as_one_step(_rebuilt(roots, values), wanted, like)


def _torch_device(captured: Captured) -> torch.device | None:
    return next((tensor.device for tensor, _ in captured if tensor.ndim), None)


def _lasting(node: Node, tensor: torch.Tensor) -> Node:
    """The leaf of an input, without a gradient of Tiga's. A small ordinary tensor is copied."""
    check_intact(value_of(node))
    if is_lent(value_of(node)) and is_small(node.nbytes) and type(tensor) is not PagedTensor:
        return views.alias(copied(tensor))
    return leaf(value_of(node), node.device)


def _entered(tensor: torch.Tensor, value: Node, like: PagedTensor) -> PagedTensor:
    if not isinstance(tensor, PagedTensor):
        return to_paged(tensor, [like], value)
    if tensor.is_leaf:
        watch_leaf(tensor)
    return tensor


def _rebuilt(roots: Sequence[Node], values: Mapping[Node, Node]) -> list[Node]:
    """Over other leaves, and without Tiga's own history, which would keep all values alive."""

    def is_given(node: Node) -> bool:
        return node in values or not node.args or (has_value(node) and not node.requires_grad)

    rebuilt = dict(values)
    for node in ordered(roots, is_given):
        if is_given(node):
            rebuilt.setdefault(
                node, leaf(value_of(node), node.device) if node.requires_grad else node
            )
        else:
            args = tuple(map(rebuilt.__getitem__, node.args))
            rebuilt[node] = node if args == node.args else node.with_args(args)
    return [rebuilt[root] for root in roots]
