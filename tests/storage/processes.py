"""Running a piece of a test in another process."""

import os
import signal
import subprocess
import sys
import textwrap
import traceback
import warnings
from pathlib import Path


def in_fork(action):
    """The exit code of a forked child that runs `action`: 0, 1 if it raised, or minus a signal."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # about forking beside threads
        child = os.fork()
    if child == 0:
        try:
            signal.alarm(60)  # a child that hangs fails the test
            action()
            os._exit(0)
        except BaseException:
            traceback.print_exc()
        finally:
            os._exit(1)
    return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def python_output(source, *arguments):
    command = [sys.executable, "-c", textwrap.dedent(source), *map(str, arguments)]
    root = Path(__file__).parents[2]
    return subprocess.run(command, cwd=root, check=True, stdout=subprocess.PIPE, text=True).stdout
