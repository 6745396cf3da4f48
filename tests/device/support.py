"""Moving Torch tensors by the one interface, which the test device and a real one share."""

import numpy as np
import torch
from torch.autograd.graph import GradientEdge

import tiga as tg
from tests.device.card import CUDA
from tiga.storage.device.accelerator import accelerator


def put(tensor):
    array = np.array(tensor.detach().numpy(), order="C")
    there = accelerator(CUDA).empty(array.shape, array.dtype)
    accelerator(CUDA).copy(there, array, wait=True)
    return there.requires_grad_(tensor.requires_grad)


def get(tensor):
    assert str(tensor.device) == "cuda:0"
    if isinstance(tensor, tg.Tensor):
        return torch.from_numpy(tensor.to_numpy())
    array = np.empty(tuple(tensor.shape), str(tensor.dtype).removeprefix("torch."))
    accelerator(CUDA).copy(array, tensor.detach(), wait=True)
    return torch.from_numpy(array)


def gradients(output, inputs, cotangent):
    """By edges, since Torch would run the backward pass of a subclass as one of plain tensors."""
    edges = {id(node.variable): GradientEdge(node, 0) for node, _ in output.grad_fn.next_functions}
    wanted = [edges[id(leaf)] for leaf in inputs]
    return torch.autograd.grad([GradientEdge(output.grad_fn, 0)], wanted, [cotangent])


def native(tensor):
    return tg.tensor(tensor.detach().numpy(), device="cuda", requires_grad=tensor.requires_grad)


def on_disk(tensor, path):
    np.save(path, tensor.detach().numpy())
    return tg.open_array(path, requires_grad=tensor.requires_grad, device="cuda")


def assert_close(actual, expected):
    """`torch.testing` would take a second to import."""
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(get(ours), theirs.detach(), 1e-9, 1e-11, strict=True)


def live(scope):
    return scope.memory_report()["live_bytes"]
