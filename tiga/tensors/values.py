"""Where a node's value is, and moving it between memory, temporary files and users' files."""

from __future__ import annotations

import os
from contextlib import suppress
from pathlib import Path
from typing import Any

from tiga.compiler.fusion import has_value
from tiga.compiler.ir import Node
from tiga.compiler.ops.views import constant, positions
from tiga.dtypes import Array, NumpyDType, Shape
from tiga.paging.executor import realize, remember
from tiga.storage.arrays import array_writer
from tiga.storage.blocks import Block
from tiga.storage.files import StrPath
from tiga.storage.rows import Formula, InMemory, RowSource
from tiga.storage.scope import ExecutionScope, current_scope
from tiga.storage.scratch import cache_home
from tiga.storage.snapshots import open_snapshot
from tiga.storage.strided import underlying
from tiga.tensors.tracing import UntraceableError


def _scope(node: Node) -> ExecutionScope:
    if node.traced:
        raise UntraceableError("a traced tensor has no values yet, so Python cannot look at them")
    scope: ExecutionScope = node.scope or current_scope()
    return scope


def new_block(shape: Shape, dtype: NumpyDType) -> Block:
    """For a value that takes no memory to work out, so that it may have all there is."""
    memory = current_scope().memory
    return Block.create(memory, shape, dtype, held=True, room=memory.available())


def hold(node: Node) -> None:
    """Compute the value, and have it in RAM if the budget and the eviction policy allow."""
    with _scope(node).activated():
        realize([node])
        if node.op in (constant, positions) and not isinstance(node.value, Block):
            _move(node, Block.create(current_scope().memory, node.shape, node.dtype, held=True))
        _restore(node.value)


def _restore(source: RowSource) -> None:
    block = underlying(source)
    if not isinstance(block, Block) or block.resident or not block.held:
        return
    share = 1 if block.stored is None else 2  # a user's file is as good as a copy in RAM
    if block.spilled_on_request and block.stored is None and not block.manager.lru:
        block.restore()
    elif block.size == source.size and block.nbytes <= block.manager.available() // share:
        with suppress(MemoryError):  # no disk for what would make room: it can be read where it is
            block.restore()


def _move(node: Node, block: Block) -> None:
    realize([node], {node: block})
    remember(node, block)


def copy_out(node: Node) -> Array:
    with _scope(node).activated() as scope:
        memory = scope.memory
        if has_value(node) or memory.lru or node.nbytes <= memory.available() // 2:
            realize([node])
            _restore(node.value)
        array = memory.lend(node.shape, node.dtype)
        realize([node], {node: InMemory(array)})
        return array


def save(node: Node, path: StrPath, overwrite: bool, version: int) -> None:
    with (
        _scope(node).activated(),
        array_writer(path, node.shape, node.dtype, overwrite, version) as sink,
    ):
        realize([node], {node: sink})


def spill(node: Node) -> None:
    with _scope(node).activated() as scope:
        if not isinstance(node.value, Block):
            _move(node, Block.on_disk(scope.memory, node.shape, node.dtype, held=True))
        block = node.value
        if block.spilled_on_request:
            raise RuntimeError("this tensor is already spilled; it returns when it is next read")
        block.evict()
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
        node.value, _ = attached_snapshot(path)


def _in_users_file(source: RowSource) -> bool:
    base = underlying(source)
    return (
        base.stored is not None
        if isinstance(base, Block)
        else not isinstance(base, InMemory | Formula)
    )


def residency(node: Node) -> dict[str, Any]:
    if not has_value(node):
        return {"resident": False, "backing": None}
    base = underlying(node.value)
    backing = "temporary-spill" if isinstance(base, Block) and base.has_spill_file else None
    resident = base.resident or isinstance(base, InMemory)
    return {"resident": resident, "backing": "snapshot" if _in_users_file(base) else backing}


def describe(node: Node) -> str:
    if not has_value(node):
        return f"lazy {node.op.name}"
    place = residency(node)
    return "on disk" if place["backing"] and not place["resident"] else "in memory"


def portable(node: Node) -> RowSource:
    """A source that pickles: as a reference if the value is a user's file, else as its elements."""
    if node.op.is_view:
        realize([node])
    if has_value(node) and _in_users_file(node.value):
        source: RowSource = node.value
        return source
    return InMemory(copy_out(node))
