"""What both loaders share: the options of Torch's `DataLoader`, and starting an epoch."""

from __future__ import annotations

import inspect
import threading
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self

import numpy as np
import torch
from torch.utils.data import DataLoader
from torch_geometric.sampler.base import SubgraphType

from tiga.borrowed import fingerprint
from tiga.compiler.ops.indexing import check_bounds
from tiga.dtypes import Array
from tiga.graphs.sampling.sampler import KEYS
from tiga.kernels.threads import thread_count
from tiga.pyg.loaders import ranks
from tiga.pyg.loaders.batches import BatchMaker, Inputs
from tiga.pyg.loaders.epochs import Epoch
from tiga.pyg.loaders.graphs import LoaderGraph
from tiga.pyg.loaders.schedule import Schedule
from tiga.storage.files.checksums import new_hash
from tiga.storage.memory.scope import current_scope

_MOST_WORKERS = 8  # unless more are asked for: they would wait for the GIL
_EDGES_COMPARED = 256  # to tell the graphs of ranks apart
_TORCH_OPTIONS = {*inspect.signature(DataLoader).parameters} - {"timeout"}
_LACKING = {
    "neighbor_sampler": "pass its options to the loader",
    "transform_sampler_output": "use transform",
    "timeout": "batches come from threads, which raise their errors",
    "custom_cls": "a batch has the class of data",
}


def subgraph_type_of(subgraph_type: Any, directed: bool) -> SubgraphType:
    return SubgraphType(subgraph_type) if directed else SubgraphType.induced


def check_options(loader: str, options: dict[str, Any]) -> None:
    for name, value in options.items():
        if name in _LACKING and value:
            raise TypeError(f"tiga.pyg.{loader} does not support {name}; {_LACKING[name]}")
        if name not in _LACKING and name not in _TORCH_OPTIONS:
            raise TypeError(f"tiga.pyg.{loader} has no argument {name!r}")
    if options.get("batch_size", 1) is None:
        raise TypeError("batch_size must be a positive integer, not None")


class Loader(DataLoader[int]):
    """Its `dataset` is the numbers of its inputs, as in PyG. It starts no processes."""

    def __init__(
        self,
        graph: LoaderGraph,
        inputs: Inputs,
        transform: Callable[[Any], Any] | None,
        distributed: bool | None,
        options: dict[str, Any],
    ) -> None:
        self.data, self.transform, self.distributed = graph.data, transform, distributed
        self._graph, self._inputs = graph, inputs
        self._has_sampler = any(options.get(x) is not None for x in ("sampler", "batch_sampler"))
        if self._has_sampler and distributed:
            raise ValueError("a sampler chooses the seeds itself, so distributed cannot be True")
        self.shuffle = bool(options.get("shuffle"))
        ignored = {*_LACKING, "dataset", "collate_fn", *(["shuffle"] * (not inputs.count))}
        options = {name: value for name, value in options.items() if name not in ignored}
        super().__init__(range(inputs.count), **options)  # type: ignore[arg-type]
        self._agreement = ranks.Agreement()
        if distributed is None and not self._has_sampler:
            self._agreement.announce(self._identity)

    def check_worker_number_rationality(self) -> None:
        """Workers are threads, and never more than there are cores."""

    def enable_cpu_affinity(self, loader_cores: Any = None) -> AbstractContextManager[None]:
        """It has no effect: PyG's places worker processes."""
        return nullcontext()

    def __len__(self) -> int:
        return super().__len__() if self._has_sampler else len(self._schedule(is_iterating=False))

    def __iter__(self) -> Iterator[Any]:  # type: ignore[override]
        key = self._new_key()
        if self._has_sampler:
            assert self.batch_sampler is not None
            return self._epoch(map(self._checked, self.batch_sampler), [key, 0])
        schedule = self._schedule(is_iterating=True)
        rank = schedule.place.rank
        return self._epoch(schedule.batches(key + rank if self.shuffle else None), [key, rank])

    def __call__(self, index: Any) -> Any:
        """The batch of the inputs with these numbers."""
        (batch,) = self._epoch([self._checked(index)], [self._new_key(), 0])
        return batch

    def __repr__(self) -> str:
        return f"{type(self).__name__}()"

    def _new_key(self) -> int:
        return int(torch.randint(KEYS, (), generator=self.generator, device="cpu"))

    def _checked(self, index: Any) -> Array:
        chosen = np.array(index.tolist() if hasattr(index, "tolist") else index, np.int64)
        check_bounds(chosen, self._inputs.count, "the sampler")
        return chosen

    def _schedule(self, is_iterating: bool) -> Schedule:
        if self.distributed is None:
            place = self._agreement.place(self._identity, is_iterating)
        else:
            place = ranks.place_in_job() if self.distributed else ranks.ALONE
        assert self.batch_size
        return Schedule(self._inputs.count, self.batch_size, self.drop_last, place)

    def _identity(self) -> ranks.Identity:
        graph = self._graph
        columns = [each.columns for each in graph.relations.values()]
        edges = [(x.size, x.rows(0, min(x.size, _EDGES_COMPARED)).tolist()) for x in columns]
        options = repr(self), graph.fanouts, self.batch_size, self.shuffle, self.drop_last
        inputs = graph.sizes, edges, self._inputs.count, [*map(fingerprint, self._inputs.identity)]
        return ranks.Identity(*(new_hash(repr(x).encode()).hexdigest() for x in (options, inputs)))

    def _epoch(self, schedule: Iterable[Array], key: list[int]) -> _Iterator:
        if self.pin_memory and not torch.accelerator.is_available():
            warnings.warn("pin_memory has no effect without an accelerator", stacklevel=3)
        workers = min(self.num_workers or _MOST_WORKERS, thread_count())
        maker = BatchMaker(self.data, self._graph, self._inputs, key)
        epoch = Epoch(maker, schedule, workers, depth=workers * (self.prefetch_factor or 2))
        return _Iterator(self, epoch.batches())


class _Iterator:
    """It stays in the scope in which it was made. Dropping it ends the epoch."""

    def __init__(self, loader: Loader, batches: Generator[Any]) -> None:
        self._loader, self._batches, self._scope = loader, batches, current_scope()
        # The collector of cycles may run on any thread, and inside any lock, so it must not wait
        # for the workers. It calls this before `__del__`; dropping the last reference does not.
        self._if_in_cycle = weakref.finalize(self, _close_on_new_thread, batches)
        self._if_in_cycle.atexit = False

    def __del__(self) -> None:
        if self._if_in_cycle.detach():
            self._batches.close()

    def __iter__(self) -> Self:
        return self

    def __len__(self) -> int:
        return len(self._loader)

    def __next__(self) -> Any:
        try:
            with self._scope.activated():
                batch = next(self._batches)
            if self._loader.transform is not None:
                batch = self._loader.transform(batch)
        except BaseException:
            self._batches.close()  # the traceback holds this iterator
            raise
        is_pinned = self._loader.pin_memory and torch.accelerator.is_available()
        return batch.pin_memory() if is_pinned else batch


def _close_on_new_thread(batches: Generator[Any]) -> None:
    threading.Thread(target=batches.close, name="tiga-loader-closing").start()
