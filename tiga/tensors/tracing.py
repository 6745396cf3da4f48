"""The state of tracing a user's function, and the errors that point into it."""

from __future__ import annotations

import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from tiga.compiler.ir import TRACED_ROWS, Node, RowMixingError
from tiga.compiler.kernel import LaunchSizes
from tiga.dtypes import CPU, Device
from tiga.tensors.operands import source_leaf, torch_source

if TYPE_CHECKING:
    import torch

_PACKAGE = Path(__file__).parents[1]


class UntraceableError(TypeError):
    """A traced function did something that has no place in a kernel."""


@dataclass
class Trace:
    """One call of a program. It notes each Torch tensor that the call uses."""

    in_torch: bool = False  # the fields are Torch's, so the functions may be written for Torch
    has_its_fields: bool = False  # so a further tensor is one that the user's function brought
    captured: dict[int, tuple[torch.Tensor, Node]] = field(default_factory=dict)
    device: Device = CPU  # of the graph
    launch_sizes: LaunchSizes = field(default_factory=LaunchSizes)  # of the latest traced module
    as_tensor: Callable[[Node], Any] | None = None  # makes its values, if not `value_type`
    value_type: ClassVar[type]  # set by the layer that defines traced values

    def capture(self, tensor: torch.Tensor) -> Node:
        import torch

        is_on = torch.is_grad_enabled()
        key = id(tensor) if is_on else -id(tensor)  # a use under no_grad has a leaf of its own
        if key not in self.captured:
            if self.has_its_fields and tensor.shape[:1] == (TRACED_ROWS,):
                raise UntraceableError(
                    "a tensor with one row for each edge or node must be passed as a field; "
                    "for a constant one, use ones_like or zeros_like"
                )
            wanted = tensor.requires_grad and is_on
            self.captured[key] = tensor, source_leaf(torch_source(tensor), wanted)
        return self.captured[key][1]

    def refuse_torch_gradients(self) -> None:
        """For a call in a staged loop, which Torch's autograd does not see."""
        if any(leaf.requires_grad for _, leaf in self.captured.values()):
            raise TypeError(
                "a staged loop gives no gradient to a Torch tensor; "
                "wrap it with tg.from_torch and use tg.autograd, or detach it"
            )

    @contextmanager
    def running(self, what: str) -> Iterator[None]:
        """Run the user's function `what`. An error says which line of it could not be traced."""
        token = active_trace.set(self)
        try:
            yield
        except (UntraceableError, RowMixingError) as error:
            raise TypeError(f"{what} cannot be traced: {error}{users_line(error)}") from error
        except ValueError as error:
            if str(TRACED_ROWS) not in str(error):
                raise
            cause = str(error).replace(str(TRACED_ROWS), "rows")
            raise ValueError(f"in {what}: {cause}{users_line(error)}") from None
        finally:
            active_trace.reset(token)


active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def users_line(error: BaseException) -> str:
    """The innermost line of the traceback that is neither Tiga's nor a library's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = path.name == "contextlib.py" or {"torch", "numpy"} & set(path.parts[:-1])
        if not is_library and not path.is_relative_to(_PACKAGE):
            return f'\n  File "{frame.filename}", line {frame.lineno}: {frame.line}'
    return ""


class RowCount(int):
    """The first axis of a traced value. It may go into a shape, but it is not a number."""

    def _refuse(self, *_: object) -> NoReturn:
        raise UntraceableError(
            "the number of edges or nodes is not known there; pass it as a parameter"
        )

    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _refuse
    __truediv__ = __rtruediv__ = __floordiv__ = __rfloordiv__ = __pow__ = __float__ = _refuse
