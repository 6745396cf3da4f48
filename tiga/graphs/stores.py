"""The relation of a store, and the stores that offloaded graphs get."""

from __future__ import annotations

import os
import shutil
import uuid
import weakref
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from tiga.graphs.explicit import Recipe
from tiga.paging.topology.relations import Relation, index_dtype
from tiga.storage.files.io import StrPath
from tiga.storage.formats.gfg import Store, StoreWriter
from tiga.storage.memory.ledger import Reservation
from tiga.storage.memory.scope import current_scope, offload_threshold
from tiga.storage.memory.scratch import ScratchFolder, scratch_folder


def relation_of(store: Store) -> Relation:
    relation = Relation(store.num_src, store.offsets, store.columns, name=str(store.path))
    if stored := store.transpose:
        name = f"the transpose in {store.path}"
        mirror = Relation(store.num_dst, stored.offsets, stored.columns, name, order=stored.order)
        relation.mirror = partial(_same, mirror)
    return relation


def _same(relation: Relation) -> Relation:
    """One object for every pass, so that the layouts derived from it are kept."""
    return relation


def _write(recipe: Recipe, path: StrPath, sorted_by_dst: bool) -> None:
    with StoreWriter(path) as writer:
        writer.begin(recipe.num_src, recipe.num_dst, sorted_by_dst)
        recipe.write(writer)


def offloaded(recipe: Recipe, sorted_by_dst: bool = True) -> Store:
    """The store of a graph that is too large. Past the user's own threshold, it may last."""
    lasting = not current_scope().memory.spill_dir and os.environ.get("TIGA_SPILL_DIR")
    if not lasting or offload_threshold() is None:
        return in_scratch(recipe, sorted_by_dst)
    _write(recipe, path := Path(lasting, f"graph-{uuid.uuid4().hex}.gfg"), sorted_by_dst)
    return Store(path)


def in_scratch(recipe: Recipe, sorted_by_dst: bool = True) -> Store:
    """A store that counts against the disk budget, and goes when its graph does."""
    memory = current_scope().memory
    folder = scratch_folder(memory.spill_dir)
    path = folder.new_path().with_suffix(".gfg")
    topology = 8 * (recipe.num_dst + 1) + recipe.num_edges * index_dtype(recipe.num_src).itemsize
    with ExitStack() as undo:
        reservation = undo.enter_context(Reservation(memory.disk, topology, "offloading a graph"))
        undo.callback(shutil.rmtree, path, ignore_errors=True)
        _write(recipe, path, sorted_by_dst)
        store = Store(path)
        reservation.resize(store.bytes_on_disk)
        weakref.finalize(store, _discard, undo.pop_all(), os.getpid(), folder)
    return store


def _discard(undo: ExitStack, owner: int, _: ScratchFolder) -> None:
    if os.getpid() == owner:
        undo.close()
