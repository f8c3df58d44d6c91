"""The sentences that explain a verdict, worded once for the terminal and the HTML page.

Every command loads this module and most have no use for the verifier, so that is imported on use.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, NamedTuple

from fednode.report.wording import count, in_utc

if TYPE_CHECKING:
    from fednode.proof.trusted_core.periods import Period
    from fednode.proof.verification_report import Finding, Report, RunningSum


class Remark(NamedTuple):
    label: str
    # Our own words, with a {} for each of `names`, which others wrote.
    words: str
    names: tuple[str, ...] = ()
    # The nodes that it goes on to list.
    refs: tuple[str, ...] = ()

    def text(self, mark: Callable[[str], str] = str) -> str:
        return self.words.format(*map(mark, self.names))


def rerun(report: Report) -> str:
    return f"{report.rechecked:,} of {count(report.decisions, 'decision')} re-run"


def is_damaged(report: Report) -> bool:
    return any(one.is_damage for one in report.findings)


def by_code(findings: Iterable[Finding]) -> dict[str, list[tuple[str, tuple[str, ...]]]]:
    """Each finding's words and nodes. Damage comes first, since it may explain the rest.

    Findings of one code share most of their sentences, so each says only what the first did not.
    """
    groups: dict[str, list[tuple[str, tuple[str, ...]]]] = {}
    said: dict[str, set[str]] = {}
    for finding in sorted(findings, key=lambda one: not one.is_damage):
        sentences = _sentences(finding.message)
        new = [one for one in sentences if one not in said.get(finding.code, ())]
        said.setdefault(finding.code, set(sentences))
        refs = finding.refs or ((finding.ref,) if finding.ref else ())
        groups.setdefault(finding.code, []).append((" ".join(new or sentences), refs))
    return groups


def first_sentence(message: str) -> str:
    return _sentences(message)[0]


def _sentences(message: str) -> list[str]:
    *first, last = message.split(". ")
    return [*(f"{one}." for one in first), last]


def notices(report: Report) -> Iterator[Remark]:
    """What qualifies the verdict."""
    if report.allowed:
        yield Remark("allowed by you", "{}", (", ".join(report.allowed),))
    for partition, policies in report.policies.items():
        if len(policies) > 1:
            words = f"{len(policies):,} judged the steps of {{}}. "
            advice = "Compare them with `fednode policy log --bundle`"
            yield Remark("policies", words + advice, (partition,))
    if report.unread_timestamp:
        yield Remark("timestamp", "there is one, which was not read. --timestamp-root checks it")


def established(report: Report) -> Iterator[Remark]:
    for head in report.anchors:
        signers = ", ".join(sorted(head.cosigned)) or "nobody"
        short = "" if head.has_quorum else f", where {head.quorum:,} must"
        words = f"{{}} at size {head.size:,}, cosigned by {{}}{short}"
        yield Remark("anchor", words, (head.origin, signers))
    for stamp in report.timestamps:
        words = f"{{}} at size {stamp.size:,} existed by {in_utc(stamp.time)}"
        yield Remark("timestamp", words, (stamp.origin,))
    yield from (_whole_run(report, lineage) for lineage in report.runs)
    yield from _coverage(report)
    yield from _proven_totals(report)
    for ref in report.governed:
        events = tuple(report.governance[ref])
        words = f"{count(len(events), 'event')} behind {{}}, as its owner committed to at the time"
        yield Remark("governance", words, (ref,), events)


def _proven_totals(report: Report) -> Iterator[Remark]:
    from fednode.graph.tallies import sum_text

    totals: dict[tuple[str, str], list[RunningSum]] = {}
    for one in report.totals:
        totals.setdefault((one.since, one.name), []).append(one)
    named: set[tuple[str, str]] = set()
    for sums in totals.values():
        is_restarted = (name := (sums[0].partition, sums[0].name)) in named
        named.add(name)
        proven = [(one.sum, one) for one in sums if one.proven and one.sum is not None]
        if not proven:
            continue
        value, largest = max(proven, key=lambda pair: pair[0])
        words = "{} of {} is proven"
        if len(sums) > 1:
            share = "all" if len(proven) == len(sums) else f"only {len(proven):,} of"
            words += f" in {share} {len(sums):,} sums shown. The largest of those"
        words += f": {sum_text(value)} from {count(largest.steps, 'step')}"
        if largest.per != "partition":
            words += f" of the {largest.per} {{}}"
        if largest.start:
            words += f" in the {largest.window} from {in_utc(largest.start)}"
        if is_restarted:
            words += ", after a policy started it again at zero"
        yield Remark("total", words, (largest.name, largest.partition, largest.holder))


def _whole_run(report: Report, lineage: str) -> Remark:
    from fednode.graph.names import is_reserved

    words = f"{{}} ({count(report.listed[lineage].count, 'node')})"
    status = report.closed.get(lineage, report.last_outcomes.get(lineage, ""))
    if lineage in report.closed:
        words += ", closed with the outcome {}"
    elif lineage in report.last_outcomes:
        words += ", still open; its last outcome is {}"
    elif not is_reserved(lineage):
        words += ", still open, with no outcome"
    return Remark("whole run", words, (lineage, status))


def _period(period: Period) -> Iterator[Remark]:
    start = "the start of its log" if period.start is None else in_utc(period.start)
    clock = "its witnesses' clocks" if period.witnessed else "its own clock, which nobody checked"
    words = (
        f"{{}} recorded nodes in exactly {count(len(period.runs), 'run')} under {{}} "
        f"from {start} to {in_utc(period.end)}, by {clock}"
    )
    yield Remark("period", words, (period.partition, period.lineage))
    for lineage, new in period.runs.items():
        yield Remark("active run", f"{{}} ({count(new, 'new node')})", (lineage,))


def _coverage(report: Report) -> Iterator[Remark]:
    from fednode.proof.trusted_core.completeness import under

    whole, every = set(report.runs), sorted(report.listed)
    listed = every
    for period in report.periods:
        yield from _period(period)
        # Its idle runs would only hide the others.
        listed = sorted(set(listed).difference(under(listed, period.lineage)))
    for top in report.listed_under:
        found = under(every, top)
        if under(listed, top) and (found != [top] or top not in whole):
            yield Remark("whole list", f"{count(len(found), 'run')} at or under {{}}", (top,))
    for lineage in listed:
        if lineage not in whole:
            words = f"{{}} ({count(report.listed[lineage].count, 'node')}), not shown whole"
            yield Remark("listed run", words, (lineage,))
    for lineage in sorted(set(report.absent) - set(report.not_started)):
        exactly = "" if lineage.islower() else ", spelt with exactly these capitals"
        when = in_utc(report.as_of) if report.as_of else "the bundle's census"
        words = f"as of {when}, nothing had been recorded at or under {{}}{exactly}"
        yield Remark("absent", words, (lineage,))
    for lineage in report.not_started:
        words = "the delegated run {} has no node as of its census"
        yield Remark("not started", words, (lineage,))
