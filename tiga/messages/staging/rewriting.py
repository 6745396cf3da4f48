"""Rewriting each loop of a function as a nested function and a call that stages it.

    for i in range(n):              def body():
        if done(x):                     nonlocal i, x
            break           ──▶         x = step(x)
        x = step(x)                 run(range(n), body, [lambda: done(x)])

The new names are not identifiers, so they cannot collide with the user's.
"""

from __future__ import annotations

import ast
import inspect
import os
import threading
from types import FunctionType
from typing import Any, NoReturn
from weakref import WeakSet

from tiga.messages.staging import conditions, liveness, loops, source
from tiga.messages.staging.liveness import Loop, in_scope

_staged: WeakSet[FunctionType] = WeakSet()
# Python 3.11 counts a syntax tree's depth in one place for all threads, and a finalizer that runs
# during `ast.parse` lets another thread in.
_parsing = threading.Lock()
os.register_at_fork(after_in_child=_parsing._at_fork_reinit)  # type: ignore[attr-defined]

_BODY = "<loop body>"
_ONLY_ONCE = "inside a loop, which would happen only once; carry the value in a variable"
_REFUSED = {
    ast.Continue: "continue; choose between the old and the new value with tg.where",
    ast.Break: "a break that is not the body's leading `if ...: break`",
    ast.Return: "return inside a loop; begin the body with `if ...: break`, and return after it",
    ast.Yield: "yield inside a loop",
    ast.YieldFrom: "yield inside a loop",
    ast.Global: "global inside a loop",
    ast.Nonlocal: "nonlocal inside a loop",
}


def staged(function: FunctionType, max_iterations: int | None) -> FunctionType:
    if function in _staged:
        return function
    if hasattr(function, "__wrapped__"):
        raise TypeError(
            f"another decorator hides the source of {function.__qualname__}; "
            "put @tg.jit directly above the def, or use @tg.program"
        )
    if function.__code__.co_name == "<lambda>":  # it has no statements
        return function
    if function.__code__.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR):
        raise TypeError(f"tg.jit cannot stage {function.__qualname__}, which is async")
    with _parsing:
        tree = source.definition(function)
        rewriter = _Rewriter(tree, function.__code__.co_filename, max_iterations)
        result = source.recompiled(function, rewriter.rewritten(), rewriter.helpers)
    _staged.add(result)
    return result


class _Rewriter(ast.NodeTransformer):
    def __init__(self, tree: ast.FunctionDef, filename: str, max_iterations: int | None) -> None:
        self._tree, self._filename, self._max_iterations = tree, filename, max_iterations
        self._variables = liveness.variables(tree)
        self._outside = liveness.declared_outside(tree)
        nested = (x for x in in_scope(*tree.body) if isinstance(x, ast.FunctionDef))
        self._impure = {each.name for each in nested if liveness.declared_outside(each)}
        self.helpers: dict[str, Any] = {}

    def rewritten(self) -> ast.FunctionDef:
        # An annotation makes a variable local, as `nonlocal` needs, without giving it a value.
        declarations = [
            ast.AnnAssign(ast.Name(name, ast.Store()), ast.Constant(None), None, simple=1)
            for name in sorted(liveness.assigned(*self._variables) - self._outside)
        ]
        self._tree.decorator_list = []
        self.generic_visit(self._tree)
        self._tree.body += declarations
        return self._tree

    def _unchanged(self, node: ast.AST) -> ast.AST:
        return node

    visit_FunctionDef = visit_AsyncFunctionDef = visit_ClassDef = visit_Lambda = _unchanged

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST:
        """A `nonlocal` variable may not be annotated."""
        plain = ast.Assign([node.target], self.visit(node.value)) if node.value else ast.Pass()
        return ast.copy_location(plain, node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        """A body has no first parameter for `super()` to find."""
        parameters = self._tree.args.posonlyargs + self._tree.args.args
        match node:
            case ast.Call(ast.Name("super"), [], []) if parameters:
                node.args = [ast.Name(x, ast.Load()) for x in ("__class__", parameters[0].arg)]
        return self.generic_visit(node)

    def visit_For(self, node: ast.For) -> list[ast.stmt]:
        match node:
            case ast.For(ast.Name(index), ast.Call(ast.Name("range"))):
                return self._loop(node, index, node.iter)
        self._refuse(
            node,
            "a for loop that is not `for name in range(...)`; "
            "to run it as Python, move it to a helper function or use @tg.program",
        )

    def visit_While(self, node: ast.While) -> list[ast.stmt]:
        if isinstance(node.test, ast.Constant):
            self._refuse(node, f"`while {node.test.value!r}`; write the condition for going on")
        if self._max_iterations is None:
            self._refuse(node, "a while loop without a bound; write @tg.jit(max_iterations=...)")
        return self._loop(node, None, ast.Constant(self._max_iterations))

    def _loop(self, node: Loop, index: str | None, extent: ast.expr) -> list[ast.stmt]:
        if node.orelse:
            self._refuse(node, "a loop with an else")
        tests = [node.test] if isinstance(node, ast.While) else []
        statements = list(node.body)
        while statements and (stop := _leading_break(statements[0])):
            tests.append(ast.copy_location(ast.UnaryOp(ast.Not(), stop), stop))
            del statements[0]
        variables = self._variables[node]
        names = sorted(variables.assigned | ({index} if index else set()))
        if shared := self._outside.intersection(names):
            self._refuse(node, f"a loop that assigns {min(shared)}, which is global or nonlocal")
        self._check(statements, tests, variables.assigned - variables.read_first)

        function: Any = ast.parse("def body(): pass").body[0]
        function.name, function.body = _BODY, statements or [ast.Pass()]
        self.generic_visit(function)
        function.body[:0] = [ast.Nonlocal(names)] if names else []
        loop = loops.Loop(source.place(self._filename, node.lineno), index, variables)
        arguments = [self.visit(extent), ast.Name(_BODY, ast.Load())]
        if tests:
            both = ast.copy_location(ast.BoolOp(ast.And(), tests), tests[0])
            arguments.append(_thunk(self._condition(both)))
        call = ast.Expr(ast.Call(self._helper(loop.run), arguments, []))
        header = node.test if isinstance(node, ast.While) else node.iter
        return [ast.copy_location(function, header), ast.copy_location(call, header)]

    def _check(self, body: list[ast.stmt], tests: list[ast.expr], own: frozenset[str]) -> None:
        for node in in_scope(*tests):
            if isinstance(node, ast.NamedExpr):
                self._refuse(node, "an assignment in a loop's condition")
        inner = {x for loop in in_scope(*body) if isinstance(loop, Loop) for x in in_scope(loop)}
        for node in (each for each in in_scope(*body) if each not in inner):
            match node:
                case ast.Name(name) if name in self._impure:
                    self._refuse(node, f"{name} inside a loop, since it assigns outer variables")
                case ast.Call(ast.Name("next"), [ast.Name(name), *_]) if name not in own:
                    self._refuse(node, f"next({name}) inside a loop, which would happen only once")
                case ast.Attribute(ctx=ctx) | ast.Subscript(ctx=ctx):
                    if not isinstance(ctx, ast.Load) and _base(node) not in own:
                        self._refuse(node, f"changing {ast.unparse(node)} {_ONLY_ONCE}")
                case _ if type(node) in _REFUSED:
                    self._refuse(node, _REFUSED[type(node)])

    def _condition(self, test: ast.expr) -> ast.expr:
        """`and`, `or`, `not` and chained comparisons ask for a truth value, which tensors lack."""
        match test:
            case ast.BoolOp(operator, values):
                helper: Any = conditions.all_ if isinstance(operator, ast.And) else conditions.any_
                arguments = [_thunk(self._condition(each)) for each in values]
            case ast.UnaryOp(ast.Not(), operand):
                helper, arguments = conditions.not_, [self._condition(operand)]
            case ast.Compare(left, operators, rights) if len(operators) > 1:
                links = zip([left, *rights], operators, rights, strict=False)
                pairs: list[ast.expr] = [ast.Compare(a, [op], [b]) for a, op, b in links]
                return self._condition(ast.copy_location(ast.BoolOp(ast.And(), pairs), test))
            case _:
                helper, arguments = conditions.truth, [self.visit(test)]
        call = ast.Call(self._helper(helper), arguments, [])
        return ast.copy_location(call, test)

    def _helper(self, value: Any) -> ast.expr:
        name = f"<helper {len(self.helpers)}>"
        self.helpers[name] = value
        return ast.Name(name, ast.Load())

    def _refuse(self, node: Any, what: str) -> NoReturn:
        raise TypeError(f"tg.jit cannot stage {what}{source.place(self._filename, node.lineno)}")


def _leading_break(statement: ast.stmt) -> ast.expr | None:
    match statement:
        case ast.If(test, [ast.Break()], []):
            return test
    return None


def _base(node: ast.AST) -> str | None:
    """The variable `a` of `a.b[c]`."""
    while isinstance(node, ast.Attribute | ast.Subscript):
        node = node.value
    return node.id if isinstance(node, ast.Name) else None


def _thunk(value: ast.expr) -> ast.expr:
    return ast.copy_location(
        ast.Lambda(ast.arguments([], [], None, [], [], None, []), value), value
    )
