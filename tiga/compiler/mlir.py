"""MLIR's structure, and its text. A value is a node, of which only the shape and dtype count."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tiga.compiler.ir import Node
from tiga.dtypes import NumpyDType

FUNCTION, RETURN, YIELD = "func.func", "func.return", "gf.yield"
# Our operations that no node has, and that are therefore not in the table.
RELATION, REDUCER, KERNEL, FUSED = "gf.relation", "gf.reducer", "gf.kernel", "gf.fused"
PAGES, LAUNCH = "gf_iter.pages", "gf_task.launch"
STRUCTURAL = (YIELD, RELATION, REDUCER, KERNEL, FUSED, PAGES, LAUNCH)


class Symbol(str):
    """An attribute that names an operation of the module by its `sym_name`."""


@dataclass(frozen=True, eq=False)
class Operation:
    name: str
    operands: Sequence[Node] = ()
    results: Sequence[Node] = ()
    attributes: Mapping[str, Any] = field(default_factory=dict)
    regions: Sequence[Block] = ()


@dataclass(frozen=True, eq=False)
class Block:
    """A region's one block. It reads nothing from outside, and ends by yielding `results`."""

    arguments: Sequence[Node]
    operations: Sequence[Operation]
    results: Sequence[Node]


Module = Sequence[Operation]


def text(module: Module) -> str:
    writer = _Writer()
    return "".join(f"{line}\n" for each in module for line in writer.operation(each, {}))


def element_type(dtype: NumpyDType) -> str:
    bits = dtype.itemsize * 8
    names = {
        "b": "i1",
        "i": f"i{bits}",
        "u": f"ui{bits}",
        "V": "bf16",
        "f": f"f{bits}",
        "c": f"complex<f{bits // 2}>",
    }
    return names[dtype.kind]


def types(values: Iterable[Node]) -> str:
    return ", ".join(
        f"tensor<{''.join(f'{length}x' for length in x.shape)}{element_type(x.dtype)}>"
        for x in values
    )


def _attribute(value: Any) -> str:
    if isinstance(value, str):
        return f"@{_quoted(value, bare=True)}" if isinstance(value, Symbol) else _quoted(value)
    if isinstance(value, Mapping):
        return f"{{{', '.join(f'{key} = {_attribute(each)}' for key, each in value.items())}}}"
    if isinstance(value, Sequence):
        return f"[{', '.join(map(_attribute, value))}]"
    number = np.asarray(value)[()]
    if number.dtype.kind == "b":
        return "true" if number else "false"
    if number.dtype.kind == "c":
        return _attribute([number.real, number.imag])
    if number.dtype == np.int64:  # MLIR's default
        return str(number)
    return f"{_literal(number)} : {element_type(number.dtype)}"


def _literal(number: Any) -> str:
    """The shortest text that reads back as the same bits."""
    if number.dtype.kind in "iu":
        return str(number)
    if not np.isfinite(number):
        return f"0x{number.view(f'u{number.itemsize}'):X}"
    if number.dtype.char == "E":
        number = np.float32(number)
    if number == 0 or 1e-4 <= abs(float(number)) < 1e16:
        return np.format_float_positional(number, trim="0")
    return np.format_float_scientific(number, trim="0")


def _quoted(words: str, bare: bool = False) -> str:
    if bare and words.isascii() and words.isidentifier():
        return words
    escaped = (
        chr(byte) if 32 <= byte < 127 and byte not in b'"\\' else f"\\{byte:02X}"
        for byte in words.encode()
    )
    return f'"{"".join(escaped)}"'


class _Writer:
    def __init__(self) -> None:
        self._numbers = itertools.count()

    def operation(self, operation: Operation, names: dict[Node, str]) -> Iterator[str]:
        if operation.name == FUNCTION:
            yield from self._function(operation.attributes["sym_name"], *operation.regions)
            return
        operands, results = operation.operands, operation.results
        head = f'"{operation.name}"({", ".join(names[x] for x in operands)})'
        if results:
            head = f"{self._define(results, names)} = {head}"
        tail = f" {_attribute(operation.attributes)}" if operation.attributes else ""
        returned = types(results) if len(results) == 1 else f"({types(results)})"
        tail += f" : ({types(operands)}) -> {returned}"
        for index, block in enumerate(operation.regions):
            yield "}, {" if index else f"{head} ({{"
            inner: dict[Node, str] = {}
            yield f"^entry({self._parameters(block, inner)}):"
            yield from self._body(block, inner, YIELD)
        yield ("})" if operation.regions else head) + tail

    def _function(self, name: str, body: Block) -> Iterator[str]:
        names: dict[Node, str] = {}
        yield f"{FUNCTION} @{name}({self._parameters(body, names)}) -> ({types(body.results)}) {{"
        yield from self._body(body, names, RETURN)
        yield "}"

    def _define(self, values: Sequence[Node], names: dict[Node, str]) -> str:
        name = f"%{next(self._numbers)}"
        if len(values) == 1:
            names[values[0]] = name
            return name
        names |= {value: f"{name}#{index}" for index, value in enumerate(values)}
        return f"{name}:{len(values)}"

    def _parameters(self, block: Block, names: dict[Node, str]) -> str:
        return ", ".join(f"{self._define([x], names)}: {types([x])}" for x in block.arguments)

    def _body(self, block: Block, names: dict[Node, str], ending: str) -> Iterator[str]:
        for operation in (*block.operations, Operation(ending, block.results)):
            yield from (f"  {line}" for line in self.operation(operation, names))
