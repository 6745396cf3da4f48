import copy

import torch

import tiga as tg
from tiga.interop.paged import PagedTensor

ROWS, WIDTH, CLASSES = 1500, 12, 5  # 141 KiB of float64


def small_budget(folder, ram="128KiB", **more):
    return tg.execution(memory={"ram": ram, **more}, eviction="lru", spill_dir=folder)


def paged(tensor):
    return tg.from_torch(tensor.detach().clone()).as_torch()


def whole(tensor):
    return tensor.whole() if isinstance(tensor, PagedTensor) else tensor.detach()


def assert_same(actual, expected, tolerance=1e-9):
    torch.testing.assert_close(
        whole(actual), whole(expected), rtol=tolerance, atol=tolerance, equal_nan=True
    )


def assert_trains_alike(model, loss_of, tensors, folder, steps=2):
    """Steps on ordinary tensors and on paged ones: the same losses, gradients and buffers."""
    models = copy.deepcopy(model), model
    optimizers = [torch.optim.SGD(each.parameters(), lr=0.05, momentum=0.9) for each in models]
    with small_budget(folder):
        for _ in range(steps):
            losses = []
            inputs = tensors, map(paged, tensors)
            for each, optimizer, given in zip(models, optimizers, inputs, strict=True):
                optimizer.zero_grad()
                losses.append(loss_of(each, *given))
                losses[-1].backward()
                torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                optimizer.step()
            assert type(losses[1]) is torch.Tensor
            assert_same(losses[1], losses[0])
            for theirs, ours in zip(*(each.parameters() for each in models), strict=True):
                assert type(ours.grad) is torch.Tensor
                assert_same(ours.grad, theirs.grad)
            for theirs, ours in zip(*(each.state_dict().values() for each in models), strict=True):
                assert_same(ours, theirs)
