"""The table that the other modules fill, and calls by name."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from typing import Any

import numpy as np

from tiga import nests
from tiga.compiler.ops.elementwise import FLOAT32, common_dtype
from tiga.dtypes import HALVES, as_dtype, float32
from tiga.interop.calling import Function, apply
from tiga.tensors.tensor import Tensor
from tiga.tensors.tracing import UntraceableError

FUNCTIONS: dict[str, Function] = {}
_RANDOM = ("dropout", "rand", "bernoulli", "normal", "gumbel", "rrelu", "multinomial", "uniform")
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim"}  # Torch takes NumPy's too


def named(*names: str) -> Callable[[Function], Function]:
    """Enter a function under `names`, or else under its own."""

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(names or [function.__name__.strip("_")], function))
        return function

    return register


def alias(**targets: str) -> None:
    FUNCTIONS.update({name: FUNCTIONS[target] for name, target in targets.items()})


def rounded_once(function: Function) -> Function:
    """For a function of several steps: on halves it works in float32, as Torch's kernels do."""

    def widened(x: Tensor) -> Tensor:
        return x.astype(float32) if x.node.dtype.char in HALVES else x

    @wraps(function)
    def wide(*args: Any, **kwargs: Any) -> Any:
        nodes = [x.node for x in nests.leaves((args, kwargs), Tensor)]
        if not any(node.dtype.char in HALVES for node in nodes):
            return function(*args, **kwargs)
        args, kwargs = nests.mapped(widened, (args, kwargs), Tensor)
        result = function(*args, **kwargs)
        if (half := common_dtype(nodes)).char not in HALVES:
            return result
        return nests.mapped(
            lambda x: x.astype(as_dtype(half)) if x.node.dtype == FLOAT32 else x, result, Tensor
        )

    return wide


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if name not in FUNCTIONS:
        raise UntraceableError(refusal(name))
    kwargs = {_KEYWORDS.get(key, key): _number(x) for key, x in kwargs.items() if x is not None}
    return apply(name, FUNCTIONS[name], list(map(_number, args)), kwargs)


def refusal(name: str) -> str:
    """Why the operation `name` cannot be traced."""
    if any(word in name for word in _RANDOM):
        return f"{name} is not among the random operations; build it from rand_like or randn_like"
    return f"the operation {name} is not supported"


def _number(value: Any) -> Any:
    return value.item() if isinstance(value, np.generic) else value
