"""What `fednode audit` says of the bundle, and of each step that it flags."""

from __future__ import annotations

from collections.abc import Iterator

from fednode.graph.tallies import sum_text
from fednode.graph.times import format_time
from fednode.proof.rerun.audit import FlaggedStep
from fednode.proof.verification_report import Report
from fednode.report.graph_view import quoted, short_value
from fednode.report.terminal_lines import report_lines


def audited_report_lines(report: Report) -> list[str]:
    """The audit's summary counts the whole runs, and the audit judges the observed steps."""
    lines = report_lines(report, but=("whole run", "observed"))
    if any(one.code == "observed" for one in report.not_checked):
        lines.append("  not checked [observed]: Some nodes were imported, and passed no gate.")
    return lines


def step_facts(step: FlaggedStep) -> Iterator[str]:
    if step.began:
        yield f"began at {format_time(step.began)}"
    if step.node.observed and "input" in (fields := step.node.to_json()["fields"]):
        yield f"input = {short_value(fields['input'])}"
    for name, sum in step.sums.items():
        yield f"total {quoted(name)} stands at {sum_text(sum)}"
