"""Printing. What others wrote stays text: it cannot move the cursor or add a line."""

from __future__ import annotations

import json
import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, NoReturn, TextIO

from fednode.printable import printable
from fednode.report.wording import count as count
from fednode.report.wording import in_utc

if TYPE_CHECKING:
    from fednode.errors import FednodeError
    from fednode.graph.node import Node
    from fednode.proof.report import Finding, Report


EXIT_INVALID = 1
EXIT_FAILED = 2
EXIT_INSUFFICIENT = 3

_MOST_NODES_NAMED = 3


def say(line: str = "", *, file: TextIO | None = None) -> None:
    stream = file or sys.stdout
    print(
        printable(line).encode(stream.encoding, "backslashreplace").decode(stream.encoding),
        file=stream,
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


def node_line(node: Node) -> str:
    core = node.header.core
    status = node.outcome["status"] if node.outcome else node.record.get("status", "")
    detail = ", ".join(failure.rule for failure in core.refusal.failures) or status
    return f"{node.ref}  {node.kind:<10}  {node.lineage}  {node.name}" + (
        f"  [{detail}]" if detail else ""
    )


def report_lines(report: Report) -> list[str]:
    lines = [_first_line(report)]
    lines += (line for one in report.findings for line in _finding_lines("finding", one))
    for head in report.anchors:
        signers = ", ".join(sorted(head.cosigned)) or "nobody"
        lines.append(f"  anchor: {head.origin} at size {head.size:,}, cosigned by {signers}")
    for stamp in report.timestamps:
        time = in_utc(stamp.time)
        lines.append(f"  timestamp: {stamp.origin} at size {stamp.size:,} existed by {time}")
    lines += _run_lines(report)
    lines += _governance_lines(report)
    if report.unread_timestamp:
        lines.append("  timestamp: there is one, which --timestamp-root would check")
    for partition, policies in report.policies.items():
        if len(policies) > 1:
            lines.append(
                f"  policies: {len(policies):,} judged the steps of {partition}. "
                "Compare them with `fednode policy log --bundle`"
            )
    if report.allowed:
        lines.append(f"  allowed by you: {', '.join(report.allowed)}")
    lines += (line for one in report.not_checked for line in _finding_lines("not checked", one))
    return lines


def _first_line(report: Report) -> str:
    if report.convicted:
        return f"{report.verdict}: the fork proof holds, and convicts {report.convicted}"
    as_of = f", as of {in_utc(report.as_of)}" if report and report.as_of else ""
    if not report.nodes:
        return f"{report.verdict}{as_of}"
    rerun = f"{report.rechecked:,} of {count(report.decisions, 'decision')} re-run"
    return f"{report.verdict}: {count(len(report.nodes), 'node')}, {rerun}{as_of}"


def _finding_lines(title: str, finding: Finding) -> Iterator[str]:
    yield f"  {title} [{finding.code}]: {finding.message}"
    refs = finding.refs or [finding.ref] * bool(finding.ref)
    yield from (f"    {ref}" for ref in refs[:_MOST_NODES_NAMED])
    if (rest := len(refs) - _MOST_NODES_NAMED) > 0:
        yield f"    and {count(rest, 'more node')}, which --json lists"


def _run_lines(report: Report) -> Iterator[str]:
    from fednode.graph.names import is_reserved
    from fednode.proof.completeness import under

    whole, listed = set(report.runs), sorted(report.listed)
    for lineage in report.runs:
        if lineage in report.closed:
            state = f", closed with the outcome {report.closed[lineage]}"
        elif lineage in report.last_outcomes:
            state = f", still open; its last outcome is {report.last_outcomes[lineage]}"
        else:
            state = "" if is_reserved(lineage) else ", still open, with no outcome"
        yield f"  whole run: {lineage} ({count(report.listed[lineage].count, 'node')}){state}"
    for top in report.listed_under:
        found = under(listed, top)
        if found and (found != [top] or top not in whole):
            yield f"  whole list: {count(len(found), 'run')} at or under {top}"
    for lineage in listed:
        if lineage not in whole:
            yield f"  listed run: {lineage} ({count(report.listed[lineage].count, 'node')})"
    for lineage in sorted(set(report.absent) - set(report.not_started)):
        yield f"  absent: nothing is at or under {lineage}"
    for lineage in report.not_started:
        yield f"  not started: the delegated run {lineage} has no node as of its census"


def _governance_lines(report: Report) -> Iterator[str]:
    nodes = {node.ref: node for node in report.nodes} if report.governed else {}
    for ref in report.governed:
        events = report.governance[ref]
        yield (
            f"  governance: {count(len(events), 'event')} behind {ref}, "
            "as its owner committed to at the time"
        )
        yield from (f"    {node_line(nodes[event])}" for event in events)


def conclude(report: Report, as_json: bool, **more: object) -> NoReturn:
    if as_json:
        emit({**report.to_json(), **more})
    else:
        for line in report_lines(report):
            say(line)
    sys.exit(report.exit_code)
