"""Printing. What others wrote stays text: it cannot move the cursor or add a line."""

from __future__ import annotations

import json
import sys
from contextlib import suppress
from typing import TYPE_CHECKING, NoReturn, TextIO

from fednode.report.terminal_lines import kind_of as kind_of
from fednode.report.terminal_lines import node_line as node_line
from fednode.report.terminal_lines import report_lines as report_lines
from fednode.report.wording import count as count
from fednode.text import printable

if TYPE_CHECKING:
    from pathlib import Path

    from fednode.errors import FednodeError
    from fednode.graph.node import Node
    from fednode.proof.verification_report import Report


EXIT_INVALID = 1
EXIT_FAILED = 2
EXIT_INSUFFICIENT = 3


def say(line: str = "", *, file: TextIO | None = None) -> None:
    stream = file or sys.stdout
    print(
        printable(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding),
        file=stream,
    )


def warn(line: str) -> None:
    say(line, file=sys.stderr)


def warn_if_git_would_add(secret: Path) -> None:
    import subprocess

    file = secret.resolve()
    # A repository's settings could name a program to run as its monitor.
    ask = ["git", "-c", "core.fsmonitor=false", "check-ignore", "--quiet", f"./{file.name}"]
    with suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(ask, cwd=file.parent, capture_output=True, timeout=10, check=False)
        # It is 0 for a file that is ignored, and 128 outside a work tree.
        if done.returncode == 1:
            warn(f"warning: {secret} is secret, and git would add it. List it in .gitignore.")


def complain(error: FednodeError) -> None:
    warn(f"error[{error.code}]: {error}")
    warn(f"  try: {error.remedy}")


def emit(value: object) -> None:
    print(json.dumps(value))


def emit_node(node: Node, **more: object) -> None:
    """The row that the JSON API gives."""
    from fednode.graph.fields.exact_json import ascii_json, exact_row

    print(ascii_json(exact_row(node) | more))


def answer(as_json: bool, value: object, *lines: str) -> None:
    if as_json:
        emit(value)
    else:
        for line in lines:
            say(line)


def conclude(report: Report, as_json: bool, **more: object) -> NoReturn:
    if as_json:
        emit({**report.to_json(), **more})
    else:
        for line in report_lines(report):
            say(line)
    sys.exit(report.exit_code)
