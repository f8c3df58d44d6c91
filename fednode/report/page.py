"""The auditor's page: one HTML file that needs nothing else, and can ask for nothing else.

Invariant: what others wrote passes through `printable`, and then reaches the page only escaped or
as JSON that the script sets as text. Under `invalid` or `untrusted` the page holds no node.
"""

from __future__ import annotations

import base64
import hashlib
import html
import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import UTC, datetime
from importlib.resources import files
from string import Template
from typing import Any

from fednode.graph import kinds
from fednode.graph.names import is_reserved
from fednode.graph.nesting import enclosing_span
from fednode.graph.node import Node
from fednode.graph.shape import MAX_TIME
from fednode.graph.times import SECOND
from fednode.printable import printable
from fednode.proof.completeness import under
from fednode.proof.report import INSUFFICIENT, INVALID, UNTRUSTED, VERIFIED, Finding, Report
from fednode.report.layout import lay_out
from fednode.report.view import row_of
from fednode.report.wording import count, in_utc
from fednode.trust.heads import VerifiedHead

FIELD_CHARACTERS = 20_000
# Once the page holds this much of fields, each later one is cut to a short excerpt.
PAGE_CHARACTERS = 8_000_000
EXCERPT_CHARACTERS = 200
_OPEN_LIST = 12

# Pairs of one of `verify`'s options and its target.
Expectations = Sequence[tuple[str, str]]
_REQUIRED = {
    "--expect": "every node in or behind",
    "--expect-runs": "the list of runs under",
    "--expect-absent": "the absence of",
    "--expect-governance": "the governance behind",
}

_VERDICTS = {
    VERIFIED: ("✓", "Every node shown is in its owner's signed log, unaltered."),
    INSUFFICIENT: (
        "!",
        ("The bundle does not prove what is required. Do not take it as a pass."),
    ),
    INVALID: ("✕", "The bundle fails a check. Nothing in it is proven, so nothing is drawn."),
    UNTRUSTED: (
        "?",
        (
            "The pinned manifest does not vouch for this bundle. "
            "Nothing in it is proven, so nothing is drawn."
        ),
    ),
}


def render(
    report: Report, *, command: str, expect: Expectations = (), digests: Mapping[str, str]
) -> bytes:
    """`command` repeats the verification, and `expect` says what that required.

    `digests` maps the names of its files to their SHA-256.
    """
    drawn = report.verdict in (VERIFIED, INSUFFICIENT)
    data = _data(report) if drawn and report.nodes else None
    style, script = _asset("page.css"), _asset("page.js")
    mark, meaning = _VERDICTS[report.verdict]
    if report.convicted:
        meaning = f"The fork proof holds: {report.convicted} signed two histories that conflict."
    page = Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_csp_hash(style),
        script_hash=_csp_hash(script),
        verdict=report.verdict,
        title=report.verdict.capitalize(),
        mark=mark,
        meaning=_text(meaning),
        as_of=_as_of(report) if drawn else "",
        findings=_section("Why", map(_finding, report.findings), "why"),
        summary=_not_checked(report, expect) + _established(report, expect) if drawn else "",
        graph=_asset("graph.html") if data else "",
        command=_text(command),
        digests="".join(
            f"<li><code>{_text(digest)}</code> {_name(name)}</li>"
            for name, digest in digests.items()
        ),
        data=json.dumps(data, separators=(",", ":")).replace("<", "\\u003c"),
    )
    return page.encode()


def _asset(name: str) -> str:
    return (files("fednode.report") / "assets" / name).read_text(encoding="utf-8")


def _csp_hash(source: str) -> str:
    return "sha256-" + base64.b64encode(hashlib.sha256(source.encode()).digest()).decode()


def _text(text: str) -> str:
    return html.escape(printable(text))


def _name(text: str) -> str:
    return f"<bdi class=name>{_text(text)}</bdi>"


def _as_of(report: Report) -> str:
    if report.as_of is None:
        return "No witness dates this bundle, so it is not known when it was true."
    return f"True as of <b>{in_utc(report.as_of)}</b>. It says nothing of what came later."


def _section(title: str, items: Iterable[str], name: str) -> str:
    lines = [f"<li>{item}</li>" for item in items]
    if not lines:
        return ""
    first, rest = "".join(lines[:_OPEN_LIST]), lines[_OPEN_LIST:]
    more = f"<details><summary>{len(rest):,} more</summary><ul>{''.join(rest)}</ul></details>"
    return f"<section id={name}><h2>{title}</h2><ul>{first}</ul>{more if rest else ''}</section>"


def _link(ref: str) -> str:
    return f'<code data-ref="{_text(ref)}">{_text(ref)}</code>'


def _finding(finding: Finding) -> str:
    where = f" {_link(finding.ref)}" if finding.ref else ""
    return f"<bdi>{_text(finding.message)}</bdi>{where} <small>{_text(finding.code)}</small>"


def _not_checked(report: Report, expect: Expectations) -> str:
    items = []
    if not expect:
        items.append("Nothing was required, so the bundle's maker chose what it shows.")
    if report.nodes and all(map(is_reserved, report.runs)):
        items.append("No run is shown whole. Other steps and refusals may exist.")
    items += map(_finding, report.not_checked)
    if any(map(enclosing_span, report.nodes)):
        items.append("Where a span's input came from. Dotted lines show nesting, not data flow.")
    items.append("Whether an agent told the truth, or acted without going through the gate.")
    return _section("Not checked", items, "not-checked")


def _established(report: Report, expect: Expectations) -> str:
    items: list[str] = []
    if report.verdict == VERIFIED:
        items += (
            f"<b>Required, and proven:</b> {_REQUIRED[option]} {_link(target)}."
            for option, target in expect
        )
    if report.rechecked:
        items.append(f"<b>{count(report.rechecked, 'decision')}</b> re-run, with the same result.")
    for head in report.anchors:
        signers = ", ".join(map(_name, sorted(head.cosigned))) or "nobody"
        short = "" if head.has_quorum else f" <b>Short of its quorum of {head.quorum}.</b>"
        items.append(f"{_name(head.origin)} at size {head.size:,}, cosigned by {signers}.{short}")
    items += (
        f"{_name(stamp.origin)} at size {stamp.size:,} existed by {in_utc(stamp.time)}."
        for stamp in report.timestamps
    )
    return _section("Checked", [*items, *_coverage(report), *_runs(report)], "checked")


def _coverage(report: Report) -> Iterator[str]:
    for ref in report.governed:
        events = report.governance[ref]
        yield (
            f"<b>Governance:</b> {count(len(events), 'event')} behind {_link(ref)}, as its owner "
            f"committed to at the time{': ' if events else ''}{', '.join(map(_link, events))}."
        )
    not_started, listed = set(report.not_started), sorted(report.listed)
    for lineage in report.absent:
        if lineage not in not_started:
            yield f"<b>Absent:</b> nothing is at or under {_name(lineage)}."
    for lineage in report.not_started:
        yield f"<b>Not started:</b> the delegated run {_name(lineage)} has no node."
    for top in report.listed_under:
        found = under(listed, top)
        if found and (found != [top] or top not in report.runs):
            yield f"<b>Whole list:</b> {count(len(found), 'run')} at or under {_name(top)}."


def _runs(report: Report) -> Iterator[str]:
    whole = set(report.runs)
    for lineage in report.runs:
        if lineage in report.closed:
            state = f", closed with the outcome {_name(report.closed[lineage])}"
        elif lineage in report.last_outcomes:
            state = f", still open; its last outcome is {_name(report.last_outcomes[lineage])}"
        else:
            state = "" if is_reserved(lineage) else ", still open, with no outcome"
        nodes = count(report.listed[lineage].count, "node")
        yield f"<b>Whole run:</b> {_name(lineage)}, of {nodes}{state}."
    for lineage, run in report.listed.items():
        if lineage not in whole:
            nodes = count(run.count, "node")
            yield f"<b>Listed, not shown whole:</b> {_name(lineage)}, of {nodes}."


def _data(report: Report) -> dict[str, Any]:
    layout, fields = lay_out(report.nodes), _FieldBudget()
    return {
        "lanes": _shown(layout.lanes),
        "rows": [
            {
                "lane": row.lane,
                "node": _node(row.node, fields),
                "folded": row.folded and _node(row.folded, fields),
            }
            for row in layout.rows
        ],
        "edges": [[edge.parent, edge.child, edge.track] for edge in layout.edges],
        "heads": [_head(head, head in report.anchors) for head in report.heads],
        "notes": _shown([f.to_json() for f in report.findings + report.not_checked if f.ref]),
    }


def _head(head: VerifiedHead, anchor: bool) -> Any:
    signed = {
        witness: in_utc(datetime.fromtimestamp(min(time, MAX_TIME // SECOND), UTC))
        for witness, time in sorted(head.cosigned.items())
    }
    view = {
        "partition": head.partition,
        "origin": head.origin,
        "size": head.size,
        "root": head.root.hex(),
        "cosigned": list(signed.items()),
        "quorum": head.quorum,
        "anchor": anchor,
    }
    return _shown(view)


def _node(node: Node, budget: _FieldBudget) -> dict[str, Any]:
    row = row_of(node)
    values, encodings = row.pop("fields"), row.pop("encodings")
    view: dict[str, Any] = _shown(row)
    # An opened body with no fields gives its own empty list. Only an unopened one gives a tuple.
    view["sealed"] = isinstance(node.encoded_fields, tuple) and not node.encoded_fields
    view["fields"] = [
        budget.view(name, value, encodings.get(name), favoured=node.kind == kinds.POLICY)
        for name, value in values.items()
    ]
    return view


class _FieldBudget:
    """Values go as text, since a browser would round a large number."""

    def __init__(self) -> None:
        self._left = PAGE_CHARACTERS

    def view(self, name: str, value: Any, encoding: str | None, favoured: bool) -> dict[str, Any]:
        is_text = isinstance(value, str)
        text = value if is_text else json.dumps(value, ensure_ascii=False)
        limit = FIELD_CHARACTERS if favoured or self._left > 0 else EXCERPT_CHARACTERS
        shown = printable(text[:limit], keep="\n\t")
        self._left -= len(shown)
        return {
            "name": printable(name),
            "text": shown,
            "type": encoding or ("text" if is_text else "JSON"),
            "cut": [limit, len(text)] if len(text) > limit else None,
        }


def _shown(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): _shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_shown(item) for item in value]
    return value
