"""Which variables a loop must carry: those that it assigns, and that something reads later."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

Loop = ast.For | ast.While

_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_COMPREHENSIONS = (ast.ListComp, ast.SetComp, ast.DictComp, ast.GeneratorExp)


@dataclass(frozen=True)
class Variables:
    assigned: frozenset[str]  # by the body
    read_first: frozenset[str]  # by a step, before it assigns them
    read_after: frozenset[str]  # by what follows the loop


def in_scope(*nodes: ast.AST) -> Iterator[ast.AST]:
    """The nodes and all within them, but for the insides of nested functions and classes."""
    for node in nodes:
        yield node
        if not isinstance(node, (*_DEFINITIONS, ast.Lambda)):
            yield from in_scope(*ast.iter_child_nodes(node))


def assigned(*nodes: ast.AST) -> set[str]:
    names = set()
    for node in nodes:
        match node:
            case ast.Name(name, ast.Store() | ast.Del()):
                names.add(name)
            case ast.alias(name, other):
                names.add(other or name.partition(".")[0])
            case ast.ExceptHandler(name=str(name)) | ast.MatchAs(name=str(name)):
                names.add(name)
            case ast.MatchStar(str(name)) | ast.MatchMapping(rest=str(name)):
                names.add(name)
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif not isinstance(node, ast.Lambda | ast.comprehension):
            names |= assigned(*ast.iter_child_nodes(node))
    return names


def declared_outside(function: ast.FunctionDef) -> set[str]:
    declarations = (x for x in in_scope(*function.body) if isinstance(x, ast.Global | ast.Nonlocal))
    return {name for each in declarations for name in each.names}


def _read(*nodes: ast.AST) -> set[str]:
    names = set()
    for node in nodes:
        inner = _read(*ast.iter_child_nodes(node))
        match node:
            case ast.Name(name, ast.Load() | ast.Del()) | ast.AugAssign(ast.Name(name)):
                inner.add(name)
            case ast.FunctionDef() | ast.Lambda():
                inner -= {x.arg for x in ast.walk(node.args) if isinstance(x, ast.arg)}
                if isinstance(node, ast.FunctionDef):
                    inner -= assigned(*node.body) - declared_outside(node)
                inner |= _read(node.args)
        if isinstance(node, _COMPREHENSIONS):
            inner -= assigned(*(each.target for each in node.generators))
            inner |= _read(node.generators[0].iter)
        names |= inner
    return names


def variables(function: ast.FunctionDef) -> dict[Loop, Variables]:
    found: dict[Loop, Variables] = {}
    # A nested function may be called at any time after its definition.
    closures = [x for x in in_scope(*function.body) if isinstance(x, ast.FunctionDef | ast.Lambda)]

    def live_before(statements: Sequence[ast.stmt], live: set[str]) -> set[str]:
        for statement in reversed(statements):
            match statement:
                case ast.For() | ast.While():
                    live = before_loop(statement, live)
                case ast.If(test, body, other):
                    live = _read(test) | live_before(body, live) | live_before(other, live)
                case ast.With(items, body):
                    live = _read(*items) | (live_before(body, live) - assigned(*items))
                case ast.Try() | ast.TryStar() | ast.Match():
                    live = live | _read(statement)
                    for loop in (x for x in in_scope(statement) if isinstance(x, Loop)):
                        if loop not in found:
                            before_loop(loop, live)
                case ast.Return():
                    live = _read(statement)
                case _:
                    live = _read(statement) | (live - assigned(statement))
        return live

    def before_loop(loop: Loop, live: set[str]) -> set[str]:
        after = live | _read(*(each for each in closures if each.lineno < loop.lineno))
        first = live_before(loop.body, set()) | (after - live)
        if isinstance(loop, ast.While):
            first |= _read(loop.test)
            head = first
        else:
            head = _read(loop.iter) | (first - assigned(loop.target))
        live_before(loop.body, after | head)  # again, so that inner loops know what follows them
        found[loop] = Variables(*map(frozenset, (assigned(*loop.body), first, after)))
        return live | head

    live_before(function.body, set())
    return found
