"""One comparison with Torch, for values and gradients, in memory or far beyond a budget."""

import gc
import itertools
import os
from contextlib import contextmanager
from pathlib import Path

import numpy as np

import tiga as tg
from tiga.paging.execution.realize import realize

BUDGET = 64 << 10
TOLERANCES = {"float16": 4e-3, "float32": 2e-5, "complex64": 2e-5}
DTYPES = ["float16", "float32", "float64", "complex64", "complex128", "int32", "int64", "bool"]


def sample(shape, dtype="float64", seed=0):
    rng, kind = np.random.default_rng(seed), np.dtype(dtype).kind
    if kind in "biu":
        values = rng.integers(0 if kind == "b" else -9, 2 if kind == "b" else 9, shape)
        return np.asarray(values).astype(dtype)
    values = rng.standard_normal(shape)
    return np.asarray(values + 1j * rng.standard_normal(shape) if kind == "c" else values, dtype)


def scratch_files(folder):
    """The data files under `folder`, also those that have no name but are still open."""
    descriptors = Path("/proc/self/fd")
    held = [os.path.realpath(link) for link in descriptors.glob("*")]
    nameless = [path for path in held if path.startswith(str(folder)) and "(deleted)" in path]
    return nameless + [path for path in folder.rglob("*") if path.is_file() and path.stat().st_size]


class Place:
    """Where a test's inputs live: in memory, or in files under a budget of `ram` bytes."""

    def __init__(self, folder, ram=None):
        self.folder, self.ram, self._names = folder, ram, itertools.count()

    def put(self, array, requires_grad=False):
        if self.ram is None:
            return tg.from_numpy(array, requires_grad=requires_grad)
        path = self.folder / f"input-{next(self._names)}.npy"
        np.save(path, array)
        return tg.open_array(path, requires_grad=requires_grad)

    @contextmanager
    def scope(self, eviction="lru", **tiers):
        """A scope that must be left empty by reference counting alone."""
        spill_dir = self.folder / "spill"
        memory = tiers | ({} if self.ram is None else {"ram": self.ram})
        gc.disable()
        try:
            with tg.execution(memory=memory, spill_dir=spill_dir, eviction=eviction) as run:
                yield run
                report = run.memory_report()
            assert not any(report["live_bytes"].values()), report["live_bytes"]
            assert all(report["peak_bytes"][tier] <= limit for tier, limit in memory.items())
            assert not scratch_files(spill_dir)
        finally:
            gc.enable()


def assert_close(actual, expected, what=""):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype), what
    if expected.dtype.kind in "bi":
        np.testing.assert_array_equal(actual, expected, what)
        return
    tolerance = TOLERANCES.get(expected.dtype.name, 1e-10)
    np.testing.assert_allclose(actual, expected, tolerance, tolerance, err_msg=what)


def compare(place, function, *arrays, reference=None, order=1, checkpoint="auto"):
    """Check `function` and its gradients up to `order` against `reference`, or itself, on Torch.

    It may return a list. All the results are computed in one run, so that they share kernels.
    """
    import torch

    def torch_gradients(output, inputs, cotangent):
        if not output.requires_grad:
            return [None] * len(inputs)
        return torch.autograd.grad(output, inputs, cotangent, create_graph=True, allow_unused=True)

    def computed():
        takes_gradient = [order > 0 and array.dtype.kind in "fc" for array in arrays]
        ours = list(map(place.put, arrays, takes_gradient))
        theirs = [
            torch.from_numpy(array.astype(array.dtype.newbyteorder("="))).requires_grad_(flag)
            for array, flag in zip(arrays, takes_gradient, strict=True)
        ]
        results = function(*ours), (reference or function)(*theirs)
        pairs = latest = list(zip(*(r if type(r) is list else [r] for r in results), strict=True))
        ours, theirs = ([x for x in inputs if x.requires_grad] for inputs in (ours, theirs))
        for _ in range(order):
            outputs, latest = [pair for pair in latest if pair[0].requires_grad], []
            for mine, other in outputs:
                seed = sample(mine.shape, mine.dtype.name, seed=len(pairs))
                found = tg.autograd.grad(
                    mine,
                    ours,
                    grad_output=place.put(seed),
                    allow_unused=True,
                    checkpoint=checkpoint,
                )
                wanted = torch_gradients(other, theirs, torch.from_numpy(seed))
                for gradient, expected in zip(found, wanted, strict=True):
                    if gradient is not None:
                        assert expected is not None
                        latest.append((gradient, expected))
                    elif expected is not None:
                        # Only a derivative of a step function may be left out instead of zero.
                        assert outputs[0] is not pairs[0] and not expected.any()
            pairs = pairs + latest
        realize([mine.node for mine, _ in pairs])
        return [(mine.to_numpy(), other.detach().resolve_conj().numpy()) for mine, other in pairs]

    with place.scope():
        for position, (actual, expected) in enumerate(computed()):
            assert_close(actual, expected, f"result {position}")
