"""Where a node's value is, and moving it between memory, temporary files and users' files."""

from __future__ import annotations

import math
import os
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiga.borrowed import uninterrupted
from tiga.compiler.ir import Node
from tiga.compiler.ops.views import constant, positions
from tiga.dtypes import CPU, Array, Device, NumpyDType, Shape
from tiga.paging.execution.realize import realize
from tiga.paging.execution.records import has_value, record, remember, value_of
from tiga.storage import shares
from tiga.storage.device.blocks import DeviceBlock, new_block, placed
from tiga.storage.device.memory import device_tier, tier_of
from tiga.storage.files.io import StrPath
from tiga.storage.formats.arrays import array_writer
from tiga.storage.formats.snapshots import open_snapshot
from tiga.storage.memory.blocks import BaseBlock, Block
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.jobs import Job
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.memory.scratch import cache_home
from tiga.storage.rows import Formula, InMemory, RowSource
from tiga.storage.strided import underlying
from tiga.tensors.operands import torch_sink
from tiga.tensors.tracing import UntraceableError

if TYPE_CHECKING:
    import torch


def scope_of(node: Node) -> ExecutionScope:
    if node.traced:
        raise UntraceableError("a traced tensor has no values yet, so Python cannot look at them")
    return record(node).scope or current_scope()


def given_block(shape: Shape, dtype: NumpyDType, device: Device) -> BaseBlock:
    """For a value that takes no memory to work out, so that it may have all there is."""
    with Job(scope := current_scope(), math.prod(shape) * dtype.itemsize):
        return new_block(device, shape, dtype, True, tier_of(device, scope.memory).available())


@uninterrupted
def hold(node: Node) -> None:
    """Compute the value, and have it in memory if the budget and the eviction policy allow."""
    with scope_of(node).activated():
        realize([node])
        if node.op in (constant, positions) and not isinstance(value_of(node), BaseBlock):
            _move(node, new_block(node.device or CPU, node.shape, node.dtype, held=True))
        _restore(value_of(node))


def _restore(source: RowSource) -> None:
    block = underlying(source)
    if not isinstance(block, BaseBlock) or block.is_in_tier:
        return
    is_users_copy = block.stored is not None and not getattr(block, "is_evicted", False)
    if block.spilled_on_request and not (is_users_copy or block.tier.lru):
        block.restore()
    elif block.size == source.size and (block.held or block.device is not CPU):
        block.warm(shares.RESULT if is_users_copy else shares.ALL)  # that copy is nearly as good


def _move(node: Node, block: BaseBlock) -> None:
    realize([node], {node: block})
    remember(node, block)


@uninterrupted
def copy_out(node: Node) -> Array:
    with Job(scope := scope_of(node), 0):
        _keep_if_possible(node, scope.memory)
        array = scope.memory.lend(node.shape, node.dtype)
        realize([node], {node: InMemory(array)})
        return array


def copy_to_torch(node: Node) -> torch.Tensor:
    with scope_of(node).activated() as scope:
        _keep_if_possible(node, scope.memory)
        sink, tensor = torch_sink(node.shape, node.dtype, node.device or CPU, scope.memory)
        realize([node], {node: sink})
        return tensor


def _keep_if_possible(node: Node, memory: BufferManager) -> None:
    tier = tier_of(node.device or CPU, memory)
    if memory.lru or has_value(node) or node.nbytes <= shares.RESULT(tier.available()):
        realize([node])
        _restore(value_of(node))


@uninterrupted
def save(node: Node, path: StrPath, overwrite: bool, version: int) -> None:
    with (
        scope_of(node).activated(),
        array_writer(path, node.shape, node.dtype, overwrite, version) as sink,
    ):
        realize([node], {node: sink})


@uninterrupted
def spill(node: Node) -> None:
    with scope_of(node).activated() as scope:
        form, device = (node.shape, node.dtype), node.device or CPU
        if device is CPU and not isinstance(value_of(node), Block):
            _move(node, Block.on_disk(scope.memory, *form, held=True))
        elif device is not CPU and not isinstance(value_of(node), DeviceBlock):
            _move(node, DeviceBlock.on_disk(device_tier(device), *form))
        block = value_of(node)
        if block.spilled_on_request:
            raise RuntimeError("this tensor is already spilled; it returns when it is next read")
        block.spill()
        block.spilled_on_request = block.held = True


def attached_snapshot(path: StrPath) -> tuple[Block, int]:
    """A snapshot that is read into RAM when it is first looked at, and its version."""
    stored, memory = open_snapshot(path), current_scope().memory
    return Block(memory, stored.shape, stored.dtype, held=True, stored=stored), stored.version


def named_snapshot(name: str) -> Path:
    if not isinstance(name, str) or not name or name[0] == "." or set(name) & set("/\\\0"):
        raise ValueError(
            f"{name!r} is no snapshot name: it may not start with a dot or have a slash"
        )
    return Path(os.environ.get("TIGA_SPILL_DIR") or cache_home() / "spill", f"{name}.gfspill")


def move_to_named_snapshot(node: Node, name: str, version: int) -> None:
    path = named_snapshot(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    save(node, path, False, version)
    with scope_of(node).activated():
        record(node).value = placed(attached_snapshot(path)[0], node.device or CPU)


def _in_users_file(source: RowSource) -> bool:
    base = underlying(source)
    if isinstance(base, DeviceBlock):
        return base.stored is not None and _in_users_file(base.stored)
    if isinstance(base, Block):
        return base.stored is not None
    return not base.lent and not isinstance(base, Formula)


def residency(node: Node) -> dict[str, Any]:
    if not has_value(node):
        return {"resident": False, "backing": None}
    base = underlying(value_of(node))
    if isinstance(base, DeviceBlock):
        resident, is_spilled = base.is_in_tier, base.is_evicted
    else:
        resident = base.resident or base.lent
        is_spilled = isinstance(base, Block) and base.has_spill_file
    backing = "temporary-spill" if is_spilled else None
    return {"resident": resident, "backing": "snapshot" if _in_users_file(base) else backing}


def describe(node: Node) -> str:
    if not has_value(node):
        return f"lazy {node.op.name}"
    place = residency(node)
    is_in_memory = place["resident"] or underlying(value_of(node)).resident
    return "on disk" if place["backing"] and not is_in_memory else "in memory"


def portable(node: Node) -> RowSource:
    """A source that pickles: as a reference if the value is a user's file, else as its elements."""
    if node.op.is_view:
        realize([node])
    if has_value(node) and _in_users_file(value_of(node)):
        source: RowSource = value_of(node)
        return source
    return placed(InMemory(copy_out(node)), node.device or CPU)
