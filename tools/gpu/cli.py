"""Runs the tests on the GPU, then the benchmarks, each in processes of their own, by a deadline."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from gpu import records
from gpu.report import Report
from tiga.storage.device.accelerator import usable_device

ROOT = Path(__file__).resolve().parents[2]
TESTS = ("tests/kernels/triton/test_*.py", "tests/device/test_*.py")
REHEARSED_TESTS = ("tests/storage/test_budgets.py",)  # quick, since it imports no Torch
TESTS_SHARE = 0.65  # of the time
MOST_SHARDS = 12  # most of a test's time goes to compiling, on one CPU


def main(argv=None):
    parser = argparse.ArgumentParser(prog="tools/gpu_check", description=__doc__)
    parser.add_argument("--out", type=Path, default="gpu-report.md", help="default: %(default)s")
    parser.add_argument("--minutes", type=float, default=9, help="the time limit; default: 9")
    parser.add_argument("--only", choices=("tests", "benchmarks"), help="leave out the other part")
    parser.add_argument("--folder", type=Path, help="where 4 GiB of temporary files may go")
    parser.add_argument(
        "--rehearse", action="store_true", help="try this command on the CPU, at a tiny size"
    )
    options = parser.parse_args(argv)
    try:
        usable_device("cpu" if options.rehearse else "cuda")
        options.out.open("a").close()
        scratch = tempfile.TemporaryDirectory(prefix="tiga-gpu-", dir=options.folder)
    except (RuntimeError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    report, started, seconds = Report(options.rehearse), time.monotonic(), 60 * options.minutes
    with scratch as folder:
        if options.only != "benchmarks":
            deadline = started + seconds * (1 if options.only else TESTS_SHARE)
            _run("tests", _test_commands(options.rehearse), Path(folder), deadline, report)
        if options.only != "tests":
            command = ["-m", "gpu.timings", folder, "cpu" if options.rehearse else "cuda"]
            _run("benchmarks", [(command, {})], Path(folder), started + seconds, report)
    text = report.text(time.monotonic() - started)
    options.out.write_text(text)
    print(text, f"Written to {options.out}", sep="\n")
    return 0 if report.is_clean else 1


def _test_commands(rehearse):
    patterns = REHEARSED_TESTS if rehearse else TESTS
    files = sorted(str(path) for pattern in patterns for path in ROOT.glob(pattern))
    command = ["-m", "pytest", "-q", "--tb=short", "-p", "gpu.shards", "-p", "no:cacheprovider"]
    count = 1 if rehearse else min(len(os.sched_getaffinity(0)), MOST_SHARDS)
    settings = {
        "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1",
        "TIGA_TEST_DEVICE": "" if rehearse else "cuda",
    }
    return [
        ([*command, *files], settings | {"TIGA_CHECK_SHARD": f"{index}/{count}"})
        for index in range(count)
    ]


def _run(part, commands, folder, deadline, report):
    print(f"Running the {part} ...", file=sys.stderr, flush=True)
    paths = [str(ROOT), str(ROOT / "tools"), *filter(None, [os.environ.get("PYTHONPATH")])]
    common = os.environ | {"PYTHONPATH": os.pathsep.join(paths)}
    for name in ("TRITON_INTERPRET", "TIGA_TENSOR_BACKEND"):
        common.pop(name, None)
    children = []
    try:
        for index, (command, settings) in enumerate(commands):
            notes, log = (folder / f"{part}-{index}.{suffix}" for suffix in ("json", "log"))
            notes.touch()
            environment = common | settings | {"TIGA_CHECK_RECORDS": str(notes)}
            with log.open("w") as output:
                child = subprocess.Popen(
                    [sys.executable, *command],
                    cwd=ROOT,
                    env=environment,
                    stdout=output,
                    stderr=subprocess.STDOUT,
                )
            children.append((child, notes, log))
        for child, notes, log in children:
            try:
                status = child.wait(max(deadline - time.monotonic(), 0))
                ending = status and f"ended with status {status}"
            except subprocess.TimeoutExpired:
                child.kill()
                ending = "ran out of time"
            told_why = report.add(records.read(notes))
            if ending and (child.returncode != 1 or not told_why):
                report.problems[f"A process of the {part} {ending}"] = log.read_text()
    finally:
        for child, _, _ in children:
            child.kill()
            child.wait()
