"""Every command has help with an example, and bash completes commands and options."""

import os
import pty
import re
import select
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from typer.testing import CliRunner

from fednode.cli.main import app
from tests.support.command_tree import PROGRAM, walk

COMMANDS = dict(walk())
PROMPT = "prompt> "


@pytest.mark.parametrize("path", COMMANDS, ids=lambda path: " ".join(("fednode", *path)))
def test_help_has_a_summary_and_an_example_that_parses(path):
    command = COMMANDS[path]
    shown = CliRunner().invoke(app, [*path, "--help"], catch_exceptions=False).stdout
    assert command.help
    assert not re.search(r"\{[A-Z]|\[\[[A-Z]|\.{4}|<(str|int|float|[pP]ath|list)", shown)
    assert [option.name for option in command.params if not option.help] == []
    for name, inner in getattr(command, "commands", {}).items():
        summary = re.split(r"(?<=\.)\s", inner.help)[0]
        assert "".join(f"{name} {summary}".split()) in "".join(shown.split())

    examples = [shlex.split(line) for line in re.findall("Example: fednode (.*)", shown)]
    assert examples
    for words in examples:
        assert tuple(words[: len(path)]) == path
        example = PROGRAM
        while hasattr(example, "commands"):
            example = example.commands[words.pop(0)]
        # Parsing refuses an unknown option or a missing one, and runs nothing.
        example.make_context("fednode", words)


def test_the_help_lists_every_command_under_a_heading_and_defines_the_terms():
    shown = CliRunner().invoke(app, ["--help"]).stdout
    assert "Commands:" not in shown
    for term in ("partition", "lineage", "anchor", "bundle"):
        assert re.search(rf"^    {term}  ", shown, re.MULTILINE)


@pytest.mark.parametrize(
    ("command", "arguments"), [("disclose", "TARGET..."), ("approve", "[REF]"), ("why", "REF")]
)
def test_usage_shows_which_arguments_repeat_or_are_optional(command, arguments):
    shown = CliRunner().invoke(app, [command, "--help"]).stdout
    assert f"{command} [OPTIONS] {arguments}\n" in shown
    assert f"Arguments:\n  {arguments}  " in shown


def test_starting_loads_no_heavy_library():
    code = "import sys, fednode.cli.main; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"grpc", "trio", "rich", "sqlite3", "google.protobuf"}.intersection(loaded)


def read_until(terminal, pattern):
    seen = ""
    while not (found := re.search(pattern, seen)):
        assert select.select([terminal], [], [], 60)[0], seen
        seen += os.read(terminal, 4096).decode()
    return found


def test_bash_completes_after_install_completion(tmp_path):
    (tmp_path / "decision.fedproof").touch()
    (tmp_path / ".bashrc").write_text(f"PS1='{PROMPT}'\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    options = {"cwd": tmp_path, "env": {"HOME": str(tmp_path), "PATH": path, "TERM": "dumb"}}
    # With `exit`, bash stays the parent, which is how the shell is detected.
    subprocess.run(["bash", "-c", "fednode --install-completion; exit"], check=True, **options)

    terminal, inner = pty.openpty()
    ends = {"stdin": inner, "stdout": inner, "stderr": inner}
    with subprocess.Popen(["bash", "-i"], start_new_session=True, **ends, **options) as shell:
        try:
            read_until(terminal, PROMPT)
            for typed, completed in (
                ("fednode fed\tj\t", "fednode federation join"),
                ("fednode verify dec\t--tr\t", "fednode verify decision.fedproof --trust"),
                ("fednode plan check --draw m\t", "fednode plan check --draw mermaid"),
            ):
                # Ctrl-A goes to the line's start, so the completed line is printed and not run.
                os.write(terminal, f"{typed}\x01echo $((6 * 7)) \n".encode())
                assert read_until(terminal, rf"42 (.*?)\r\n.*{PROMPT}")[1] == completed
        finally:
            shell.kill()
            os.close(inner)
            os.close(terminal)
