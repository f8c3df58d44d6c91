"""The docs' commands and snippets run as they are written."""

import os
import re
import shlex
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

import fednode
from fednode import errors

ROOT = Path(__file__).parent.parent
BLOCK = re.compile(r"([^\n]*(?:\n[^\n`]+)*)\n\n```(\w+)\n(.*?)```", re.DOTALL)
ENVIRONMENT = {**os.environ, "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}


def follow(text, folder):
    """Does what a reader would, and returns what the last command printed."""
    printed = ""
    with ExitStack() as served:
        for before, language, code in BLOCK.findall(text):
            if named := re.search(r"Save this as `(\S+)`", before):
                (folder / named[1]).write_text(code)
            elif language == "python":
                subprocess.run([sys.executable, "-c", code], cwd=folder, check=True)
            elif language == "sh":
                for line in code.splitlines():
                    printed = run_line(line, folder, served)
    return printed


def run_line(line, folder, served):
    options = {"cwd": folder, "env": ENVIRONMENT, "text": True, "stdout": subprocess.PIPE}
    if not line.endswith("&"):
        return subprocess.run(["sh", "-c", line], check=True, **options).stdout
    process = served.enter_context(subprocess.Popen(shlex.split(line[:-1]), **options))
    served.callback(process.terminate)
    assert process.stdout.readline().startswith("ready")
    return ""


def test_the_guide_ends_in_a_verified_bundle(tmp_path):
    assert follow((ROOT / "docs/guide.md").read_text(), tmp_path).startswith("Erased")
    report = fednode.verify(tmp_path / "decision.fedproof", trust=tmp_path / "federation.txt")
    assert report.verdict == "verified"


def test_the_readme_example_ends_in_a_verified_bundle(tmp_path):
    example = (
        (ROOT / "README.md").read_text().partition("## In your agent")[2].partition("\n## ")[0]
    )
    assert follow(example, tmp_path).startswith("verified")


def test_every_error_code_is_documented():
    page = (ROOT / "docs/errors.md").read_text()
    pending, codes = [fednode.Refused, *errors.FednodeError.__subclasses__()], set()
    while pending:
        kind = pending.pop()
        codes.add(kind.code)
        pending += kind.__subclasses__()
    assert {code for code in codes if f"`{code}`" not in page} == set()


@pytest.mark.parametrize(
    "page", [ROOT / "README.md", *ROOT.glob("docs/**/*.md")], ids=lambda p: p.name
)
def test_links_lead_to_files(page):
    links = re.findall(r"\]\((?!https?:)([^)#]+)", page.read_text())
    assert [link for link in links if not (page.parent / link).exists()] == []
