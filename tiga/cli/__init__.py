"""The command line. Exit status: 0 fine, 1 bad or damaged data, 2 bad usage."""

from __future__ import annotations

import os
import signal
import sys
import threading
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tiga import __version__
from tiga.cli import export_command, import_command, inspect_command, run_command
from tiga.cli.arguments import Parser, UsageError
from tiga.cli.terminal import complain, explain
from tiga.kernels.toolchain import CompilerError

_EXPECTED = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    OverflowError,
    MemoryError,
    ImportError,
    CompilerError,
)
_KILLED_BY = 128  # shells report death by a signal as this plus its number


def main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="tiga", description="Compute on graphs larger than memory.")
    parser.add_argument("--version", action="version", version=f"tiga {__version__}")
    commands = parser.add_subparsers(required=True, metavar="{import,run,export,inspect}")
    for name, command in (
        ("import", import_command),
        ("run", run_command),
        ("export", export_command),
        ("inspect", inspect_command),
    ):
        command.configure(commands.add_parser(name, help=command.HELP, description=command.HELP))
    return _execute(parser, argv)


def inspect_main(argv: Sequence[str] | None = None) -> int:
    parser = Parser(prog="tiga-inspect", description=inspect_command.HELP)
    inspect_command.configure(parser)
    return _execute(parser, argv)


def _execute(parser: Parser, argv: Sequence[str] | None) -> int:
    try:
        with _unwinding_on_sigterm(), warnings.catch_warnings():
            warnings.showwarning = lambda text, *_, **__: complain(parser.prog, "warning", text)
            arguments = parser.parse_args(argv)
            arguments.command(arguments)
            sys.stdout.flush()
    except UsageError as error:
        complain(parser.prog, "error", error)
        return 2
    except KeyboardInterrupt:
        complain(parser.prog, "error", "interrupted")
        return _KILLED_BY + signal.SIGINT
    except BrokenPipeError:  # as in `| head`; Python would complain again while it exits
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _KILLED_BY + signal.SIGPIPE
    except _EXPECTED as error:
        complain(parser.prog, "error", explain(error))
        return 1
    return 0


@contextmanager
def _unwinding_on_sigterm() -> Iterator[None]:
    """So that stopping a container removes the partial files, as Ctrl-C does."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(_KILLED_BY + number))
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous)
