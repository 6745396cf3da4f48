"""The state of tracing a user's function, and the errors that point into it."""

from __future__ import annotations

import re
import sys
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

from tiga.compiler.ir import TRACED_ROWS, Node, RowMixingError, ordered
from tiga.compiler.kernel import LaunchSizes
from tiga.compiler.ops.elementwise import default_float
from tiga.dtypes import CPU, Device, as_dtype, category
from tiga.tensors.operands import source_leaf, torch_source

if TYPE_CHECKING:
    import torch

_PACKAGE = Path(__file__).parents[1]
_NOT_A_FIELD = (
    "a tensor with one row for each edge or node must be passed as a field; "
    "for a constant one, use ones_like or zeros_like"
)
# What Torch says of `zeros(x.shape[0], 3)`: it takes a first length that is ours for the shape.
_SEPARATE_LENGTHS = re.compile(
    r"(new_)?(zeros|ones|empty|expand|repeat|randn?)\(\) takes 1 positional argument"
)


class UntraceableError(TypeError):
    """A traced function did something that has no place in a kernel."""


def _torch_records_gradients() -> bool:
    torch = sys.modules.get("torch")
    return torch is None or bool(torch.is_grad_enabled())


def _autocast_dtype(device: Device) -> torch.dtype | None:
    torch = sys.modules.get("torch")
    is_on = torch and torch.is_autocast_enabled(device.type)
    return torch.get_autocast_dtype(device.type) if torch and is_on else None


def torch_modes(device: Device) -> tuple[bool, torch.dtype | None]:
    """Whether Torch records gradients, and what it casts to."""
    return _torch_records_gradients(), _autocast_dtype(device)


@dataclass
class Trace:
    """One call of a program. It notes each Torch tensor that the call uses."""

    in_torch: bool = False  # the fields are Torch's, so the functions may be written for Torch
    has_its_fields: bool = False  # so a further tensor is one that the user's function brought
    captured: dict[int, tuple[torch.Tensor, Node]] = field(default_factory=dict)
    device: Device = CPU  # of the graph
    launch_sizes: LaunchSizes = field(default_factory=LaunchSizes)  # of the latest traced module
    as_tensor: Callable[[Node], Any] | None = None  # makes its values, if not `value_type`
    rows: int | None = None  # how many edges or nodes the running function's values stand for
    is_random: bool = False  # it has drawn values that the next call should draw anew
    owned: range | None = None  # those of them that this rank has, if there are several ranks
    fields: dict[Node, Node] = field(default_factory=dict)  # of the edge function's placeholders
    value_type: ClassVar[type]  # set by the layer that defines traced values

    def __post_init__(self) -> None:
        self.modes = torch_modes(self.device)
        self._began_recording, self._outer_autocast = self.modes

    def stops_gradient(self, node: Node) -> bool:
        """Whether the traced code is under a `no_grad` that applies to `node`."""
        if _torch_records_gradients() or category(node.dtype) not in "fc":
            return False
        return self._began_recording or (self.in_torch and node.requires_grad)

    def own_autocast(self) -> torch.dtype | None:
        """The dtype of an `autocast` that the traced code has itself entered."""
        dtype = _autocast_dtype(self.device)
        return None if dtype == self._outer_autocast else dtype

    def capture(self, tensor: torch.Tensor) -> Node:
        import torch

        is_on = torch.is_grad_enabled()
        key = id(tensor) if is_on else -id(tensor)  # a use under no_grad has a leaf of its own
        if key not in self.captured:
            if self.has_its_fields and tensor.shape[:1] == (TRACED_ROWS,):
                raise UntraceableError(_NOT_A_FIELD)
            wanted = tensor.requires_grad and is_on
            self.captured[key] = tensor, source_leaf(torch_source(tensor), wanted)
        return self.captured[key][1]

    def refuse_torch_gradients(self, roots: Sequence[Node]) -> None:
        """For a call in a staged loop, which Torch's autograd does not see."""
        wanted = {leaf for _, leaf in self.captured.values() if leaf.requires_grad}
        if wanted and not wanted.isdisjoint(ordered(roots)):
            raise TypeError(
                "a staged loop gives no gradient to a Torch tensor; "
                "wrap it with tg.from_torch and use tg.autograd, or detach it"
            )

    @contextmanager
    def running(
        self, what: str, rows: int | None = None, owned: range | None = None
    ) -> Iterator[None]:
        """Run the user's function `what`. An error says which line of it could not be traced."""
        token, self.rows, self.owned = active_trace.set(self), rows, owned
        torch = sys.modules["torch"] if self.in_torch else None
        floats = torch and default_float.set(as_dtype(torch.get_default_dtype()).dtype)
        try:
            yield
        except (TypeError, ValueError) as error:
            text, line = str(error), users_line(error)
            if isinstance(error, UntraceableError | RowMixingError):
                cause = text.replace(str(TRACED_ROWS), "rows")
                raise TypeError(f"{what} cannot be traced: {cause}{line}") from error
            if _SEPARATE_LENGTHS.match(text) and rows is not None:
                advice = f"{text}; if the first is x.shape[0], give the lengths as one tuple"
                raise TypeError(f"{what} cannot be traced: {advice}{line}") from error
            if str(TRACED_ROWS) not in text or isinstance(error, TypeError):
                raise
            cause = text.replace(str(TRACED_ROWS), "rows")
            advice = f"; {_NOT_A_FIELD}" * (f"shape ({rows}," in text)
            raise ValueError(f"in {what}: {cause}{advice}{line}") from None
        finally:
            if floats:
                default_float.reset(floats)
            active_trace.reset(token)
            self.rows = None


active_trace: ContextVar[Trace | None] = ContextVar("trace", default=None)


def traced_rows() -> int | None:
    """The number of edges or nodes, inside a function of their fields."""
    trace = active_trace.get()
    return trace.rows if trace else None


def users_line(error: BaseException) -> str:
    """The innermost line of the traceback that is neither Tiga's nor a library's."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        path = Path(frame.filename)
        is_library = path.name == "contextlib.py" or {"torch", "numpy"} & set(path.parts[:-1])
        if not is_library and not path.is_relative_to(_PACKAGE):
            return f'\n  File "{frame.filename}", line {frame.lineno}: {frame.line}'
    return ""
