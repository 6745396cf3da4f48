"""What the commands' arguments have in common."""

from __future__ import annotations

import argparse
import math
import re
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import NoReturn

from tiga.storage.budgets import parse_budget
from tiga.storage.formats.gfg import Store

_SIZE = re.compile(r"\s*([0-9]{1,18}(?:\.[0-9]{1,9})?)\s*([KMGT])(i?B|i)?\s*", re.IGNORECASE)


class UsageError(Exception):
    """The command is wrong, whatever the data."""


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def add_memory(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--memory",
        type=_budget,
        metavar="SIZE",
        help="the RAM budget, such as 1GiB (default: a safe share of what this process may use)",
    )


def _budget(text: str) -> int:
    """As in GNU's tools, `1G` is 1 GiB, and `1GB` is 10^9 bytes."""
    if size := _SIZE.fullmatch(text):
        unit = 1000 if (size[3] or "").upper() == "B" else 1024
        return int(Fraction(size[1]) * unit ** ("KMGT".index(size[2].upper()) + 1))
    try:
        return parse_budget(text)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from None


def count(text: str) -> int:
    if not (text.isascii() and text.isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number of 0 or more")
    return int(text)


def number_up_to(most: float = math.inf) -> Callable[[str], float]:
    def number(text: str) -> float:
        if not (math.isfinite(value := float(text)) and 0 <= value <= most):
            span = "of 0 or more" if most == math.inf else f"from 0 to {most}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a finite number {span}")
        return value

    return number


def path_ending_in(*suffixes: str) -> Callable[[str], Path]:
    def parse(text: str) -> Path:
        if Path(text).suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{text!r} must end in {' or '.join(suffixes)}")
        return Path(text)

    return parse


def row_of(store: Store, text: str) -> int:
    """The row of the node whose id the user typed. `007` is not the integer id 7."""
    node: int | str = text
    is_integer = re.fullmatch("0|-?[1-9][0-9]{0,19}", text) is not None
    if is_integer and not (store.ids and store.ids.kind == "string"):
        node = int(text)
    if store.ids:
        return int(store.ids.rows_of([node])[0])
    nodes = max(store.num_src, store.num_dst)
    if not (isinstance(node, int) and 0 <= node < nodes):
        raise KeyError(f"{store.path} has no node {node!r}; its {nodes} nodes are numbered from 0")
    return node
