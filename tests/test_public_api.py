"""No name, parameter, default or flag in `public_api.txt` goes away or changes by accident.

A break that users gain by needs its upgrade step in `CHANGELOG.md`; then delete its record.
Additions pass as they are. To record them, run `python -m tests.test_public_api`.
"""

import argparse
import inspect
import re
from pathlib import Path

import pytest

import tiga as tg
from tiga import pyg
from tiga.cli import export_command, import_command, inspect_command, run_command
from tools.reference import INTERNAL

RECORD = Path(__file__).with_name("public_api.txt")
SEPARATOR = " | "
OPERATORS = "add sub mul truediv pow matmul neg lt le gt ge and or invert getitem len"
SPECIAL = {f"__{name}__" for name in f"init call enter exit {OPERATORS}".split()}


def parameters(function):
    """Each as `name` or `name=default`, after its position if it has one."""
    for position, each in enumerate(inspect.signature(function).parameters.values()):
        if each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD):
            yield "*" if each.kind is each.VAR_POSITIONAL else "**"
        elif each.name != "self":
            place = "" if each.kind is each.KEYWORD_ONLY else f"{position}:"
            default = "" if each.default is each.empty else f"={each.default!r}"
            yield place + each.name + re.sub(r" at 0x\w+", "", default)


def names(name, value):
    if INTERNAL.fullmatch(name):
        return
    is_ours = inspect.isfunction(value) or inspect.ismethod(value)
    if is_ours or not name.endswith("__"):
        yield name, list(parameters(value)) if is_ours else []
    if inspect.ismodule(value):
        members = value.__all__
    elif inspect.isclass(value):
        members = [each for each in dir(value) if each[0] != "_" or each in SPECIAL]
    else:
        members = []
    for member in members:
        yield from names(f"{name}.{member}", getattr(value, member))


def flags(name, command):
    command.configure(parser := argparse.ArgumentParser(add_help=False))
    yield name, [f"{at}:{each.dest}" for at, each in enumerate(parser._get_positional_actions())]
    for action in parser._actions:
        for flag in action.option_strings or [action.dest]:
            facts = [f"default={action.default!r}", f"values={action.nargs}"]
            facts += [f"choice={each}" for each in action.choices or ()]
            yield f"{name} {flag}", facts + ["required"] * action.required


def surface():
    commands = {"import": import_command, "run": run_command, "inspect": inspect_command}
    commands["export"] = export_command
    found = dict(names("tg", tg)) | dict(names("tiga.pyg", pyg))
    for name, command in commands.items():
        found |= flags(f"tiga {name}", command)
    return found


def is_compatible(old, new):
    kept = all(each in new or any(n.startswith(f"{each}=") for n in new) for each in old)
    return kept and all("=" in each or each[0] == "*" for each in new if each not in old)


def breaks(now):
    lines = (line.split(SEPARATOR) for line in RECORD.read_text().splitlines())
    return [
        f"{name} was {old}, and is {now.get(name, 'gone')}"
        for name, *old in lines
        if name not in now or not is_compatible(old, now[name])
    ]


def test_nothing_that_was_promised_is_broken():
    assert breaks(surface()) == []


@pytest.mark.parametrize(
    ("function", "compatible"),
    [
        (lambda a, b=1, c=2, *, d=3: None, True),
        (lambda a=0, b=1: None, True),
        (lambda a, b=2: None, False),
        (lambda a, *, b=1: None, False),
        (lambda a, c=0, b=1: None, False),
        (lambda z, b=1: None, False),
        (lambda a, b=1, *, c: None, False),
    ],
)
def test_what_counts_as_a_break(function, compatible):
    old = list(parameters(lambda a, b=1: None))
    assert is_compatible(old, list(parameters(function))) == compatible


if __name__ == "__main__":
    if broken := breaks(now := surface()):
        advice = f"If users gain, tell them in CHANGELOG.md, and delete those lines of {RECORD}"
        raise SystemExit("\n".join([*broken, advice]))
    RECORD.write_text("".join(SEPARATOR.join([name, *now[name]]) + "\n" for name in sorted(now)))
