"""What a tensor can tell about how it was computed."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tiga.compiler.autodiff import CheckpointPlan
from tiga.compiler.ir import Node
from tiga.compiler.printing import kernel_text, module_text, outline, semantic_hash
from tiga.extras import require
from tiga.paging.execution.interpreter import Run
from tiga.paging.execution.records import has_value, record


def expression(node: Node) -> str:
    return module_text(outline([node], has_value))


def mlir(node: Node, verify: bool) -> str:
    """A computed value has let go of its expression, so it gives that of the run that made it."""
    run: Run | None = record(node).report
    text = module_text(run.expression) if run and has_value(node) else expression(node)
    if verify:
        require("xdsl", "verify=True")
        from tiga.compiler import dialects

        dialects.verify(text)
    return text


def execution(node: Node, plan: CheckpointPlan | None) -> dict[str, Any] | None:
    run: Run | None = record(node).report
    if run is None:
        return None
    compile_ms = sum(each.build.compile_ms for each in run.passes)
    return {
        "backend": run.backend,
        "semantic_hash": semantic_hash(run.expression),
        "cache_hit": all(each.build.cache_hit for each in run.passes),
        "compile_ms": compile_ms,
        "launch_ms": 1e3 * sum(each.seconds["computing"] for each in run.passes),
        "materialize_ms": 1e3 * run.seconds,
        "saved_bytes": plan.saved_bytes if plan else run.saved_bytes,
        "checkpoint_plan": plan and asdict(plan),
        "steps": tuple(run.steps),
        "pages": sum(each.pages for each in run.passes),
    }


def generated_code(node: Node, kind: str | None) -> str | None:
    run: Run | None = record(node).report
    if run is None:
        return None
    codes = [each.build.code for each in run.passes]
    kinds = ["gf_tensor", *["cpu_loop"] * bool(codes), *(name for code in codes for name in code)]
    kind = kind or kinds[-1]
    if kind == "gf_tensor":
        return module_text(run.expression)
    if kind == "cpu_loop":
        texts = [kernel_text(each.plan.workload.kernel) for each in run.passes]
    else:
        texts = [code[kind] for code in codes if kind in code]
    return "\n".join(dict.fromkeys(texts)) or None
