"""Torch's functions and methods, by name, in terms of Tiga's operations.

Each has Torch's signature, so that calls with keywords work, and changes none of its arguments.
They take traced values and whole tensors alike. Nothing here imports Torch.
"""

from tiga.interop.torch_functions import elementwise, layers, random, reductions, shapes
from tiga.interop.torch_functions.table import FUNCTIONS, call, refusal

__all__ = [
    "FUNCTIONS",
    "call",
    "elementwise",
    "layers",
    "random",
    "reductions",
    "refusal",
    "shapes",
]
