"""The text of a computation at each stage, from the traced IR down to a back end's code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

from tiga.compiler import printing
from tiga.compiler.ir import Node
from tiga.paging.execution.program import widest_row
from tiga.paging.passes.reports import PassReport
from tiga.storage.memory.scope import current_scope

_ALIASES = {"gf_tensor": "domain", "iteration": "iter", "cpu_loop": "kernel"}


class Artifacts(Mapping[str, str]):
    """Each text is made when it is read, since some take a compiler run."""

    def __init__(self, expression: Sequence[Node], reports: Sequence[PassReport]) -> None:
        width = widest_row(current_scope())
        makers: dict[str, Callable[[], str]] = {
            "domain": partial(printing.module_text, expression),
            "fused": partial(printing.fused_text, expression, width),
            "task": partial(printing.task_text, expression, width),
        }
        if reports:
            makers["iter"] = lambda: "".join(map(_iteration, reports))
            makers["kernel"] = lambda: "".join(
                printing.kernel_text(x.plan.workload.kernel) for x in reports
            )
        makers |= {alias: makers[name] for alias, name in _ALIASES.items() if name in makers}
        for kind in (kind for report in reports for kind in report.build.code):
            makers[kind] = partial(_code, reports, kind)
        self._makers = makers

    def __getitem__(self, kind: str) -> str:
        if kind not in self:
            raise KeyError(f"{kind!r} was not produced; these were: {', '.join(self)}")
        return self._makers[kind]()

    def __contains__(self, kind: object) -> bool:
        return kind in self._makers

    def __iter__(self) -> Iterator[str]:
        return iter(self._makers)

    def __len__(self) -> int:
        return len(self._makers)


def _iteration(report: PassReport) -> str:
    plan = {
        "layout": report.plan.layout.value,
        "strategy": report.plan.strategy,
        "page_rows": report.plan.size.rows,
        "page_edges": report.plan.size.edges,
        "read_ahead": report.plan.size.slots - 1,
    }
    return printing.iteration_text(report.plan.workload.kernel, plan)


def _code(reports: Sequence[PassReport], kind: str) -> str:
    return "\n".join(each.build.code[kind] for each in reports if kind in each.build.code)
