"""The manual's examples run, its links lead somewhere, and its API reference is current.

A page's blocks run in order, in one namespace and an empty folder. Of a `sh` block, only the
commands in `RUNNABLE` do. A block fenced as ```python title="sketch" is only compiled.
"""

import os
import re
import subprocess
import sys
import textwrap
import types
from pathlib import Path
from unittest import mock

import pytest

from tiga.compiler.ir import OPS
from tools import reference

ROOT = Path(__file__).parents[1]
DOCS = sorted(ROOT.glob("docs/*.md"))
PAGES = [*sorted(ROOT.glob("*.md")), *DOCS]
FENCED = re.compile(r"^ *```(\w*)(.*?)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
RUNNABLE = ("tiga ", "tiga-inspect ", "printf ")

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def run_commands(block):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    for line in block.replace("\\\n", " ").splitlines():
        if line.startswith(RUNNABLE):
            subprocess.run(line, shell=True, check=True, env=os.environ | {"PATH": path})


@each_page
@mock.patch.dict(OPS)  # CONTRIBUTING.md defines an operation
def test_the_examples_run(page, tmp_path, tmp_path_factory, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "manual", module := types.ModuleType("manual"))
    text, sources = page.read_text("utf-8"), tmp_path_factory.mktemp("blocks")
    for block in FENCED.finditer(text):
        language, options, body = block.groups()
        runs, line = "sketch" not in options, text.count("\n", 0, block.start(3))
        if language == "python":
            # In a file, for `tg.jit` to read; on the page's line numbers, for tracebacks.
            source = sources / f"{page.stem}-{line}.py"
            source.write_text("\n" * line + textwrap.dedent(body), "utf-8")
            code = compile(source.read_bytes(), source, "exec")
            if runs:
                for _ in range(2 if page.name == "README.md" else 1):  # a newcomer tries it again
                    exec(code, vars(module))
        elif language == "sh" and runs:
            run_commands(body)


def prose(page):
    return FENCED.sub("", page.read_text("utf-8"))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each).lower().replace(" ", "-") for each in headings}


def links(page):
    for link in re.findall(r"\]\((?!https?:)(.*?)\)", re.sub(r"`.*?`", "", prose(page))):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


@each_page
def test_the_links_lead_somewhere(page):
    for target, anchor in links(page):
        assert target.exists()
        assert not anchor or anchor in anchors(target)


def test_the_readme_lists_every_page():
    assert set(DOCS) - {target for target, _ in links(ROOT / "README.md")} == set()


def test_the_api_reference_is_current():
    assert reference.PAGE.read_text("utf-8") == reference.page(), "run `make reference`"


def test_every_public_function_and_class_has_a_docstring():
    assert re.findall(r"^### (.*)\n(?:\n(?:#|- |Also )|\Z)", reference.page(), re.MULTILINE) == []
