"""Runs the examples of the README and the manual, each page in order in a folder of its own.

Blocks of `python` and `sh` run, and so do the `$ ` lines of `console`. `text` is output or syntax.
Any other block must begin with a comment that says `not run in the tests: WHY`.
"""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).parents[1]
# test_extending.py and test_guides.py run these pages, and check what they give.
CHECKED_ELSEWHERE = ("extending.md", "guide-mri.md", "guide-polsar.md")
PAGES = [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]
PAGES = [page for page in PAGES if page.name not in CHECKED_ELSEWHERE]
MARK = re.compile(r"(#|//) not run in the tests: \S")
# Whoever runs this has already installed the package and started the tests.
PRELUDE = "set -euo pipefail; pip() { :; }; pytest() { :; }\n"
PRELUDE += 'python3() { command python3 "$@" --without-pip; }\n'  # which only makes a venv


def examples(text):
    """The line, language and code of each block that is to run."""
    for block in re.finditer(r"^```(\w*)\n(.*?)^```$", text, re.DOTALL | re.MULTILINE):
        language, code = block.groups()
        if language != "text" and not MARK.match(code):
            yield 1 + text.count("\n", 0, block.start()), language, code


def run_examples(text, name):
    names = {"__name__": "__main__"}
    for line, language, code in examples(text):
        if language == "python":
            exec(compile("\n" * line + code, name, "exec"), names)
            continue
        if language == "console":
            code = "\n".join(re.findall(r"^\$ ((?:.*\\\n)*.*)", code, re.MULTILINE))
        assert language in ("sh", "console") and code, (
            f"{name}:{line}: make this block python, sh, console or text, or mark it as not run"
        )
        done = subprocess.run(["bash", "-c", PRELUDE + code], capture_output=True, text=True)
        assert done.returncode == 0, f"{name}:{line}\n{done.stdout}{done.stderr}"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    shutil.copytree(CHECKOUT / "models", tmp_path / "models")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("MPLBACKEND", "Agg")


@pytest.mark.parametrize(
    "page",
    [page for page in PAGES if any(examples(page.read_text(encoding="utf-8")))],
    ids=lambda page: page.name,
)
def test_the_examples_run(page):
    run_examples(page.read_text(encoding="utf-8"), str(page))


@pytest.mark.parametrize(
    "block",
    ["python\nassert False", "sh\nfalse\ntrue", "console\n$ true \\\n && false", "\ntrue", "js\n1"],
)
def test_a_broken_or_unmarked_example_fails(block):
    with pytest.raises(AssertionError):
        run_examples(f"```{block}\n```\n", "page")
