"""Telling, from its bytecode, a function whose trace depends on nothing but a few numbers.

Such a function need be traced only once. Whatever is in doubt is traced on each call, since it may
read a Python value that changes, or have an effect.
"""

from __future__ import annotations

import builtins
import dis
import inspect
from collections.abc import Callable, Hashable, Iterable
from functools import lru_cache
from itertools import pairwise
from types import CodeType, FunctionType, ModuleType
from typing import Any, NamedTuple

from tiga.interop.calling import names

_NUMBERS = frozenset([bool, int, float, complex, str, type(None)])
_LIBRARIES = names("math numpy tiga torch torch.nn.functional")
_BUILTINS = {name: getattr(builtins, name) for name in names("abs float int len max min sum")}
_PURE = names(
    """abs add amax amin astype cat clamp clip concat concatenate cos div dot double e einsum elu
    exp expand flatten float float32 float64 functional gelu inf leaky_relu linalg log log1p matmul
    max maximum mean min minimum mul nn norm ones_like pi pow relu reshape rsqrt shape sigmoid silu
    sin size softmax softplus sqrt square squeeze stack sub sum tanh transpose unsqueeze view where
    zeros_like"""
)
_EFFECTS = ("STORE_", "DELETE_", "IMPORT_", "MAKE_FUNCTION", "LOAD_NAME", "LOAD_SUPER", "YIELD")
_LOCAL_EFFECTS = ("STORE_FAST", "STORE_SUBSCR")


class _Reads(NamedTuple):
    """The names through which code reaches anything but its arguments."""

    of_self: tuple[str, ...]
    of_module: tuple[str, ...]


def all_that_it_reads(method: Callable[..., Any], roles: int, reducer: object) -> Hashable | None:
    """The function's code with the numbers that it reads, or None if it may use anything else.

    Its first `roles` parameters hold fields.
    """
    function, owner = getattr(method, "__func__", method), getattr(method, "__self__", None)
    if type(function) is not FunctionType:
        return None
    if (reads := _reads(function.__code__, owner is not None, roles)) is None:
        return None
    values = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
    try:
        for cell in function.__closure__ or ():
            values.append(cell.cell_contents)
        for name in reads.of_self:
            # Not `getattr`, since a property may have an effect, and would then have it twice.
            values.append(inspect.getattr_static(owner, name))
        for name in reads.of_module:
            values.append(
                function.__globals__[name] if name in function.__globals__ else _BUILTINS[name]
            )
    except (AttributeError, KeyError, ValueError):
        return None
    key: list[Hashable] = [function.__code__]
    for value in values:
        if type(value) in _NUMBERS:
            key.append(repr(value))
        elif type(value) is ModuleType and value.__name__ in _LIBRARIES:
            key.append(value)
        elif value is reducer or any(value is each for each in _BUILTINS.values()):
            key.append(None if value is reducer else value)
        else:
            return None
    return tuple(key)


def as_key(values: Iterable[object]) -> Hashable | None:
    """For plain numbers, a key that tells 0.0 from -0.0 and 1 from True. Else None."""
    values = tuple(values)
    return repr(values) if _NUMBERS.issuperset(map(type, values)) else None


@lru_cache(maxsize=256)
def _reads(code: CodeType, is_method: bool, roles: int) -> _Reads | None:
    owner = code.co_varnames[0] if is_method and code.co_argcount else None
    if is_method and (owner is None or owner in code.co_cellvars):
        return None
    holders = code.co_varnames[: code.co_argcount][is_method : is_method + roles]
    of_self, of_module = set[str](), set[str]()
    for before, step in pairwise(dis.get_instructions(code)):
        is_attribute = step.opname in ("LOAD_ATTR", "LOAD_METHOD")
        # Later Pythons load two variables at once; an attribute is then that of the second.
        loaded = before.argval if isinstance(before.argval, tuple) else (before.argval,)
        if owner in loaded and "_FAST" in before.opname:
            if not is_attribute or owner in loaded[:-1] or not before.opname.startswith("LOAD"):
                return None
            of_self.add(step.argval)
        elif is_attribute:
            is_field = before.opname.startswith("LOAD_FAST") and loaded[-1] in holders
            if not is_field and step.argval not in _PURE:
                return None
        elif step.opname == "LOAD_GLOBAL":
            of_module.add(step.argval)
        elif step.opname.startswith(_EFFECTS) and not step.opname.startswith(_LOCAL_EFFECTS):
            return None
    return _Reads(tuple(of_self), tuple(of_module))
