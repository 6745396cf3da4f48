"""The table that the other modules fill, and calls by name."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tiga.compiler.ir import RowMixingError
from tiga.tensors.operands import is_torch
from tiga.tensors.tensor import as_node, wrap
from tiga.tensors.tracing import UntraceableError

Function = Callable[..., Any]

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


def call(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    name = name.strip("_") if name.startswith("__") else name.removeprefix("special_")
    if name not in FUNCTIONS:
        raise UntraceableError(refusal(name))
    args = [_native(each) for each in args]
    kwargs = {_KEYWORDS.get(key, key): _native(x) for key, x in kwargs.items() if x is not None}
    if "input" in kwargs:
        args.insert(0, kwargs.pop("input"))
    try:
        return FUNCTIONS[name](*args, **kwargs)
    except RowMixingError as error:  # it names one of our operations, which the user never wrote
        raise RowMixingError(f"{name} mixes values along the first axis") from error
    except TypeError as error:
        try:
            inspect.signature(FUNCTIONS[name]).bind(*args, **kwargs)
        except TypeError as mismatch:
            raise UntraceableError(f"this form of {name} is not supported: {mismatch}") from error
        raise


def refusal(name: str) -> str:
    """Why the operation `name` cannot be traced."""
    if any(word in name for word in _RANDOM):
        return f"{name} is random; draw the numbers first and pass them as an edge field"
    if name.endswith("_"):
        return f"{name} changes a tensor in place; use the result of {name[:-1]}"
    return f"the operation {name} is not supported"


def _native(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_native, value))
    if isinstance(value, np.generic):
        return value.item()
    return wrap(as_node(value)) if is_torch(value) or isinstance(value, np.ndarray) else value
