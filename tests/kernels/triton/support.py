"""Runs on the GPU that `TIGA_TEST_DEVICE` names, and otherwise in Triton's interpreter."""

import os
from unittest import mock

import numpy as np
import torch

import tiga as tg
from tests.messages.support import normal
from tiga.dtypes import CPU, as_device
from tiga.kernels.backends import chosen_backend
from tiga.kernels.oracle import OracleRunner
from tiga.kernels.runner import Layout, Page
from tiga.storage.scope import current_scope

DEVICE = os.environ.get("TIGA_TEST_DEVICE", "cpu")


def backend(name):
    return mock.patch.dict(os.environ, TIGA_TENSOR_BACKEND=name)


def graph_of(degrees, num_src=9):
    """Source 0 is a hub, so that the transpose has a long row too."""
    offsets = np.r_[0, np.cumsum(degrees)]
    columns = np.random.default_rng(0).integers(-num_src // 2, num_src, offsets[-1]).clip(0)
    return tg.Graph.from_csr(offsets, columns, num_src=num_src)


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


def _run_rows(runner_type, device, kernel, arrays):
    rows, memory = len(arrays[0]), current_scope().memory
    outputs = [np.zeros((rows, *x.shape), x.dtype) for x in kernel.row_outputs]
    if device != CPU:
        memory = memory.on(device)
        arrays, outputs = ([torch.tensor(x).to(DEVICE) for x in xs] for xs in (arrays, outputs))
    with memory.workspace("a test") as work:
        runner = runner_type(kernel, Layout.ROWS, np.dtype(np.int64))
        runner.start(work)
        runner.launch(Page(rows, arrays, outputs))
        return [x if device == CPU else x.cpu().numpy() for x in outputs] + runner.totals()


def assert_rows_conform(kernel, arrays):
    """For a kernel without edges, on one page."""
    with backend("triton"):
        actual = _run_rows(chosen_backend(as_device(DEVICE)), as_device(DEVICE), kernel, arrays)
    expected = _run_rows(OracleRunner, CPU, kernel, arrays)
    for node, ours, theirs in zip(kernel.results, actual, expected, strict=True):
        if node.dtype.kind in "bi":
            np.testing.assert_array_equal(ours, theirs, node.op.name, strict=True)
        else:
            tolerance = {"e": 2e-3, "f": 2e-5, "F": 2e-5}.get(node.dtype.char, 1e-12)
            np.testing.assert_allclose(ours, theirs, tolerance, tolerance, err_msg=node.op.name)
