"""A report, and a node, as lines for the terminal. The caller makes them printable."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import TYPE_CHECKING

from fednode.report.verdict_remarks import by_code, established, is_damaged, notices, rerun
from fednode.report.wording import count, in_utc

if TYPE_CHECKING:
    from fednode.graph.node import Node
    from fednode.proof.verification_report import Finding, Report

_MOST_NODES_NAMED = 3
_MOST_OF_A_CODE = 5


def node_line(node: Node) -> str:
    core = node.header.core
    status = node.outcome["status"] if node.outcome else node.record.get("status", "")
    detail = ", ".join(failure.rule for failure in core.refusal.failures) or status
    return f"{node.ref}  {kind_of(node):<10}  {node.lineage}  {node.name}" + (
        f"  [{detail}]" if detail else ""
    )


def kind_of(node: Node) -> str:
    """The mark comes before the name, which its author could pad to push a mark out of sight."""
    return f"observed {node.kind}" if node.observed else node.kind


def report_lines(report: Report, *, but: Collection[str] = ()) -> list[str]:
    """`but` has the labels of remarks, and the codes of what was not checked, to leave out."""
    lines = [_first_line(report), *_finding_lines("finding", report.findings)]
    nodes = {node.ref: node for node in report.nodes} if report.governed else {}
    for remark in (*notices(report), *established(report)):
        if remark.label in but:
            continue
        lines.append(f"  {remark.label}: {remark.text()}")
        lines += (f"    {node_line(nodes[ref])}" for ref in remark.refs)
    unchecked = [one for one in report.not_checked if one.code not in but]
    return [*lines, *_finding_lines("not checked", unchecked)]


def _first_line(report: Report) -> str:
    if report.convicted:
        return f"{report.verdict}: the fork proof holds, and convicts {report.convicted}"
    if is_damaged(report):
        return f"{report.verdict}: this file was damaged or altered"
    as_of = f", as of {in_utc(report.as_of)}" if report and report.as_of else ""
    if not report.nodes:
        return f"{report.verdict}{as_of}"
    return f"{report.verdict}: {count(len(report.nodes), 'node')}, {rerun(report)}{as_of}"


def _finding_lines(title: str, findings: list[Finding]) -> Iterator[str]:
    for code, group in by_code(findings).items():
        for number, (words, refs) in enumerate(group[:_MOST_OF_A_CODE]):
            yield f"    also [{code}]: {words}" if number else f"  {title} [{code}]: {words}"
            yield from (f"    {ref}" for ref in refs[:_MOST_NODES_NAMED])
            if (rest := len(refs) - _MOST_NODES_NAMED) > 0:
                yield f"    and {count(rest, 'more node')}, which --json lists"
        if (rest := len(group) - _MOST_OF_A_CODE) > 0:
            yield f"    and {rest:,} more of this kind, which --json lists"
