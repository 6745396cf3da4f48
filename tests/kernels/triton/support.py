"""Runs on the GPU that `TIGA_TEST_DEVICE` names, and otherwise in Triton's interpreter."""

import os
from unittest import mock

import numpy as np
import torch

import tiga as tg
from tests.messages.support import normal
from tiga.dtypes import as_device
from tiga.kernels.backends import chosen_backend
from tiga.kernels.oracle import OracleRunner
from tiga.kernels.runner import Allowance, Layout, Page
from tiga.storage import shares
from tiga.storage.device.memory import tier_of
from tiga.storage.memory.scope import current_scope
from tiga.torch_tools import numpy_view, torch_view

DEVICE = os.environ.get("TIGA_TEST_DEVICE", "cpu")
INT32 = np.dtype(np.int32)


def backend(name):
    return mock.patch.dict(os.environ, TIGA_TENSOR_BACKEND=name)


def graph_of(degrees, num_src=9):
    """Source 0 is a hub, so that the transpose has a long row too."""
    offsets = np.r_[0, np.cumsum(degrees)]
    columns = np.random.default_rng(0).integers(-num_src // 2, num_src, offsets[-1]).clip(0)
    return tg.Graph.from_csr(offsets, columns, num_src=num_src)


def of_sources(layer):
    return lambda graph, x, **options: layer(graph, src={"x": x}, dst={}, **options)


def _outcome(function, graph, inputs, device, **options):
    inputs = [x.detach().to(device).requires_grad_(x.requires_grad) for x in inputs]
    result = function(graph.to(device), *inputs, **options)
    gradients = ()
    if result.requires_grad:
        cotangent = normal(*result.shape, seed=7, dtype=result.dtype).detach().to(device)
        gradients = torch.autograd.grad(result, [x for x in inputs if x.requires_grad], cotangent)
    return [x.detach().cpu() for x in (result, *gradients)]


def by_oracle(function, graph, inputs):
    """The result of `function(graph, *inputs)`, and then its gradients."""
    with backend("python"):
        return _outcome(function, graph, inputs, "cpu")


def by_triton(function, graph, inputs, **options):
    with backend("triton"):
        return _outcome(function, graph, inputs, DEVICE, **options)


def assert_conforms(function, graph, inputs, **tolerances):
    actual, expected = by_triton(function, graph, inputs), by_oracle(function, graph, inputs)
    torch.testing.assert_close(actual, expected, equal_nan=True, **tolerances)


def _launched(runner, memory, page):
    with memory.workspace("a test") as work:
        runner.start(work, Allowance(nbytes=shares.KERNEL_BATCH(memory.available())))
        runner.launch(page)
        return runner.totals()


def launched(kernel, layout, page):
    """The totals after one page, whose arrays are Torch tensors on `DEVICE`."""
    device, memory = as_device(DEVICE), current_scope().memory
    with backend("triton"):
        runner = chosen_backend(device)(kernel, layout, INT32)
    return _launched(runner, tier_of(device, memory), page)


def assert_rows_conform(kernel, arrays):
    """For a kernel without edges."""
    rows = len(arrays[0])
    expected = [np.zeros((rows, *x.shape), x.dtype) for x in kernel.row_outputs]
    inputs, outputs = ([torch_view(x.copy()).to(DEVICE) for x in xs] for xs in (arrays, expected))
    totals = launched(kernel, Layout.ROWS, Page(rows, inputs, outputs))
    actual = [numpy_view(x.cpu()) for x in outputs] + totals
    oracle = OracleRunner(kernel, Layout.ROWS, INT32)
    expected += _launched(oracle, current_scope().memory, Page(rows, arrays, expected))
    for node, ours, theirs in zip(kernel.results, actual, expected, strict=True):
        if node.dtype.kind in "biu":
            np.testing.assert_array_equal(ours, theirs, node.op.name, strict=True)
        else:
            tolerance = {"e": 2e-3, "E": 1e-2, "f": 2e-5, "F": 2e-5}.get(node.dtype.char, 1e-12)
            ours, theirs = (x.astype(np.promote_types(x.dtype, "f")) for x in (ours, theirs))
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=node.op.name)
