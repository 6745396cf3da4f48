"""A relation as a GPU sees it: checked on its way there, and cached there if the plan has room."""

from __future__ import annotations

from typing import cast

from tiga.kernels.runner import Degrees
from tiga.paging.topology.pages import degree_chunks, edge_chunks
from tiga.paging.topology.relations import INT64, Checked, Derived, Relation
from tiga.storage.device.blocks import DeviceBlock, extremes, is_on
from tiga.storage.device.memory import DeviceMemory
from tiga.storage.memory.buffers import Tier
from tiga.storage.rows import RowSource

_degrees, _copies, _is_checked = Derived[Degrees](), Derived[DeviceBlock](), Derived[bool]()


def degrees_of(relation: Relation) -> Degrees:
    """Finding them checks the offsets."""

    def count() -> Degrees:
        longest = max((int(chunk.max()) for chunk in degree_chunks(relation)), default=0)
        return Degrees(relation.num_edges, longest)

    return _degrees.of(relation, count)


def copy_on(relation: Relation, name: str, tier: Tier) -> RowSource:
    """One of the relation's arrays, which a kernel may follow without further checks.

    That is the array itself if it is on the device. Otherwise it is a block that can be restored
    there, or read page by page.
    """
    source: RowSource = getattr(relation, name)
    dtype = INT64 if name == "offsets" else source.dtype
    if source.dtype == dtype and is_on(source, tier.device):
        if name == "columns" and not relation.trusted and not _is_checked.get(relation):
            _check_extremes(relation, cast(DeviceMemory, tier))
        return source
    copy = _copies.get(relation, (name, tier.device))
    if copy is None or not (copy.is_in_tier or copy.tier is tier):
        copy = DeviceBlock(tier, source.shape, dtype, stored=Checked(relation, name, dtype))
        _copies.put(relation, copy, (name, tier.device))
    return copy


def _check_extremes(relation: Relation, tier: DeviceMemory) -> None:
    with tier.workspace("checking the columns") as work:
        found = extremes(work.load(relation.columns), work)
    if ((found < 0) | (found >= relation.num_src)).any():
        for _ in edge_chunks(relation):  # raises, and says at which edge
            pass
    _is_checked.put(relation, True)
