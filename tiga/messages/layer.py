"""What makes a `MessagePassing` a Torch module, once the process has imported Torch."""

from __future__ import annotations

import copy
import threading
from typing import Any, SupportsIndex

from torch.nn import Buffer, Module, Parameter

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_STATE = frozenset(vars(Module()))
_changing_bases = threading.Lock()


def make_module(cls: type) -> None:
    """Give a program's class `Layer` as its last base, so that it keeps its own methods."""
    if cls.__hash__ is None:  # a dataclass; Torch keeps modules in sets
        cls.__hash__ = object.__hash__
    if issubclass(cls, Module) or cls.__bases__ == (object,):
        return
    with _changing_bases:
        try:
            cls.__bases__ += () if issubclass(cls, Module) else (Layer,)
        except TypeError as error:
            raise TypeError(
                f"{cls.__name__} is a torch.nn.Module, so a class that derives from it must not "
                "list torch.nn.Module first"
            ) from error


class Layer(Module):
    """A module that needs no `__init__`, since a program's class need not call any."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super(Module, self).__init__(*args, **kwargs)

    def _start(self) -> None:
        """Set up Torch's state on first use, and register what the instance has by then."""
        if "_modules" in vars(self):
            return
        owned = {name: x for name, x in vars(self).items() if isinstance(x, Module | Parameter)}
        vars(self).update(vars(Module()) | vars(self))
        for name, value in owned.items():
            Layer.__setattr__(self, name, value)

    def __getattr__(self, name: str) -> Any:
        if name in _STATE and "_modules" not in vars(self):
            self._start()
            return vars(self)[name]
        return super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        on_class = getattr(type(self), name, None)
        is_owned = isinstance(value, Module | Parameter | Buffer)
        if isinstance(on_class, property) or not (is_owned or "_modules" in vars(self)):
            object.__setattr__(self, name, value)
            return
        self._start()
        if isinstance(value, Parameter):  # Torch refuses a name that the class has
            self._parameters.setdefault(name, None)
        super().__setattr__(name, value)
        if hasattr(type(self), name) and (name in self._modules or name in self._parameters):
            object.__setattr__(self, name, value)  # or the class's `reducer` would hide it

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self._pass_messages(*args, **kwargs)

    def _has_hooks(self) -> bool:
        """A class with a `forward` of its own calls the program from there."""
        return any(map(vars(self).get, _HOOKS)) and type(self).forward is Layer.forward

    def __reduce_ex__(self, protocol: SupportsIndex) -> Any:
        """A program that owns something is a module again in a process that has no Torch yet."""
        owns = self._modules or self._parameters or self._buffers
        reduced = super().__reduce_ex__(max(int(protocol), 2))
        is_usual = type(self).__reduce__ is object.__reduce__
        return (_new, (type(self),), *reduced[2:]) if owns and is_usual else reduced

    def __setstate__(self, state: Any) -> None:
        """A shallow copy has registries of its own, as it had attributes of its own."""
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        for name, value in (attributes or {}).items():
            vars(self)[name] = copy.copy(value) if name in _STATE else value
        for name, value in slots.items():
            object.__setattr__(self, name, value)


def _new(cls: type[Module]) -> Module:
    return cls.__new__(cls)
