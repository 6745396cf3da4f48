"""A relation as a GPU sees it: checked on its way there, and cached there if the plan has room."""

from __future__ import annotations

from typing import cast

from tiga.kernels.runner import Degrees
from tiga.paging.topology.pages import degree_chunks, edge_chunks
from tiga.paging.topology.relations import INT64, Checked, Derived, Relation
from tiga.storage import shares
from tiga.storage.device.blocks import DeviceBlock, extremes, is_on
from tiga.storage.device.memory import DeviceMemory
from tiga.storage.memory.buffers import Tier
from tiga.storage.rows import RowSource

_degrees, _copies, _is_checked = Derived[Degrees](), Derived[DeviceBlock](), Derived[bool]()


def degrees_of(relation: Relation, tier: Tier) -> Degrees:
    """Finding them checks the offsets. The device does it if they are there."""

    def count() -> Degrees:
        longest = _longest_row_there(relation, cast(DeviceMemory, tier))
        if longest is None:
            longest = max((int(chunk.max()) for chunk in degree_chunks(relation)), default=0)
        return Degrees(relation.num_edges, longest)

    return _degrees.of(relation, count)


def _longest_row_there(relation: Relation, tier: DeviceMemory) -> int | None:
    """None if it is for the host to find, or to say what is wrong with the offsets."""
    with tier.workspace("checking the offsets") as work:
        offsets = work.pin(relation.offsets)
        room = shares.DEVICE_ROUTINE(tier.available())
        if offsets is None or not relation.num_dst or relation.offsets.nbytes + 32 > room:
            return None
        degrees = work.array(relation.num_dst, relation.offsets.dtype)
        work.accelerator.call("sub", offsets[1:], offsets[:-1], out=degrees)
        shortest, longest = extremes(degrees, work).tolist()
        is_valid = shortest >= 0 and extremes(offsets, work).tolist() == [0, relation.num_edges]
    return longest if is_valid else None


def copy_on(relation: Relation, name: str, tier: Tier) -> RowSource:
    """One of the relation's arrays, which a kernel may follow once `degrees_of` has returned.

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
        copy = _widened(source, cast(DeviceMemory, tier)) if source.dtype != dtype else None
        copy = copy or DeviceBlock(tier, source.shape, dtype)
        copy.stored = stored = Checked(relation, name, dtype)
        copy.read_scratch, copy.grain = stored.read_scratch, stored.grain
        _copies.put(relation, copy, (name, tier.device))
    return copy


def _widened(offsets: RowSource, tier: DeviceMemory) -> DeviceBlock | None:
    """As int64, if they are on the device and it has room."""
    with tier.workspace("widening the offsets") as work:
        narrow, room = work.pin(offsets), shares.REUSED_VALUE(tier.available())
        if narrow is None or offsets.size * INT64.itemsize > room:
            return None
        block = DeviceBlock.create(tier, offsets.shape, INT64, room=room)
        work.accelerator.call("add", narrow, 0, out=work.load(block))
        work.accelerator.wait(work.accelerator.record())  # the next use may be on another stream
    return block


def _check_extremes(relation: Relation, tier: DeviceMemory) -> None:
    with tier.workspace("checking the columns") as work:
        found = extremes(work.load(relation.columns), work)
    if ((found < 0) | (found >= relation.num_src)).any():
        for _ in edge_chunks(relation):  # raises, and says at which edge
            pass
    _is_checked.put(relation, True)
