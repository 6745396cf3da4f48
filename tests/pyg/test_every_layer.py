"""Each layer of `torch_geometric.nn.conv` is equal or refused by name, as the manual says."""

import re
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_geometric.nn import conv

from tests.pyg.support import EDGES, NODES, WIDTH, check, edges, values, weights

X, INDEX, POS, ATTR = values(NODES, WIDTH), edges(), values(NODES, 3), values(EDGES, 2)
TYPES, KINDS = torch.arange(EDGES) % 3, torch.arange(NODES) % 2
PLAIN, WEIGHTED, WITH_ATTR = (X, INDEX), (X, INDEX, weights()), (X, INDEX, ATTR)
TYPED = X, INDEX, TYPES
RELATION = "a", "to", "a"
BY_TYPE, METADATA = ({"a": X}, {RELATION: INDEX}), (["a"], [RELATION])
W = WIDTH


def mlp(inputs, outputs=3):
    return nn.Sequential(nn.Linear(inputs, 5), nn.Tanh(), nn.Linear(5, outputs))


# The arguments of the constructor, and those of the call, where they are not (4, 3) and PLAIN.
CASES = {
    "AGNNConv": lambda: ((), PLAIN),
    "APPNP": lambda: ((2, 0.1), WEIGHTED),
    "AntiSymmetricConv": lambda: ((W,), PLAIN),
    "CGConv": lambda: ((W, 2), WITH_ATTR),
    "ChebConv": lambda: ((W, 3, 3), WEIGHTED),
    "CuGraphRGCNConv": lambda: ((W, 3, 3), TYPED),
    "DNAConv": lambda: ((W, 2), (values(NODES, 3, W), INDEX)),
    "DirGNNConv": lambda: ((conv.SAGEConv(W, 3),), PLAIN),
    "DynamicEdgeConv": lambda: ((mlp(2 * W), 3), (X,)),
    "EGConv": lambda: ((W, 8, ["symnorm", "max", "std"]), PLAIN),
    "EdgeConv": lambda: ((mlp(2 * W),), PLAIN),
    "FAConv": lambda: ((W,), (X, X, INDEX)),
    "FastRGCNConv": lambda: ((W, 3, 3), TYPED),
    "FiLMConv": lambda: ((W, 3, 3), TYPED),
    "FusedGATConv": lambda: ((W, 3, 1, True, 0.2, 0.0, False), PLAIN),
    "GCN2Conv": lambda: ((W, 0.1), (X, X, INDEX)),
    "GINConv": lambda: ((mlp(W),), PLAIN),
    "GINEConv": lambda: ((mlp(W), 0.1, True, 2), WITH_ATTR),
    "GMMConv": lambda: ((W, 3, 2, 2), WITH_ATTR),
    "GPSConv": lambda: ((W, conv.GCNConv(W, W)), PLAIN),
    "GatedGraphConv": lambda: ((W, 2), WEIGHTED),
    "GravNetConv": lambda: ((W, 3, 2, 2, 3), (X,)),
    "HANConv": lambda: ((W, 4, METADATA), BY_TYPE),
    "HEATConv": lambda: ((W, 3, 2, 3, 2, 2, 2), (X, INDEX, KINDS, TYPES, ATTR)),
    "HGTConv": lambda: ((W, 4, METADATA), BY_TYPE),
    "HeteroConv": lambda: (({RELATION: conv.SAGEConv(W, 3)},), BY_TYPE),
    "LGConv": lambda: ((), WEIGHTED),
    "MeshCNNConv": lambda: (
        (W, 3),
        (X, torch.stack([torch.arange(4 * NODES) % NODES, torch.arange(4 * NODES) // 4])),
    ),
    "NNConv": lambda: ((W, 3, mlp(2, 3 * W)), WITH_ATTR),
    "PANConv": lambda: ((W, 3, 2), PLAIN),
    "PDNConv": lambda: ((W, 3, 2, 4), WITH_ATTR),
    "PNAConv": lambda: ((W, 3, ["mean", "max"], ["identity"], torch.arange(5)), PLAIN),
    "PPFConv": lambda: ((mlp(W + 4),), (X, POS, values(NODES, 3, seed=5), INDEX)),
    "PointGNNConv": lambda: ((mlp(W), mlp(W + 3), mlp(3, W)), (X, POS, INDEX)),
    "PointNetConv": lambda: ((mlp(W + 3),), (X, POS, INDEX)),
    "PointTransformerConv": lambda: ((W, 3), (X, POS, INDEX)),
    "RGATConv": lambda: ((W, 3, 3), TYPED),
    "RGCNConv": lambda: ((W, 3, 3), TYPED),
    "SSGConv": lambda: ((W, 3, 0.1, 2), WEIGHTED),
    "SignedConv": lambda: ((W, 3, True), (X, INDEX, edges(seed=1))),
    "SimpleConv": lambda: (("mean", "self_loop"), WEIGHTED),
    "SplineConv": lambda: ((W, 3, 2, 2), (X, INDEX, ATTR.detach().sigmoid())),
    "WLConv": lambda: ((), (KINDS, INDEX)),
    "WLConvContinuous": lambda: ((), WEIGHTED),
    "XConv": lambda: ((W, 4, 3, 2), (X, POS)),
}
LAYERS = sorted({getattr(conv, name).__name__ for name in conv.__all__} - {"MessagePassing"})


def manual():
    """Each layer's entry in the manual's table."""
    text = (Path(__file__).parents[2] / "docs" / "pyg.md").read_text()
    rows = re.findall(r"^\| (Equal|Refused|Needs)\b[^|]*\|(.*)\|$", text, re.MULTILINE)
    return {name: entry for entry, cell in rows for name in re.findall(r"`(\w+)`", cell)}


def test_the_manual_lists_them_all():
    assert sorted(manual()) == LAYERS


@pytest.mark.parametrize("name", LAYERS)
def test_layer(name, oracle):
    options, args = CASES.get(name, lambda: ((W, 3), PLAIN))()
    entry = manual().get(name, "Equal")
    if entry == "Needs":
        with pytest.raises(ImportError):
            getattr(conv, name)(*options).double()(*args)
    elif entry == "Refused":
        with pytest.raises(TypeError, match=f"Tiga cannot run {name}: "):
            check(getattr(conv, name)(*options), *args)
    else:
        check(getattr(conv, name)(*options), *args)


def test_supergat_outside_training(oracle):
    check(conv.SuperGATConv(W, 3).eval(), *PLAIN)
