"""Our dialects for xdsl, derived from the table of operations, and reading MLIR text with them."""

from __future__ import annotations

from functools import cache
from typing import Any

from xdsl import ir, irdl, traits
from xdsl.context import Context
from xdsl.dialects import builtin, func
from xdsl.parser import Parser
from xdsl.utils.exceptions import DiagnosticException, ParseError

from tiga.compiler import verifier
from tiga.compiler.ir import ARGUMENT, LEAF, OPS, RESULT, Node
from tiga.compiler.mlir import (
    FUNCTION,
    RETURN,
    STRUCTURAL,
    YIELD,
    Block,
    Module,
    Operation,
    element_type,
)
from tiga.compiler.verifier import InvalidIRError
from tiga.dtypes import DTYPES

_DTYPES = {element_type(each.dtype): each.dtype for each in DTYPES.values()}


def verify(text: str) -> None:
    """Raises `InvalidIRError`, a `ValueError`, unless `text` is a valid module."""
    verifier.verify(parse(text))


def parse(text: str) -> Module:
    try:
        module = Parser(context(), text).parse_module()
        module.verify()
    except (ParseError, DiagnosticException) as error:
        raise InvalidIRError(f"the text is not valid MLIR: {error}") from error
    values: dict[ir.SSAValue, Node] = {}
    return [_operation(each, values) for each in module.ops]


def context() -> Context:
    """An xdsl context with every operation that has been defined so far, in any layer."""
    names = [name for name, op in OPS.items() if op not in (LEAF, ARGUMENT, RESULT)]
    dialects: dict[str, list[type[ir.Operation]]] = {}
    for name in (*names, *STRUCTURAL):
        dialects.setdefault(name.partition(".")[0], []).append(_declaration(name))
    result = Context()
    for dialect in (builtin.Builtin, func.Func, *(ir.Dialect(*each) for each in dialects.items())):
        result.load_dialect(dialect)
    return result


@cache
def _declaration(name: str) -> type[ir.Operation]:
    trait = traits.IsTerminator() if name == YIELD else traits.IsolatedFromAbove()
    members = {
        "name": name,
        "inputs": irdl.var_operand_def(builtin.TensorType),
        "outputs": irdl.var_result_def(builtin.TensorType),
        "bodies": irdl.var_region_def("single_block"),
        "traits": irdl.traits_def(trait),
    }
    return irdl.irdl_op_definition(type(name, (irdl.IRDLOperation,), members))


def _operation(op: ir.Operation, values: dict[ir.SSAValue, Node]) -> Operation:
    return Operation(
        op.name,
        [_value(each, values) for each in op.operands],
        [_value(each, values) for each in op.results],
        {name: _attribute(each) for name, each in op.attributes.items()},
        [_block(region, op.name, values) for region in op.regions],
    )


def _block(region: ir.Region, owner: str, values: dict[ir.SSAValue, Node]) -> Block:
    ending = RETURN if owner == FUNCTION else YIELD
    operations = [_operation(op, values) for block in region.blocks for op in block.ops]
    if len(region.blocks) != 1 or not operations or operations[-1].name != ending:
        raise InvalidIRError(f"each region of {owner} is one block that ends in {ending}")
    arguments = [_value(each, values) for each in region.block.args]
    return Block(arguments, operations[:-1], operations[-1].operands)


def _value(value: ir.SSAValue, values: dict[ir.SSAValue, Node]) -> Node:
    if value not in values:
        kind = value.type
        if not (
            isinstance(kind, builtin.TensorType)
            and kind.has_static_shape()
            and str(kind.element_type) in _DTYPES
        ):
            raise InvalidIRError(f"{kind} is not the type of a Tiga tensor")
        values[value] = Node(ARGUMENT, (), kind.get_shape(), _DTYPES[str(kind.element_type)])
    return values[value]


def _attribute(attribute: ir.Attribute) -> Any:
    match attribute:
        case builtin.IntegerAttr() if attribute.type == builtin.i1:
            return bool(attribute.value.data)
        case builtin.IntegerAttr() | builtin.FloatAttr():
            return attribute.value.data
        case builtin.StringAttr():
            return attribute.data
        case builtin.BytesAttr():  # a string that is not ASCII
            return attribute.data.decode(errors="replace")
        case builtin.SymbolRefAttr():
            return attribute.root_reference.data
        case builtin.ArrayAttr():
            return [_attribute(each) for each in attribute]
        case builtin.DictionaryAttr():
            return {name: _attribute(each) for name, each in attribute.data.items()}
    raise InvalidIRError(f"no operation of Tiga has an attribute such as {attribute}")
