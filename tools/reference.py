"""Writes docs/reference.md from the docstrings. Run `make reference` after changing any."""

import dataclasses
import inspect
import re
import textwrap
from functools import cached_property
from pathlib import Path

import tiga as tg
from tiga import pyg

PAGE = Path(__file__).parents[1] / "docs" / "reference.md"
INTRODUCTION = """\
# API reference

Every public name, after `import tiga as tg`. `make reference` writes this page from the docstrings.
"""
# Without an underscore only because other layers of Tiga use them.
INTERNAL = re.compile(
    r"tg\.(Graph\.(__init__|relation|geometry|derived_edge_fields|provided_edge_fields)"
    r"|Graph\.expect_passes|CompiledVariant\.(__init__|for_caller)"
    r"|Tensor\.(__init__|node|of_formula)|.*ExecutionScope\.(?!memory_report|explain|__e).*|.*Reducer\.parts"
    r"|.*DistributedRuntime\.(team|recorded)|.*GraphPlacement\.(check_world|sharers)"
    r"|ProgramValue\.(__init__|node|of_formula)|compiler\.(Dim\.violation|TensorSpec\.check)"
    r"|distributed\.NeighborTransport\.__init__|language\.(Ptr|Tensor)\.(__init__|wrap|accept))"
)


class Shown(str):
    """A default, as a user would write it."""

    def __repr__(self):
        return re.sub(r"^tiga\.", "tg.", str(self))


def signature(function):
    """Without `self` and the annotations, whose names are mostly Tiga's own aliases."""
    parameters = [
        each.replace(
            annotation=each.empty,
            default=each.default if each.default is each.empty else Shown(repr(each.default)),
        )
        for each in inspect.signature(function).parameters.values()
        if each.name != "self"
    ]
    return str(inspect.Signature(parameters))


def docstring(value):
    text = value.__doc__ or ""
    is_automatic = inspect.isclass(value) and text.startswith(f"{value.__name__}(")
    return "" if is_automatic else inspect.cleandoc(text)


def members(name, kind):
    """The methods and properties that a class does not share with a public base."""
    bases = [base for base in kind.__mro__[1:] if base.__name__ in tg.__all__]
    shared = {member for base in bases for member in dir(base)}
    own = (base for base in reversed(kind.__mro__) if base.__module__.startswith("tiga."))
    for member, value in {k: v for base in own for k, v in vars(base).items()}.items():
        is_public = member == "__call__" or not member.startswith("_")
        if not is_public or member in shared or INTERNAL.fullmatch(f"{name}.{member}"):
            continue
        if isinstance(value, property | cached_property):
            yield member, docstring(value)
        elif inspect.isroutine(method := getattr(kind, member)):
            yield member + signature(method), docstring(method)


def class_entry(name, kind):
    is_opaque = INTERNAL.fullmatch(f"{name}.__init__") or not is_constructed(kind)
    yield f"### `{name}{'' if is_opaque else signature(kind)}`"
    yield docstring(kind)
    found = list(members(name, kind))
    yield "\n".join(
        f"- `{member}`: {textwrap.indent(text, '  ').lstrip()}" for member, text in found if text
    )
    if plain := ", ".join(f"`{member}`" for member, text in found if not text):
        yield f"Also {plain}."


def is_constructed(kind):
    is_record = dataclasses.is_dataclass(kind) or issubclass(kind, tuple)
    return is_record or inspect.isfunction(kind.__init__)


def section(name, module, seen):
    named = {f"{name}.{each}": getattr(module, each) for each in module.__all__}
    yield f"## `{name}`"
    yield docstring(module).partition("\n\n")[0]
    modules = {path: value for path, value in named.items() if inspect.ismodule(value)}
    entries = {path: value for path, value in named.items() if is_defined(value)}
    if constants := [f"`{path}`" for path in named if path not in modules | entries]:
        yield f"Constants: {', '.join(constants)}."
    firsts = {path: seen.setdefault(value, path) for path, value in entries.items()}
    yield "\n".join(f"- `{path}` is `{first}`." for path, first in firsts.items() if path != first)
    for path, value in entries.items():
        if firsts[path] != path:
            continue
        if inspect.isclass(value):
            yield from class_entry(path, value)
        else:
            yield f"### `{path}{signature(value)}`"
            yield docstring(value)
    for path, value in modules.items():
        yield from section(path, value, seen)


def is_defined(value):
    return inspect.isclass(value) or inspect.isroutine(value)


def page():
    sections = [*section("tg", tg, {}), *section("tiga.pyg", pyg, {})]
    return "\n\n".join(filter(None, [INTRODUCTION.strip(), *sections])) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), "utf-8")
