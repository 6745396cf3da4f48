"""An edge function as a C function of one edge, for a traversal's loops to inline."""

from __future__ import annotations

import ctypes
from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from functools import lru_cache
from pathlib import Path

import numpy as np

from tiga.compiler.ir import Node
from tiga.compiler.kernel import DST, EDGE, PARAM, SRC, Kernel
from tiga.compiler.ops.lookups import NO_FAULT, Guard
from tiga.compiler.ops.views import constant
from tiga.dtypes import HALVES, Array, NumpyDType
from tiga.kernels.c.emitter import Emitter, Variable
from tiga.kernels.c.scalars import c_type, stored_type
from tiga.kernels.toolchain import as_argument, load_library, with_headers
from tiga.storage.memory.buffers import Workspace
from tiga.storage.memory.pool import address_of, addresses_of
from tiga.storage.settings import setting

_SIGNATURE = """INLINE value_t message(value_t value, i64 src, i64 dst, i64 edge,
    const void *const *fields, const void *const *inputs, char *scratch)"""
_ROW = {SRC: "src", DST: "dst", EDGE: "edge", PARAM: "0"}


class Order(Enum):
    """Which of the nodes whose values have changed send next."""

    ROUNDS = "rounds"
    BREADTH_FIRST = "breadth-first"
    BEST_FIRST = "best-first"


@dataclass(frozen=True)
class Rule:
    """What a traversal does. The kernel's one edge output is the message."""

    kernel: Kernel
    value: Node | None  # the kernel's input for the sender's value, if it reads that
    is_maximum: bool
    order: Order

    @property
    def dtype(self) -> NumpyDType:
        return self.kernel.edge_outputs[0].dtype


class Sender:
    """The C file `loops`, compiled after the rule's `message`."""

    def __init__(self, rule: Rule, loops: Path) -> None:
        self._kernel, self._guards = rule.kernel.guarded
        renderer = _Renderer(self._kernel, rule)
        self._whole, self._scratch_bytes = renderer.whole, renderer.scratch_bytes
        text = "\n".join(renderer.lines)
        self._library = _compiled(text, loops, setting("CC"), setting("TIGA_CFLAGS"))

    def bind(self, arrays: Mapping[Node, Array]) -> int:
        """The `inputs` of `message`, from the arrays of all but the edges' fields."""
        self._arrays = [arrays[x] if x in arrays else constant.element(x) for x in self._whole]
        self._addresses = np.array([*addresses_of(self._arrays), 0], np.int64)
        return address_of(self._addresses)

    def scratch(self, work: Workspace, threads: int) -> Array:
        """A row for each thread. It starts with the greatest fault of each guard."""
        scratch = work.array((threads, 8 + self._scratch_bytes // 8), np.int64)
        scratch[:, : len(self._guards)] = NO_FAULT
        return scratch

    def call(self, function: str, *arguments: Array | int | None) -> int:
        """A function of the C file, as `toolchain.routine` calls one."""
        return int(getattr(self._library, function)(*map(as_argument, arguments)))

    def raise_faults(self, scratch: Array) -> None:
        for index, guard in enumerate(self._guards):
            assert isinstance(guard.op, Guard)
            if (value := scratch[:, index].max()) != NO_FAULT:
                raise guard.op.error(guard.attr.format(value))


@lru_cache(maxsize=256)
def _compiled(text: str, loops: Path, *compiler_settings: str | None) -> ctypes.CDLL:
    prelude = Path(__file__).with_name("prelude.h")
    return load_library("\n".join([prelude.read_text(), text, with_headers(loops)])).handle


class _Renderer(Emitter):
    def __init__(self, kernel: Kernel, rule: Rule) -> None:
        super().__init__()
        others = [x for x in kernel.inputs if x is not rule.value]
        fields = [x for x in others if x.attr == EDGE]
        self.whole = [*(x for x in others if x.attr != EDGE), *kernel.variables]
        self.scratch_bytes = -(-len(kernel.totals) // 8) * 64
        self.line(f"#define ORDER {rule.order.name}")
        self.line(f"#define IS_MAXIMUM {rule.is_maximum:d}")
        self.line(f"#define FIELDS {len(fields)}")
        self.line(f"#define SENDS_ALIKE {all(x.attr == PARAM for x in others):d}")
        self.line(f"typedef {c_type(rule.dtype)} value_t;")
        with self.block(_SIGNATURE):
            if rule.value:
                self.variables[rule.value] = Variable("value", (), rule.dtype, is_array=False)
            for table, nodes in (("fields", fields), ("inputs", self.whole)):
                for position, node in enumerate(nodes):
                    self._bind(node, f"{table}[{position}]")
            self._body(kernel)

    def _bind(self, node: Node, address: str) -> None:
        row, shape = ("0", ()) if node.op is constant else (_ROW[node.attr], node.shape)
        start = f"((const {stored_type(node.dtype)} *){address} + {row} * {node.size})"
        self.variables[node] = Variable(start, shape, node.dtype, packed=node.dtype.char in HALVES)

    def _body(self, kernel: Kernel) -> None:
        self.prepare(kernel.edge_operands)
        for position, total in enumerate(kernel.totals):
            fault = Variable(f"((i64 *)scratch)[{position}]", (), total.value.dtype, is_array=False)
            with self.loops(total.value.shape, independent=False) as index:
                self.accumulate(fault, (), total.reduce, self.expression(total.value, index))
        self.line(f"return {self.expression(kernel.edge_outputs[0], ())};")
