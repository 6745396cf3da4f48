"""Where a node's value is, and moving it between memory, temporary files and users' files."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tiga.borrowed import uninterrupted
from tiga.compiler.fusion import has_value
from tiga.compiler.ir import Node
from tiga.compiler.ops.views import constant, positions
from tiga.dtypes import CPU, Array, Device, NumpyDType, Shape
from tiga.paging import executor
from tiga.storage.device.blocks import DeviceBlock, new_block, placed
from tiga.storage.files.io import StrPath
from tiga.storage.formats.arrays import array_writer
from tiga.storage.formats.snapshots import open_snapshot
from tiga.storage.memory.blocks import Block
from tiga.storage.memory.buffers import BufferManager
from tiga.storage.memory.scope import ExecutionScope, current_scope
from tiga.storage.memory.scratch import cache_home
from tiga.storage.rows import Formula, InMemory, RowSource
from tiga.storage.strided import underlying
from tiga.tensors.operands import torch_sink
from tiga.tensors.tracing import UntraceableError

if TYPE_CHECKING:
    import torch

realize, readable = uninterrupted(executor.realize), uninterrupted(executor.readable)


def _scope(node: Node) -> ExecutionScope:
    if node.traced:
        raise UntraceableError("a traced tensor has no values yet, so Python cannot look at them")
    scope: ExecutionScope = node.scope or current_scope()
    return scope


def given_block(shape: Shape, dtype: NumpyDType, device: Device) -> Block | DeviceBlock:
    """For a value that takes no memory to work out, so that it may have all there is."""
    return new_block(device, shape, dtype, True, current_scope().memory.of(device).available())


@uninterrupted
def hold(node: Node) -> None:
    """Compute the value, and have it in memory if the budget and the eviction policy allow."""
    with _scope(node).activated():
        realize([node])
        if node.op in (constant, positions) and not isinstance(node.value, Block | DeviceBlock):
            _move(node, new_block(node.device or CPU, node.shape, node.dtype, held=True))
        _restore(node.value)


def _restore(source: RowSource) -> None:
    block = underlying(source)
    if isinstance(block, DeviceBlock):
        if block.spilled_on_request and not block.memory.host.lru:
            block.restore()
        elif block.size == source.size:
            block.warm(1 if block.is_evicted else 2)
    if not isinstance(block, Block) or block.resident or not block.held:
        return
    share = 1 if block.stored is None else 2  # a user's file is as good as a copy in RAM
    if block.spilled_on_request and block.stored is None and not block.manager.lru:
        block.restore()
    elif block.size == source.size and block.nbytes <= block.manager.available() // share:
        with suppress(MemoryError):  # no disk for what would make room: it can be read where it is
            block.restore()


def _move(node: Node, block: Block | DeviceBlock) -> None:
    realize([node], {node: block})
    executor.remember(node, block)


@uninterrupted
def copy_out(node: Node) -> Array:
    with _scope(node).activated() as scope:
        _keep_if_possible(node, scope.memory)
        array = scope.memory.lend(node.shape, node.dtype)
        realize([node], {node: InMemory(array)})
        return array


@uninterrupted
def copy_to_torch(node: Node) -> torch.Tensor:
    with _scope(node).activated() as scope:
        _keep_if_possible(node, scope.memory)
        sink, tensor = torch_sink(node.shape, node.dtype, node.device or CPU, scope.memory)
        realize([node], {node: sink})
        return tensor


def _keep_if_possible(node: Node, memory: BufferManager) -> None:
    tier = memory.of(node.device or CPU)
    if has_value(node) or memory.lru or node.nbytes <= tier.available() // 2:
        realize([node])
        _restore(node.value)


@uninterrupted
def save(node: Node, path: StrPath, overwrite: bool, version: int) -> None:
    with (
        _scope(node).activated(),
        array_writer(path, node.shape, node.dtype, overwrite, version) as sink,
    ):
        realize([node], {node: sink})


@uninterrupted
def spill(node: Node) -> None:
    with _scope(node).activated() as scope:
        tier = scope.memory.of(node.device or CPU)
        if isinstance(tier, BufferManager):
            if not isinstance(node.value, Block):
                _move(node, Block.on_disk(tier, node.shape, node.dtype, held=True))
        elif not isinstance(node.value, DeviceBlock):
            _move(node, DeviceBlock.on_disk(tier, node.shape, node.dtype))
        block = node.value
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
    with _scope(node).activated():
        node.value = placed(attached_snapshot(path)[0], node.device or CPU)


def _in_users_file(source: RowSource) -> bool:
    base = underlying(source)
    if isinstance(base, DeviceBlock):
        return base.host is not None and _in_users_file(base.host)
    if isinstance(base, Block):
        return base.stored is not None
    return not base.lent and not isinstance(base, Formula)


def residency(node: Node) -> dict[str, Any]:
    if not has_value(node):
        return {"resident": False, "backing": None}
    base = underlying(node.value)
    if isinstance(base, DeviceBlock):
        resident, is_spilled = base.on_device, base.is_evicted
    else:
        resident = base.resident or base.lent
        is_spilled = isinstance(base, Block) and base.has_spill_file
    backing = "temporary-spill" if is_spilled else None
    return {"resident": resident, "backing": "snapshot" if _in_users_file(base) else backing}


def describe(node: Node) -> str:
    if not has_value(node):
        return f"lazy {node.op.name}"
    place = residency(node)
    is_in_memory = place["resident"] or underlying(node.value).resident
    return "on disk" if place["backing"] and not is_in_memory else "in memory"


def portable(node: Node) -> RowSource:
    """A source that pickles: as a reference if the value is a user's file, else as its elements."""
    if node.op.is_view:
        realize([node])
    if has_value(node) and _in_users_file(node.value):
        source: RowSource = node.value
        return source
    return placed(InMemory(copy_out(node)), node.device or CPU)
