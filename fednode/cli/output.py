"""Printing. What others wrote stays text: it cannot move the cursor or add a line."""

from __future__ import annotations

import json
import sys
from typing import TYPE_CHECKING, NoReturn, TextIO

if TYPE_CHECKING:
    from fednode.errors import FednodeError
    from fednode.graph.node import Node
    from fednode.proof.report import Report


def plain(text: str) -> str:
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def say(line: str = "", *, file: TextIO | None = None) -> None:
    stream = file or sys.stdout
    print(
        plain(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding), file=stream
    )


def warn(line: str) -> None:
    say(line, file=sys.stderr)


def complain(error: FednodeError) -> None:
    warn(f"error[{error.code}]: {error}")
    warn(f"  try: {error.remedy}")


def emit(value: object) -> None:
    print(json.dumps(value))


def answer(as_json: bool, value: object, *lines: str) -> None:
    if as_json:
        emit(value)
    else:
        for line in lines:
            say(line)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def node_line(node: Node) -> str:
    core = node.header.core
    status = node.outcome["status"] if node.outcome else node.record.get("status", "")
    detail = ", ".join(failure.rule for failure in core.refusal.failures) or status
    return f"{node.ref}  {node.kind:<10}  {node.lineage}  {node.name}" + (
        f"  [{detail}]" if detail else ""
    )


def report_lines(report: Report) -> list[str]:
    shown = f": {count(len(report.nodes), 'node')}" if report.nodes else ""
    as_of = f", as of {report.as_of:%Y-%m-%d %H:%M:%S} UTC" if report.as_of else ""
    if report.convicted:
        shown = f": the fork proof holds, and convicts {report.convicted}"
    lines = [f"{report.verdict}{shown}{as_of}"]
    for head in report.anchors:
        signers = ", ".join(sorted(head.cosigned)) or "nobody"
        lines.append(f"  anchor: {head.origin} at size {head.size:,}, cosigned by {signers}")
    for stamp in report.timestamps:
        time = f"{stamp.time:%Y-%m-%d %H:%M:%S} UTC"
        lines.append(f"  timestamp: {stamp.origin} at size {stamp.size:,} existed by {time}")
    lines += (f"  whole run: {lineage}" for lineage in report.runs)
    if report.rechecked:
        lines.append(f"  re-ran {count(report.rechecked, 'decision')}, with the same result")
    for title, findings in (("finding", report.findings), ("not checked", report.not_checked)):
        for finding in findings:
            where = (
                f" ({finding.ref})" if finding.ref and finding.ref not in finding.message else ""
            )
            lines.append(f"  {title} [{finding.code}]: {finding.message}{where}")
    return lines


def conclude(report: Report, as_json: bool, **more: object) -> NoReturn:
    if as_json:
        emit({**report.to_json(), **more})
    else:
        for line in report_lines(report):
            say(line)
    sys.exit(report.exit_code)
