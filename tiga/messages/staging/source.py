"""A function's syntax tree, and a changed tree as a function with the same surroundings."""

from __future__ import annotations
import __future__

import ast
import linecache
import re
from collections.abc import Mapping
from functools import update_wrapper
from itertools import pairwise
from types import CellType, CodeType, FunctionType
from typing import Any


def place(filename: str, line: int) -> str:
    """The end of an error message that points into the user's code."""
    return f'\n  File "{filename}", line {line}: {linecache.getline(filename, line).strip()}'


def definition(function: FunctionType) -> ast.FunctionDef:
    """The whole file is parsed, so that lines and columns stay those of the file."""
    code = function.__code__
    linecache.checkcache(code.co_filename)
    source = "".join(linecache.getlines(code.co_filename, function.__globals__))
    for node in ast.walk(ast.parse(source, code.co_filename)):
        if isinstance(node, ast.FunctionDef) and node.name == code.co_name:
            first = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            if first == code.co_firstlineno:
                return _with_private_names(node, _class_name(code))
    raise TypeError(
        f"tg.jit cannot read the source of {function.__qualname__} from {code.co_filename}; "
        "put it in a file, or use @tg.program, with tg.repeat and tg.while_loop for its loops"
    )


def recompiled(
    function: FunctionType, tree: ast.FunctionDef, extra: Mapping[str, Any]
) -> FunctionType:
    """`function` with the code of `tree`, which may also read the variables in `extra`."""
    old = function.__code__
    cells = dict(zip(old.co_freevars, function.__closure__ or (), strict=True))
    cells |= {name: CellType(value) for name, value in extra.items()}
    # The outer function makes closure variables of the names. The class mangles private names as
    # the user's class did; leading underscores do not count in that, and keep its name apart.
    module: Any = ast.parse("def outer():\n class Owner: pass")
    outer, owner = module.body[0], module.body[0].body[0]
    outer.args.args = [ast.arg(name) for name in cells]
    owner.name, owner.body = f"____{_class_name(old)}", [tree]
    flags = old.co_flags & __future__.annotations.compiler_flag
    code = compile(ast.fix_missing_locations(module), old.co_filename, "exec", flags, True)
    for name in (outer.name, owner.name, tree.name):
        code = next(x for x in code.co_consts if isinstance(x, CodeType) and x.co_name == name)
    closure = tuple(cells.get(name, CellType()) for name in code.co_freevars)
    result = FunctionType(code, function.__globals__, None, function.__defaults__, closure)
    result.__kwdefaults__ = function.__kwdefaults__
    update_wrapper(result, function)
    return result


def _with_private_names(tree: ast.FunctionDef, owner: str) -> ast.FunctionDef:
    """Variables such as `__x` under the names that they have in a closure."""
    for node in ast.walk(tree):
        if owner and isinstance(node, ast.Name) and re.fullmatch(r"__.*(?<!__)", node.id):
            node.id = f"_{owner.lstrip('_')}{node.id}"
    return tree


def _class_name(code: CodeType) -> str:
    """That of the innermost class around the code, or nothing."""
    pairs = pairwise(code.co_qualname.split("."))
    return ["", *(name for name, inner in pairs if "<locals>" not in (name, inner))][-1]
