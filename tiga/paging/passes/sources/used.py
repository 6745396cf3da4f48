"""Only the sources that some edge comes from: these may fit, or fit in fewer panels."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from tiga.compiler.kernel import SRC
from tiga.kernels.oracle import OracleRunner
from tiga.paging.passes.sources.panels import ColumnPanels, as_stage, sources_fit
from tiga.paging.passes.sources.resident import ResidentSources
from tiga.paging.planning.plan import PassPlan, Stage
from tiga.paging.planning.planner import Driver, plan_with
from tiga.paging.planning.workload import Location, Place, Room, Vector, Workload
from tiga.paging.topology.relations import Relation, index_dtype
from tiga.paging.topology.used_sources import UsedRows, count_used, used_sources
from tiga.storage.rows import RowSource

_BYTES_PER_COLUMN_BYTE = 4  # of the source fields, at least


class OnlyUsedSources(ResidentSources):
    """Its plan has the stages of a pass over a smaller relation, which reads its sources once."""

    name, suits = "only the sources in use", "many of them have no edge"
    keeps_sources = False

    @classmethod
    def count(cls, workload: Workload, relation: Relation) -> int:
        """The sources in use, if finding them is worth a few reads of the columns; else 0."""
        tuning = workload.tuning
        if not relation.num_edges or relation.first_sources or workload.backend is OracleRunner:
            return 0  # the oracle runs without a compiler
        if tuning.strategy:
            return count_used(relation, relation.num_src) if tuning.strategy == cls.name else 0
        nbytes = sum(x.nbytes for x in workload.operands(SRC))
        coalesced = workload.locality[-1][1] * relation.num_edges
        if not _BYTES_PER_COLUMN_BYTE * relation.columns.nbytes <= nbytes < coalesced:
            return 0
        return count_used(relation, int(tuning.most_in_use * relation.num_src))

    @classmethod
    def applies(cls, workload: Workload) -> bool:
        return workload.used_sources > 0

    @classmethod
    def plan(
        cls, workload: Workload, room: Room, drivers: Sequence[type[Driver]]
    ) -> PassPlan | None:
        smaller = _without_unused(workload)
        plan = _resident(smaller, room, drivers) or ColumnPanels.plan(smaller, room, drivers)
        if not plan:
            return None
        # The reads go through most gaps, so they are counted as covering all of them.
        used, sources = workload.used_sources, workload.counts[SRC]
        gaps = (sources - used) * sum(x.row_bytes for x in workload.operands(SRC))
        layout = (workload.edges + used) * index_dtype(sources).itemsize
        return replace(
            plan,
            workload=workload,
            strategy=cls.name,
            source_bytes=plan.source_bytes + gaps,
            scratch_bytes=plan.scratch_bytes + layout,
        )

    @classmethod
    def relation_of_stages(cls, relation: Relation) -> Relation:
        return used_sources(relation).relation

    @classmethod
    def source_of_stages(cls, source: RowSource, relation: Relation) -> RowSource:
        return UsedRows(source, used_sources(relation).rows)


def _resident(workload: Workload, room: Room, drivers: Sequence[type[Driver]]) -> PassPlan | None:
    """A plan of one stage, if the sources fit."""
    if not sources_fit(workload, room):
        return None
    plan = plan_with(ResidentSources, drivers, as_stage(workload), room)
    names, inputs = range(len(workload.inputs + workload.results)), len(workload.inputs)
    return replace(plan, stages=(Stage(plan, tuple(names[:inputs]), tuple(names[inputs:])),))


def _without_unused(workload: Workload) -> Workload:
    assert workload.graph
    inputs, offsets = list(workload.inputs), workload.graph.offsets
    for x in workload.operands(SRC):
        scratch = UsedRows.read_scratch + x.location.read_scratch
        inputs[int(x.name)] = Location(Place.ELSEWHERE, read_scratch=scratch)
    # A device has no copy of this relation, so its pages come from the host.
    in_scratch = Location(Place.ELSEWHERE)
    graph = workload.graph._replace(
        num_src=workload.used_sources,
        offsets=offsets._replace(on_device=offsets.on_device and in_scratch),
        columns=Vector(index_dtype(workload.used_sources), in_scratch, in_scratch),
    )
    return workload._replace(inputs=tuple(inputs), graph=graph, used_sources=0)
