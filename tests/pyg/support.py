"""Running a model twice, as PyG has it and converted, and comparing all that it gives."""

import copy

import torch
from torch.nn import functional as F
from torch_geometric.data import Data

import tiga.pyg

NODES, EDGES, WIDTH = 23, 90, 4


def edges(nodes=NODES, count=EDGES, targets=None, seed=0):
    """Directed and unsorted, with duplicates, repeated loops, and isolated nodes at both ends."""
    generator = torch.Generator().manual_seed(seed)
    index = torch.stack(
        [torch.randint(1, n - 2, (count,), generator=generator) for n in (nodes, targets or nodes)]
    )
    index[:, 5:9] = torch.tensor([3, 3, 4, 3])
    index[:, -3:] = index[:, 10:13]
    return index


def values(*shape, seed=1):
    generator = torch.Generator().manual_seed(seed + sum(shape))
    return torch.randn(shape, dtype=torch.float64, generator=generator).requires_grad_()


def weights(count=EDGES):
    return (values(count).detach().abs() + 0.1).requires_grad_()


def tensors(value):
    return [x for x in torch.utils._pytree.tree_leaves(value) if isinstance(x, torch.Tensor)]


def plain(x):
    return None if x is None else torch.tensor(x.tolist(), dtype=x.dtype).reshape(x.shape)


def outcome(model, args, kwargs):
    """By name: the outputs, the gradient of each input and parameter, and the buffers."""
    torch.manual_seed(0)
    outputs = tensors(model(*args, **kwargs))
    found = {f"output {i}": x for i, x in enumerate(outputs)}
    wanted = {f"input {i}": x for i, x in enumerate(tensors((args, kwargs)))}
    wanted = {k: x for k, x in (wanted | dict(model.named_parameters())).items() if x.requires_grad}
    losses = [(x * values(*x.shape).detach()).sum() for x in outputs if x.requires_grad]
    if losses:
        gradients = torch.autograd.grad(sum(losses), [*wanted.values()], allow_unused=True)
        for (name, x), gradient in zip(wanted.items(), gradients, strict=True):
            found[f"gradient of {name}"] = (
                torch.zeros(x.shape).double() if gradient is None else gradient
            )
    return {name: plain(x) for name, x in (found | dict(model.named_buffers())).items()}


def twins(model):
    """The model in float64, with no parameter left at zero, and a converted copy."""
    model = model.double()
    with torch.no_grad():
        for each in model.parameters():
            each += 0.1 * torch.randn_like(each)
    return model, tiga.pyg.convert(copy.deepcopy(model))


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=1e-8, atol=1e-9)


def check(model, *args, **kwargs):
    original, converted = twins(model)
    expected = outcome(original, args, kwargs)
    assert_same(outcome(converted, args, kwargs), expected)


def problem(nodes=NODES, count=EDGES, width=4):
    return Data(
        x=values(nodes, width).detach(),
        edge_index=edges(nodes, count),
        edge_attr=values(count, 2).detach(),
        edge_weight=weights(count).detach(),
        edge_type=torch.arange(count) % 3,
        y=torch.arange(nodes) % 3,
        train_mask=torch.arange(nodes) % 5 < 3,
    )


def step(model, data, extra):
    out = model(data.x, data.edge_index, **{name: data[name] for name in extra})
    loss = F.cross_entropy(out[data.train_mask], data.y[data.train_mask])
    loss.backward()
    gradients = {name: x.grad for name, x in model.named_parameters()}
    found = {"out": out, "loss": loss, **gradients, **dict(model.named_buffers())}
    return {name: plain(x) for name, x in found.items()}
