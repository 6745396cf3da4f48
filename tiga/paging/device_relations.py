"""A relation as a GPU sees it: checked on its way there, and kept there if it is small."""

from __future__ import annotations

from tiga.dtypes import Array, Device
from tiga.kernels.runner import Degrees
from tiga.paging.device_routines import extremes
from tiga.paging.topology.pages import degree_chunks, edge_chunks
from tiga.paging.topology.relations import INT64, Checked, Relation
from tiga.storage.device.blocks import DeviceBlock, is_on
from tiga.storage.memory.scope import current_scope
from tiga.storage.rows import RowSource


def degrees_of(relation: Relation) -> Degrees:
    """Finding them checks the offsets."""
    if "degrees" not in relation.derived:
        longest = max((int(chunk.max()) for chunk in degree_chunks(relation)), default=0)
        relation.derived["degrees"] = Degrees(relation.num_edges, longest)
    degrees: Degrees = relation.derived["degrees"]
    return degrees


def part_on(relation: Relation, part: str, device: Device, share: int = 4) -> RowSource:
    """One of the relation's vectors, which a kernel may follow without further checks.

    One that is on the device is used in place. Any other is copied there, as a cache, if it takes
    at most that `share` of what is available; if not, a pass reads it page by page.
    """
    source: RowSource = getattr(relation, part)
    memory, dtype = current_scope().memory.on(device), INT64 if part == "offsets" else source.dtype
    if source.dtype == dtype and is_on(source, device):
        if part == "columns" and not relation.trusted and "checked" not in relation.derived:
            with memory.workspace("checking the columns") as work:
                _check_extremes(relation, extremes(work.load(source), work))
        return source
    kept: DeviceBlock | None = relation.derived.get((part, device))
    if kept is None or not (kept.on_device or kept.memory is memory):
        kept = DeviceBlock(memory, source.shape, dtype, host=Checked(relation, part, dtype))
        relation.derived[part, device] = kept
    kept.warm(share)
    return kept


def _check_extremes(relation: Relation, extremes: Array) -> None:
    if ((extremes < 0) | (extremes >= relation.num_src)).any():
        for _ in edge_chunks(relation):  # raises, and says at which edge
            pass
    relation.derived["checked"] = True
