"""Text for a terminal, which must not act on what a data file contains."""

from __future__ import annotations

import ast
import re
import shlex
import sys
from collections.abc import Callable
from typing import TextIO

_NAMES = r"[(\[](?:(?:'[^'\\]*'|\d+)(?:, )?)*[)\]]"
# The library's messages name its arguments; here the reader needs the flags.
_FLAGS: dict[str, str | Callable[[re.Match[str]], str]] = {
    r"\b(overwrite|undirected|bipartite|reverse|relabel|header)=True\b": r"--\1",
    r"\b(undirected|relabel|header)=False\b": r"--no-\1",
    rf"(?<= )(columns|edge_columns|missing)=({_NAMES})": lambda match: _listed(match[1], match[2]),
    r"(?<= )format='(\w+)'": r"--format \1",
    r"(?:--|(?<![\w'/]))(edge|node)_(columns|fields|id)\b(?![\w'.])": r"--\1-\2",
    r"(?<= )(columns|nodes|memory)=": r"--\1=",
    r"\bnum_nodes\b": "--num-nodes",
    r"\bweight_dtype\b": "--weight-dtype",
    r"\bRaise the budget\b": "Raise --memory",
    r"\bGive a budget of at least (\w+)": r"Give it --memory \1 or more",
}


def _listed(option: str, names: str) -> str:
    """From a tuple as Python prints it to the flag as a shell takes it."""
    typed = (f'"{each}"' if "," in str(each) else str(each) for each in ast.literal_eval(names))
    return f"--{option} {shlex.quote(','.join(typed))}"


def printable(value: object) -> str:
    """`value` as text, with control characters written as escapes."""
    if (text := str(value)).isprintable():
        return text
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def say(*cells: object, file: TextIO | None = None) -> None:
    """One line, with tabs between the cells."""
    file = file or sys.stdout
    line, encoding = "\t".join(map(printable, cells)), file.encoding or "utf-8"
    print(line.encode(encoding, "backslashreplace").decode(encoding), file=file)


def complain(program: str, level: str, message: object) -> None:
    say(f"{program}: {level}: {message}".replace("\n", " "), file=sys.stderr)


def explain(error: BaseException) -> str:
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    text = str(error.args[0] if isinstance(error, KeyError) and error.args else error)
    for argument, flag in _FLAGS.items():
        text = re.sub(argument, flag, text)
    return text or type(error).__name__
