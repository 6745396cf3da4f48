"""What a tensor can tell about how it was computed."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from tiga.compiler.autodiff import CheckpointPlan
from tiga.compiler.fusion import has_value
from tiga.compiler.ir import Node
from tiga.compiler.printing import kernel_text, module_text, outline, semantic_hash
from tiga.paging.executor import Run


def expression(node: Node) -> str:
    return module_text(outline([node], has_value))


def execution(node: Node, plan: CheckpointPlan | None) -> dict[str, Any] | None:
    run: Run | None = node.report
    if run is None:
        return None
    compile_ms = sum(each.build.compile_ms for each in run.passes)
    return {
        "backend": run.backend,
        "semantic_hash": semantic_hash(module_text(run.expression)),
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
    run: Run | None = node.report
    if run is None:
        return None
    stages = {"gf_tensor": [module_text(run.expression)]}
    for each in run.passes:
        for name, text in {"cpu_loop": kernel_text(each.kernel), **each.build.code}.items():
            stages.setdefault(name, []).append(text)
    texts = stages.get(kind or list(stages)[-1])
    return "\n".join(dict.fromkeys(texts)) if texts else None
