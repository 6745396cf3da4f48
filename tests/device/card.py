"""A GPU for machines without one. It runs its work as late as it may, and notices every race.

Queued work runs only when the host waits for an event that follows it, so streams are far out of
step. Two pieces of work that touch the same bytes must be ordered by a stream or an event, and
pinned memory must stay as it is until its copy has run. Like Torch, it reuses freed memory at once.
"""

import bisect
import threading
import weakref
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from numpy.lib.array_utils import byte_bounds

from tiga.dtypes import as_device
from tiga.storage.device.accelerator import Accelerator
from tiga.torch_tools import torch_view

CUDA = as_device("cuda")
POISON = 0x7F  # huge as a float and as an index
ALIGNMENT = 16
NO_DATA = {
    *("__get__", "__getitem__", "__len__", "view", "reshape", "as_strided", "detach", "expand"),
    *("t", "resolve_conj", "resolve_neg", "is_contiguous", "is_inference", "stride", "data_ptr"),
    *(
        "storage_offset",
        "requires_grad_",
        "dim",
        "size",
        "numel",
        "is_floating_point",
        "is_conj",
        "is_neg",
    ),
}


class Race(AssertionError):
    pass


class OnCard(torch.Tensor):
    """Says that it is on the GPU, and lets the host make views of it but not touch its elements."""

    device = property(lambda self: torch.device("cuda:0"))
    is_cpu, is_cuda = False, True

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        assert function.__name__ in NO_DATA, f"the host called {function.__name__} on GPU memory"
        return super().__torch_function__(function, types, args, kwargs)

    def __repr__(self):
        return f"OnCard{tuple(self.shape)}"


@dataclass(eq=False)
class Work:
    name: str
    run: object
    reads: list
    writes: list
    stream: object = None
    number: int = 0

    def precedes(self, clock):
        return clock.get(self.stream, 0) >= self.number

    def collides_with(self, other):
        pairs = (self.writes, other.reads + other.writes), (self.reads, other.writes)
        return any(a < d and c < b for mine, theirs in pairs for a, b in mine for c, d in theirs)


class LateCard(Accelerator):
    def __init__(self, capacity=16 << 20):
        super().__init__(CUDA)
        self.capacity, self._memory = capacity, np.full(capacity, POISON, np.uint8)
        self._taken = []  # (start, end), in order
        self._pinned = {}  # the same, by address
        self._lock, self._thread = threading.RLock(), threading.local()
        self._clocks = {"default": {}}  # for each stream, how much of each stream's work is before
        self._pending = []
        self.log, self.races = [], []
        self.used = self.peak = self.pinned_peak = 0

    # Memory.

    def free_bytes(self):
        return self.capacity - self.used

    def empty(self, shape, dtype):
        nbytes = int(np.prod(shape)) * dtype.itemsize
        with self._lock:
            taken = list(self._taken)
            starts = [0, *(-(-end // ALIGNMENT) * ALIGNMENT for _, end in taken)]
            gaps = zip(starts, [*(start for start, _ in taken), self.capacity], strict=True)
            start = next((start for start, end in gaps if end - start >= nbytes), None)
            if start is None:
                return None
            bisect.insort(self._taken, span := (start, start + nbytes))
            self.used += nbytes
            self.peak = max(self.peak, self.used)
        owner = np.frombuffer(self._memory.data, np.uint8, nbytes, start)
        weakref.finalize(owner, self._free, span)
        return torch_view(owner.view(dtype).reshape(shape)).as_subclass(OnCard)

    def _free(self, span):
        with self._lock:
            self._taken.remove(span)
            self.used -= span[1] - span[0]

    def pinned(self, nbytes):
        array = np.full(1 << (nbytes - 1).bit_length(), POISON, np.uint8)
        self._pinned[id(array)] = byte_bounds(array)
        weakref.finalize(array, self._pinned.pop, id(array))
        self.pinned_peak = max(self.pinned_peak, sum(b - a for a, b in list(self._pinned.values())))
        return array[:nbytes]

    def alias(self, tensor):
        """The tensor's elements in NumPy, which does not keep its memory from being reused."""
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        if not tensor.numel():
            return np.empty(tensor.shape, dtype)
        assert isinstance(tensor, OnCard), f"a {type(tensor).__name__} is not on the GPU"
        offset = tensor.data_ptr() - self._memory.ctypes.data
        strides = [stride * dtype.itemsize for stride in tensor.stride()]
        return np.ndarray(tensor.shape, dtype, self._memory, offset, strides)

    # Work.

    def queue(self, name, run, reads, writes):
        spans = ([byte_bounds(x) for x in arrays if x.size] for arrays in (reads, writes))
        with self._lock:
            stream = self._stream
            clock = self._clocks[stream]
            clock[stream] = clock.get(stream, 0) + 1
            work = Work(name, run, *spans, stream, clock[stream])
            for other in self._pending:
                if not other.precedes(clock) and work.collides_with(other):
                    self._fail(f"this {name} may run before an earlier {other.name} has ended")
            self._pending.append(work)
            self.log.append(name)

    def copy(self, target, source, *, wait=False):
        is_up, is_down = (isinstance(x, np.ndarray) for x in (source, target))
        if (is_up or is_down) and not wait:
            start, end = byte_bounds(source if is_up else target)
            assert any(a <= start and end <= b for a, b in list(self._pinned.values())), "pageable"
        target, source = (
            x if isinstance(x, np.ndarray) else self.alias(x) for x in (target, source)
        )
        assert (target.shape, target.dtype) == (source.shape, source.dtype)
        sent = source.tobytes() if is_up else None
        if is_down:
            target.view(np.uint8)[...] = POISON

        def run():
            if is_up and source.tobytes() != sent:
                self._fail("a pinned slot was reused before its copy had ended")
            Accelerator.copy(self, target, source)

        self.queue(
            "upload" if is_up else "download" if is_down else "copy", run, [source], [target]
        )
        if wait:
            self.wait(self.record())

    def call(self, function, *args, out, **options):
        args = [self.alias(x) if isinstance(x, torch.Tensor) else x for x in args]
        reads = [x for x in args if isinstance(x, np.ndarray)]
        writes = [self.alias(x) for x in (out if isinstance(out, tuple) else [out])]

        def run():
            plain = [torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in args]
            targets = tuple(map(torch.from_numpy, writes))
            target = targets if len(targets) > 1 else targets[0]
            Accelerator.call(self, function, *plain, out=target, **options)

        self.queue(function, run, reads, writes)

    def _fail(self, message):
        self.races.append(message)
        raise Race(message)

    # Streams and events.

    @property
    def _stream(self):
        return getattr(self._thread, "stream", "default")

    def selected(self):
        return nullcontext()

    def new_stream(self):
        self._clocks[stream := object()] = {}
        return stream

    @contextmanager
    def using(self, stream):
        before, self._thread.stream = self._stream, stream
        try:
            yield
        finally:
            self._thread.stream = before

    def record(self):
        with self._lock:
            waiting = {work.stream for work in self._pending}
            return {s: count for s, count in self._clocks[self._stream].items() if s in waiting}

    def after(self, event):
        with self._lock:
            clock = self._clocks[self._stream]
            clock |= {stream: max(count, clock.get(stream, 0)) for stream, count in event.items()}

    def wait(self, event):
        with self._lock:
            self.log.append("wait")
            for work in [work for work in self._pending if work.precedes(event)]:
                self._pending.remove(work)
                work.run()
