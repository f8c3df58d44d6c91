"""The auditor's page: one HTML file that needs nothing else, and can ask for nothing else.

Invariant: what others wrote passes through `printable`, and then reaches the page only escaped or
as JSON that the script sets as text. Under `invalid` or `untrusted` the page holds no node.
"""

from __future__ import annotations

import base64
import hashlib
import heapq
import html
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.resources import files
from string import Template
from typing import Any

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.observed_spans import enclosing_span
from fednode.graph.times import SECOND
from fednode.graph.user_input import is_meant_as_ref
from fednode.graph.validate import MAX_TIME
from fednode.proof.report import (
    INSUFFICIENT,
    INVALID,
    UNTRUSTED,
    VERIFIED,
    Finding,
    Report,
    body_of,
)
from fednode.report.approvals import approvals_by_ref
from fednode.report.rules import Rulebook, Table, policy_gist, table_terms, table_title
from fednode.report.statements import Statement, by_code, established, is_damaged, notices, rerun
from fednode.report.view import closed_fields, idle_policies, row_of
from fednode.report.wording import in_utc, not_drawn
from fednode.text import printable
from fednode.trust.heads import VerifiedHead

# Where each node is drawn: a lane for each party, and a row for each node, with time running down.
#
# Invariant: every edge runs downward, whatever the parties' clocks say.

# The gutter beside a lane has room for this many edges. Any more share the outermost track.
TRACKS = 4


@dataclass(frozen=True)
class Row:
    node: Node
    lane: int
    # The step's outcome, where that has no row of its own.
    folded: Node | None


@dataclass(frozen=True)
class Edge:
    parent: int
    child: int
    # 0 drops straight onto the child. Others go round the rows between, in the child's gutter.
    track: int


@dataclass(frozen=True)
class Layout:
    lanes: list[str]
    rows: list[Row]
    edges: list[Edge]


def lay_out(nodes: Sequence[Node]) -> Layout:
    ordered = _by_time(nodes)
    by_ref = {node.ref: node for node in nodes}
    lanes: dict[str, int] = {}
    rows: list[Row] = []
    row_of: dict[str, int] = {}
    for node in ordered:
        if node.ref in row_of:
            continue
        folded = by_ref.get(node.outcome["ref"]) if node.outcome else None
        # One that rests on more than its step, such as a reply, must come below that too.
        if folded is not None and (folded.kind != kinds.OUTCOME or folded.parents != [node.ref]):
            folded = None
        row_of |= {member.ref: len(rows) for member in (node, folded) if member is not None}
        rows.append(Row(node, lanes.setdefault(node.partition, len(lanes)), folded))
    return Layout(list(lanes), rows, _route(rows, row_of))


def _by_time(nodes: Sequence[Node]) -> list[Node]:
    """The earliest first, of those whose parents are placed."""
    held = {node.ref for node in nodes}
    children: dict[str, list[int]] = defaultdict(list)
    waiting = []
    for place, node in enumerate(nodes):
        parents = held.intersection(node.parents)
        waiting.append(len(parents))
        for parent in parents:
            children[parent].append(place)
    ready = [(n.header.core.time, place) for place, n in enumerate(nodes) if not waiting[place]]
    heapq.heapify(ready)
    ordered = []
    while ready:
        ordered.append(nodes[heapq.heappop(ready)[1]])
        for child in children[ordered[-1].ref]:
            waiting[child] -= 1
            if not waiting[child]:
                heapq.heappush(ready, (nodes[child].header.core.time, child))
    return ordered


def _route(rows: Sequence[Row], row_of: dict[str, int]) -> list[Edge]:
    edges = []
    last_in_lane: dict[int, int] = {}
    # For a lane's track, the last edge on it. Edges from one parent may share a track.
    taken: dict[tuple[int, int], Edge] = {}
    for child, row in enumerate(rows):
        parents = {row_of[ref] for ref in row.node.parents if ref in row_of}
        for parent in sorted(parents, reverse=True):
            track = 0
            if last_in_lane.get(row.lane, -1) > parent:
                for track in range(1, TRACKS + 1):
                    last = taken.get((row.lane, track))
                    if last is None or last.child <= parent or last.parent == parent:
                        break
            edges.append(Edge(parent, child, track))
            taken[row.lane, track] = edges[-1]
        last_in_lane[row.lane] = child
    return edges


# What the page's script draws from. Every text in it has passed through `printable`.

FIELD_CHARACTERS = 20_000
# Once the page holds this much of fields, each later one is cut to a short excerpt.
PAGE_CHARACTERS = 8_000_000
EXCERPT_CHARACTERS = 200


def page_data(report: Report) -> dict[str, Any]:
    idle = idle_policies(report)
    layout, nodes = lay_out([node for node in report.nodes if node.ref not in idle]), _Nodes(report)
    return {
        "lanes": _shown(layout.lanes),
        "rows": [
            {
                "lane": row.lane,
                "node": nodes.view(row.node),
                "folded": row.folded and nodes.view(row.folded),
            }
            for row in layout.rows
        ],
        "edges": [[edge.parent, edge.child, edge.track] for edge in layout.edges],
        "heads": [_head(head, head in report.anchors) for head in report.heads],
        "caveats": _shown(list(nodes.caveats)),
        "not_drawn": not_drawn(len(idle)) if idle else "",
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


class _Nodes:
    def __init__(self, report: Report) -> None:
        # Many nodes share a caveat, so each has only its number.
        self.caveats: dict[tuple[str, str], int] = {}
        by_ref = {node.ref: node for node in report.nodes}
        self._report = report
        self._approvals = approvals_by_ref(by_ref)
        self._rules = Rulebook(by_ref)
        self._budget = _FieldBudget()

    def view(self, node: Node) -> dict[str, Any]:
        row = row_of(node)
        values, encodings = row.pop("fields"), row.pop("encodings")
        types = row.pop("types", {})
        is_policy = node.kind == kinds.POLICY
        view: dict[str, Any] = _shown(row | closed_fields(row) | self._checks(node))
        view["sealed"] = body_of(node) is None
        view["fields"] = [
            self._budget.view(name, value, encodings.get(name), favoured=is_policy)
            for name, value in values.items()
        ]
        view["types"] = [
            self._budget.view(name, marks, None, favoured=False) for name, marks in types.items()
        ]
        if is_policy:
            tables = self._rules.tables[node.ref]
            view |= {"gist": policy_gist(node, tables), "tables": list(map(self._table, tables))}
        return view

    def _checks(self, node: Node) -> dict[str, Any]:
        return {
            "rechecked": node.ref in self._report.rechecked_refs,
            "caveats": [
                self.caveats.setdefault((one.code, one.message), len(self.caveats))
                for one in self._report.caveats(node.ref)
            ],
            "judging": list(self._rules.judging(node).items()),
            "approvals": [
                [refusal.ref, approval.ref, [retry.ref for retry in retries]]
                for refusal, approval, retries in self._approvals.get(node.ref, ())
            ],
        }

    def _table(self, table: Table) -> dict[str, Any]:
        return {
            "title": printable(table_title(table)),
            "withheld": table["withheld"],
            "terms": [
                self._budget.view(key, text, None, favoured=True)
                for key, text in table_terms(table)
            ],
        }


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


_OPEN_NODES, _OPEN_OF_A_CODE = 8, 3
_OPEN_LIST = 12

# Pairs of one of `verify`'s options and its target.
Expectations = Sequence[tuple[str, str]]
_REQUIRED = {
    "--expect": "every run at or under {}, whole",
    "--expect-runs": "the list of runs under {}",
    "--after": "those active from {} on",
    "--before": "those active before {}",
    "--expect-absent": "the absence of {}",
    "--expect-governance": "the governance behind {}",
    "--since": "that it continues the history in {}",
    "--max-age": "that it is at most {} old",
    "--timestamp-root": "a timestamp from an authority in {}",
}

_VERDICTS = {
    VERIFIED: ("✓", "Every node shown is in its owner's signed log, unaltered."),
    INSUFFICIENT: ("!", "This file does not prove enough. Do not take it as a pass."),
    INVALID: ("✕", "This file fails a check. Nothing in it is proven, so nothing is drawn."),
    UNTRUSTED: ("?", "Nothing in this file is proven, so nothing is drawn."),
}


def render(
    report: Report,
    *,
    command: str,
    expect: Expectations = (),
    strict: bool = False,
    digests: Mapping[str, str],
) -> bytes:
    """`command` repeats the verification, and `expect` and `strict` say what that required.

    `digests` maps the names of its files to their SHA-256.
    """
    drawn = report.verdict in (VERIFIED, INSUFFICIENT)
    data = page_data(report) if drawn and report.nodes else None
    style, script = _asset("page.css"), _asset("page.js")
    checked = _section("Checked", map(_statement, established(report)), "checked")
    page = Template(_asset("page.html")).substitute(
        style=style,
        script=script,
        style_hash=_csp_hash(style),
        script_hash=_csp_hash(script),
        verdict=report.verdict,
        title=report.verdict.capitalize(),
        mark=_VERDICTS[report.verdict][0],
        rerun=rerun(report) if data else "",
        meaning=_text(_meaning(report)),
        as_of=_as_of(report) if report else "",
        findings=_section("Findings", _findings(report.findings), "why"),
        terms=_section("This verification", _terms(report, expect, strict), "terms") * drawn,
        not_checked=_not_checked(report) if drawn else "",
        checked=checked,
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


def _meaning(report: Report) -> str:
    if report.convicted:
        return f"The fork proof holds: {report.convicted} signed two histories that conflict."
    if is_damaged(report):
        return "This file was damaged or altered. Nothing in it is proven, so nothing is drawn."
    meaning = _VERDICTS[report.verdict][1]
    if report and report.allowed:
        return f"{meaning} It passes only because some missing evidence was allowed."
    return meaning


def _as_of(report: Report) -> str:
    if report.as_of is None:
        return "No witness dates this file, so it is not known when it was true."
    return f"True as of <b>{in_utc(report.as_of)}</b>. It says nothing of what came later."


def _section(title: str, items: Iterable[str], name: str) -> str:
    found = list(items)
    return f"<section id={name}><h2>{title}</h2>{_list(found)}</section>" if found else ""


def _list(items: Sequence[str], most: int = _OPEN_LIST, sort: str = "") -> str:
    def whole(part: Sequence[str]) -> str:
        return f'<ul class="{sort}">{"".join(f"<li>{item}</li>" for item in part)}</ul>'

    rest = items[most:]
    more = f"<details><summary>{len(rest):,} more</summary>{whole(rest)}</details>" if rest else ""
    return whole(items[:most]) + more if items else ""


def _link(name: str) -> str:
    """The script makes a link of it, if it names a node that is drawn."""
    return f'<bdi class=name data-ref="{_text(name)}">{_text(name)}</bdi>'


def _nodes(refs: Sequence[str]) -> str:
    return _list(list(map(_link, refs)), _OPEN_NODES, "nodes")


def _findings(findings: list[Finding]) -> Iterator[str]:
    for code, group in by_code(findings).items():
        cases = [f"<p><bdi>{_text(words)}</bdi></p>{_nodes(refs)}" for words, refs in group]
        said = _list(cases, _OPEN_OF_A_CODE, "cases")
        yield f"<div class=finding><div>{said}</div><code>{_text(code)}</code></div>"


def _statement(said: Statement) -> str:
    return f"<b>{said.label.capitalize()}:</b> {said.text(_link)}.{_nodes(said.refs)}"


def _terms(report: Report, expect: Expectations, strict: bool) -> Iterator[str]:
    if expect:
        result = "proven"
        if not report:
            result = "not proven" if len(expect) == 1 else "not all proven"
        elif report.allowed:
            result = "accepted with some evidence missing"
        asked = "; ".join(_required(option, target) for option, target in expect)
        yield f"<b>Required, and {result}:</b> {asked}."
    else:
        yield "<b>Nothing was required:</b> whoever made this file chose which runs it shows."
    if strict:
        yield "<b>Strict:</b> with --strict, whatever is not checked counts against the verdict."
    yield from map(_statement, notices(report))


def _required(option: str, target: str) -> str:
    is_ancestry = option == "--expect" and is_meant_as_ref(target)
    return ("everything that led to {}" if is_ancestry else _REQUIRED[option]).format(_link(target))


def _not_checked(report: Report) -> str:
    items = list(_findings(report.not_checked))
    if any(map(enclosing_span, report.nodes)):
        items.append("Where a span's input came from. Dotted lines show nesting, not data flow.")
    return _section("Not checked", items, "not-checked")
