"""Gradients of native tensors. They are expressions too: lazy, streamed, and differentiable."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import wraps
from typing import Any, Literal

from tiga.compiler.ir import ARGUMENT, Node, Op, ordered
from tiga.compiler.ops import views
from tiga.compiler.printing import module_text, outline
from tiga.paging.execution.pending import Pending
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record
from tiga.storage.budgets import format_bytes
from tiga.tensors.backward import gradients
from tiga.tensors.regions import run_if_collective
from tiga.tensors.tensor import Tensor, wrap

Policy = Literal["auto", "save", "recompute"]


def grad(
    output: Tensor,
    inputs: Tensor | Sequence[Tensor],
    *,
    grad_output: Tensor | None = None,
    allow_unused: bool = False,
    checkpoint: Policy = "auto",
) -> Any:
    """The gradient of `output` for one input, or a tuple of them for a sequence of inputs.

    `checkpoint` says which forward values the backward pass keeps: `"save"` all, `"recompute"`
    only those marked by `Tensor.checkpoint`, and `"auto"` those that are not element-wise.
    """
    targets = list(inputs) if isinstance(inputs, Sequence) else [inputs]
    found, plan = gradients(
        [_seed(output, targets, grad_output)], [_target(x) for x in targets], checkpoint
    )
    if None in found and not allow_unused:
        raise ValueError(
            f"the output does not depend on input {found.index(None)}; "
            "pass allow_unused=True to get None for it"
        )
    results = tuple(None if each is None else wrap(each) for each in found)
    for result in results:
        if result is not None:
            result.checkpoint_plan = plan
    run_if_collective([each for each in found if each is not None])
    return results if isinstance(inputs, Sequence) else results[0]


def _target(tensor: Tensor) -> Node:
    """A borrowed tensor has a leaf for each state of its array. The first has their gradient."""
    node = tensor.node
    return node if node.args else node.origin or node


def _seed(
    output: Tensor, targets: Sequence[Tensor], grad_output: Tensor | None
) -> tuple[Node, Node]:
    """The output and its cotangent, once the request is found to make sense."""
    for value in (output, *targets, *([] if grad_output is None else [grad_output])):
        if not isinstance(value, Tensor):
            raise TypeError(
                f"tg.autograd takes tg.Tensor, not {type(value).__name__}; "
                "differentiate Torch tensors with torch.autograd. A call that mixes the two stays "
                "a tg.Tensor in a function under @tg.program"
            )
    for position, target in enumerate(targets):
        if not target.requires_grad:
            raise ValueError(f"input {position}, a {target.node}, needs requires_grad=True")
    node = output.node
    if grad_output is None and (node.shape or node.dtype.kind == "c"):
        raise ValueError(f"the output is a {node}, not a real scalar, so pass grad_output")
    cotangent = views.full_like(node, 1) if grad_output is None else grad_output.node
    if (cotangent.shape, cotangent.dtype) != (node.shape, node.dtype):
        raise ValueError(f"grad_output is a {cotangent}, but the output is a {node}")
    return node, cotangent


class _Request(Op):
    """The gradient of an output for an input, before it is worked out. It is only printed."""

    def __call__(self, output: Node, target: Node, cotangent: Node) -> Node:
        if (cotangent.shape, cotangent.dtype) != (output.shape, output.dtype):
            raise ValueError(f"the cotangent is a {cotangent}, but the output is a {output}")
        return Node(self, (output, target, cotangent), target.shape, target.dtype)


_vjp = _Request("vjp")


def grad_mlir(
    output: Tensor, input: Tensor, *, grad_output: Tensor | None = None, lower: bool = True
) -> str:
    """The gradient's IR as MLIR text or, without `lower`, the request for it: `gf_tensor.vjp`."""
    node, cotangent = _seed(output, [input], grad_output)
    (gradient,), _ = gradients([(node, cotangent)], [_target(input)])
    if gradient is None:
        raise ValueError("the output does not depend on the input")
    root = gradient if lower else _vjp(node, input.node, cotangent)

    def is_input(node: Node) -> bool:
        has_history = node.requires_grad and node.args
        return node is input.node or node.op is ARGUMENT or (has_value(node) and not has_history)

    return module_text(outline([root], is_input))


def value_and_grad(
    function: Callable[..., Tensor], *, argnums: int | Sequence[int] = 0
) -> Callable[..., tuple[Tensor, Any]]:
    """A function that returns `function`'s result and its gradient for the `argnums` arguments."""

    @wraps(function)
    def both(*args: Any, **kwargs: Any) -> tuple[Tensor, Any]:
        given = list(args)
        for n in argnums if isinstance(argnums, Sequence) else [argnums]:
            if not -len(args) <= n < len(args):
                raise IndexError(f"argnums has {n}, but the call has {len(args)} by position")
            if isinstance(args[n], Tensor):  # the function may also reach it in another way
                given[n] = wrap(views.alias(args[n].node))
        chosen = [given[n] for n in argnums] if isinstance(argnums, Sequence) else given[argnums]
        output = function(*given, **kwargs)
        return output, grad(output, chosen)

    return both


@dataclass(frozen=True, eq=False)
class JointAutogradPlan:
    """An output and its gradients, computed together so that they share their work."""

    output: Tensor
    gradients: Tensor | tuple[Tensor, ...]

    @property
    def _tensors(self) -> tuple[Tensor, ...]:
        return (
            self.output,
            *(self.gradients if isinstance(self.gradients, tuple) else [self.gradients]),
        )

    def run(self) -> tuple[Tensor, Any]:
        """Compute both, and return `(output, gradients)`."""
        realize([tensor.node for tensor in self._tensors])
        return self.output, self.gradients

    def explain(self) -> str:
        """The steps that are left to run, and what is saved."""
        pending = Pending([tensor.node for tensor in self._tensors])
        steps, nodes = pending.program.steps, pending.expression.nodes
        plan = self._tensors[-1].checkpoint_plan
        lines = [f"joint forward and backward plan: {len(steps)} steps left to run"]
        if plan:
            lines.append(
                f"checkpoint={plan.policy}: saves {plan.saved} values "
                f"({format_bytes(plan.saved_bytes)}), recomputes {plan.recomputed}"
            )
        for number, step in enumerate(steps, 1):
            outputs = [nodes[n] for n in step.outputs]
            kind = (outputs[0] if step.bundle is None else nodes[step.bundle]).op.name
            if step.kernel:
                kind = "message pass" if step.messages else "kernel"
            lines.append(f"{number}. {kind} -> {', '.join(map(str, outputs))}")
        return "\n".join(lines)


def joint_plan(
    output: Tensor, inputs: Tensor | Sequence[Tensor], *, checkpoint: Policy = "auto"
) -> JointAutogradPlan:
    """`output` and its gradients as one piece of work, which `run()` carries out."""
    plan = JointAutogradPlan(output, grad(output, inputs, checkpoint=checkpoint))
    # A forward pass by itself keeps all that it stores. Here the checkpoints say what is needed.
    for node in ordered([output.node], has_value):
        its = record(node)
        is_held = its.tensor is not None and its.tensor() is not None
        its.is_transient |= not (is_held or has_value(node) or node.op is views.checkpoint)
    return plan
