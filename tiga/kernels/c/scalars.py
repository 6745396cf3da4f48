"""C for the operations on single elements: one line each."""

from __future__ import annotations

import math

from tiga.compiler.ir import Node, Op
from tiga.compiler.ops.lookups import take
from tiga.dtypes import HALVES, NumpyDType, category

_TYPES = {"?": "u8", "e": "f32", "E": "f32", "f": "f32", "d": "f64", "F": "c64", "D": "c128"}
PACKINGS = {"e": "half", "E": "bfloat"}
"""By a dtype's `char`: the name in the prelude's functions that pack, unpack and round it."""

# By name, then by the C type of the last argument, its kind (b, i, f or c), or "" for any.
# What is not here is the C library's function of that name.
_TEMPLATES: dict[str, dict[str, str]] = {
    "add": {"": "({0} + {1})", "b": "({0} | {1})"},
    "sub": {"": "({0} - {1})"},
    "mul": {"": "({0} * {1})"},
    "div": {"": "({0} / {1})"},
    "neg": {"": "(-{0})"},
    "pow": {"i": "({type})pow_i64({0}, {1})"},
    "quotient": {"": "quotient_{type}({0}, {1})"},
    "fmod": {"i": "fmod_{type}({0}, {1})"},
    "bitwise_and": {"": "({0} & {1})"},
    "bitwise_or": {"": "({0} | {1})"},
    "bitwise_xor": {"": "({0} ^ {1})"},
    "in_range": {"": "{0}"},
    "nonzero": {"": "{0}"},
    "stepped": {"": "{0}"},
    "splitmix": {"": "splitmix({0})"},
    "straight_through": {"": "{0}"},
    "imag": {"": "(__imag__ {0})"},
    "maximum": {"": "maximum_{type}({0}, {1})"},
    "minimum": {"": "minimum_{type}({0}, {1})"},
    "sign": {"": "sign_{type}({0})"},
    "abs": {"f32": "__builtin_fabsf({0})", "f64": "__builtin_fabs({0})", "i": "abs_{type}({0})"},
    "conj": {"": "(~{0})"},
    "exp": {"f32": "exp_f32({0})"},
    "log": {"f32": "log_f32({0})"},
    "tanh": {"f32": "tanh_f32({0})"},
    "sigmoid": {"f32": "(1 / (1 + exp_f32(-{0})))", "": "(1 / (1 + {exp}(-{0})))"},
    "lt": {"": "({0} < {1})"},
    "le": {"": "({0} <= {1})"},
    "eq": {"": "({0} == {1})"},
    "ne": {"": "({0} != {1})"},
    "where": {"": "select_{type}({0}, {1}, {2})"},
    "cast": {"": "({result}){0}"},
}


def c_type(dtype: NumpyDType) -> str:
    """The type that computes on `dtype`."""
    return f"{dtype.kind}{dtype.itemsize * 8}" if dtype.kind in "iu" else _TYPES[dtype.char]


def stored_type(dtype: NumpyDType) -> str:
    return "u16" if dtype.char in HALVES else c_type(dtype)


def apply(op: Op, operand: NumpyDType, result: NumpyDType, *args: str) -> str:
    name, choices = c_type(operand), _TEMPLATES.get(op.name, {})
    template = choices.get(name) or choices.get(category(operand)) or choices.get("")
    if op.name == "cast" and result.char in HALVES and name in ("f64", "c128"):
        template = "narrow_to_odd((f64){0})"
    elif op.name == "cast" and result.kind == "u":  # as Torch does; C leaves -1.0 undefined
        template = "({result})(i64){0}"
    if template is None:
        code = f"{_library(op.name, operand)}({', '.join(args)})"
    else:
        code = template.format(
            *args, type=name, result=c_type(result), exp=_library("exp", operand)
        )
    if result.char in HALVES:
        return f"round_{PACKINGS[result.char]}({code})"
    is_narrow = result.kind in "iu" and result.itemsize < 4  # C computes on these as int
    return f"({c_type(result)}){code}" if is_narrow else code


def _library(function: str, dtype: NumpyDType) -> str:
    return f"__builtin_{'c' * (category(dtype) == 'c')}{function}{'f' * (dtype.char in 'eEfF')}"


def literal(value: float, dtype: NumpyDType) -> str:
    if math.isinf(value):
        text = "INF" if value > 0 else "-INF"
    else:
        text = f"{int(value) + 1} - 1" if value < 0 else str(int(value))  # -2^63 has no literal
    return f"({c_type(dtype)})({text})"


def inlined_operations(node: Node) -> int:
    """Roughly how much code `node` is, once the prelude's functions are inlined."""
    if not is_computed(node):
        return 0
    is_series = node.op.name in ("exp", "log", "tanh", "sigmoid") and node.dtype.char in "eEf"
    return 1 + 40 * is_series + 10 * (node.dtype.char in HALVES)


def is_computed(node: Node) -> bool:
    """Whether it is worth a variable. A row of a table is as quick to read where it lies."""
    return bool(node.args) and not node.op.is_view and node.op is not take
