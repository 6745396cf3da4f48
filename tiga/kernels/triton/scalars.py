"""Triton for the operations on single elements: one line each."""

from __future__ import annotations

import math
from collections.abc import Sequence

from tiga.compiler.ir import Op
from tiga.compiler.ops.elementwise import cast, real_dtype
from tiga.dtypes import NumpyDType, category

Parts = Sequence[str]  # a real value's one tensor, or a complex value's two

_WIDER = {
    **dict.fromkeys(("float16", "bfloat16"), "float32"),
    **dict.fromkeys(("int8", "uint8", "int16"), "int32"),
    "uint32": "int64",
}

# By name, then by the kind of the last argument (b, i, f or c), or "" for any but c. The parts of
# the arguments are numbered in turn. What is not here is libdevice's function of that name, or
# the prelude's for complex numbers.
_TEMPLATES: dict[str, dict[str, str]] = {
    "add": {"": "{0} + {1}", "b": "{0} | {1}", "c": "{0} + {2}, {1} + {3}"},
    "sub": {"": "{0} - {1}", "c": "{0} - {2}, {1} - {3}"},
    "mul": {"": "{0} * {1}", "b": "{0} & {1}"},
    "div": {"": "divide({0}, {1})"},
    "neg": {"": "{0} * -1", "c": "{0} * -1, {1} * -1"},  # Triton's -x is 0 - x, which has no -0.0
    "pow": {"i": "integer_pow({0}, {1})"},
    "quotient": {"": "quotient({0}, {1})"},
    "fmod": {"i": "integer_fmod({0}, {1})"},
    "bitwise_and": {"": "{0} & {1}"},
    "bitwise_or": {"": "{0} | {1}"},
    "bitwise_xor": {"": "{0} ^ {1}"},
    "in_range": {"": "{0}"},
    "nonzero": {"": "{0}"},
    "stepped": {"": "{0}"},
    "splitmix": {"": "splitmix({0})"},
    "straight_through": {
        "": "tl.broadcast({0}, {1})[0]",
        "c": "tl.broadcast({0}, {2})[0], tl.broadcast({1}, {3})[0]",
    },
    "imag": {"c": "{1}"},
    "maximum": {"": "maximum({0}, {1})", "b": "{0} | {1}"},
    "minimum": {"": "minimum({0}, {1})", "b": "{0} & {1}"},
    "sign": {"": "sign({0})"},
    "abs": {"": "tl.abs({0})", "c": "libdevice.hypot({0}, {1})"},
    "conj": {"c": "{0}, {1} * -1"},
    "floor": {"": "tl.floor({0})"},
    "sqrt": {"": "sqrt({0})"},
    "sigmoid": {"": "sigmoid({0})"},
    "lt": {"": "{0} < {1}", "b": "~{0} & {1}"},
    "le": {"": "{0} <= {1}", "b": "~{0} | {1}"},
    "eq": {"": "{0} == {1}", "c": "({0} == {2}) & ({1} == {3})"},
    "ne": {"": "{0} != {1}", "c": "({0} != {2}) | ({1} != {3})"},
    "where": {
        "": "tl.where({0}, {1}, {2})",
        "c": "tl.where({0}, {1}, {3}), tl.where({0}, {2}, {4})",
    },
}


def part_count(dtype: NumpyDType) -> int:
    return 2 if dtype.kind == "c" else 1


def computed_type(dtype: NumpyDType) -> str:
    """The type of each part in registers, which is wider for a half or for an uncommon integer."""
    if dtype.kind == "b":
        return "tl.int1"
    return f"tl.{_WIDER.get(dtype.name) or real_dtype(dtype)}"


def stored_type(dtype: NumpyDType) -> str:
    """The type of each part in memory, as a signature names it."""
    prefix = {"b": "u", "i": "i", "u": "u", "V": "u"}.get(dtype.kind, "fp")
    return f"{prefix}{real_dtype(dtype).itemsize * 8}"


def apply(op: Op, operand: NumpyDType, result: NumpyDType, parts: Parts) -> str:
    if op is cast:
        return converted(parts, result)
    choices, is_complex = _TEMPLATES.get(op.name, {}), operand.kind == "c"
    template = choices.get(category(operand)) or (not is_complex and choices.get(""))
    library = "complex_" if is_complex else "libdevice."
    code = template.format(*parts) if template else f"{library}{op.name}({', '.join(parts)})"
    return converted([f"({code})"], result) if result.name in _WIDER else code


def converted(parts: Parts, dtype: NumpyDType) -> str:
    if dtype.name == "bfloat16":
        return f"round_bfloat({parts[0]}.to(tl.float32))"
    rounding = ".to(tl.int64)" * (dtype.kind == "u") + f".to(tl.{dtype})" * (dtype.name in _WIDER)
    new = [f"{part}{rounding}.to({computed_type(dtype)})" for part in parts[: part_count(dtype)]]
    if len(new) < part_count(dtype):
        new.append(f"constant_like({new[0]}, 0)")
    return ", ".join(new)


def loaded(code: str, dtype: NumpyDType) -> str:
    """From the type in memory to the type in registers."""
    if dtype.name == "bfloat16":
        return f"unpack_bfloat({code})"
    if dtype.name in _WIDER:
        return f"{code}.to({computed_type(dtype)})"
    return f"{code} != 0" if dtype.kind == "b" else code


def stored(code: str, dtype: NumpyDType) -> str:
    """The reverse, where `tl.store` would not do it."""
    return {"E": "pack_bfloat({})", "?": "{}.to(tl.uint8)"}.get(dtype.char, "{}").format(code)


def literal(value: float) -> str:
    return f'float("{value}")' if math.isinf(value) else repr(value + 0)
