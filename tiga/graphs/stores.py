"""Writing graphs as stores: where the user says, or in scratch when they are offloaded."""

from __future__ import annotations

import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from pathlib import Path

import numpy as np

from tiga.graphs.explicit import Recipe
from tiga.paging.executor import realize
from tiga.paging.topology.relations import Relation, index_dtype
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import NodeIds, Store, StoreWriter
from tiga.storage.memory.ledger import Reservation
from tiga.storage.memory.scope import current_scope
from tiga.storage.memory.scratch import ScratchFolder, scratch_folder
from tiga.storage.rows import spans
from tiga.tensors.tensor import Tensor

Fields = Mapping[str, Mapping[str, Tensor]]

_IDS_AT_ONCE = 1 << 12


def relation_of(store: Store) -> Relation:
    return Relation(store.num_src, store.offsets, store.columns, name=str(store.path))


def write_store(
    recipe: Recipe,
    path: StrPath,
    fields: Callable[[], Fields] = dict,
    ids: NodeIds | None = None,
    sorted_by_dst: bool = True,
    overwrite: bool = False,
) -> None:
    """`fields` is called after the topology is written, so it may use the recipe's `order`."""
    with StoreWriter(path, overwrite) as writer:
        writer.begin(recipe.num_src, recipe.num_dst, sorted_by_dst)
        recipe.write(writer)
        for role, named in fields().items():
            for name, value in named.items():
                node = value.node
                field = writer.field(role, name, node.shape[1:], node.dtype)
                if node.size:
                    realize([node], {node: field})
                else:
                    field.append(np.empty(node.shape, node.dtype))
        if ids is not None:
            _copy_ids(ids, recipe.num_dst, writer)


def _copy_ids(ids: NodeIds, count: int, writer: StoreWriter) -> None:
    for span in spans(count, _IDS_AT_ONCE):
        batch = ids.ids_of(np.arange(*span))
        if ids.kind == "integer":
            writer.add_integer_ids(batch)
        else:
            writer.add_string_ids([name.encode() for name in batch.tolist()])


def offloaded(
    recipe: Recipe,
    fields: Callable[[], Fields] = dict,
    ids: NodeIds | None = None,
    sorted_by_dst: bool = True,
) -> Store:
    """A store in scratch, which goes when its graph does; or in `TIGA_SPILL_DIR`, which stays."""
    memory = current_scope().memory
    if not memory.spill_dir and (lasting := os.environ.get("TIGA_SPILL_DIR")):
        Path(lasting).mkdir(parents=True, exist_ok=True)
        path = Path(lasting, f"graph-{uuid.uuid4().hex}.gfg")
        write_store(recipe, path, fields, ids, sorted_by_dst)
        return Store(path)
    folder = scratch_folder(memory.spill_dir)
    path = folder.new_path().with_suffix(".gfg")
    topology = 8 * (recipe.num_dst + 1) + recipe.num_edges * index_dtype(recipe.num_src).itemsize
    with ExitStack() as undo:
        reservation = undo.enter_context(Reservation(memory.disk, topology, "offloading a graph"))
        undo.callback(shutil.rmtree, path, ignore_errors=True)
        write_store(recipe, path, fields, ids, sorted_by_dst)
        store = Store(path)
        reservation.resize(store.bytes_on_disk)
        weakref.finalize(store, _discard, undo.pop_all(), os.getpid(), folder)
    return store


def _discard(undo: ExitStack, owner: int, _: ScratchFolder) -> None:
    if os.getpid() == owner:
        undo.close()
