"""The policy: its rules, its history, its totals and its refusals."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime
from functools import cached_property
from typing import Any, NamedTuple, TypeVar
from urllib.parse import urlencode

from starlette.responses import Response

from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.errors import InvalidInput, NotFound
from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.graph.node import Node, TotalSum
from fednode.graph.times import DAY, HOUR, MONTH
from fednode.report.policy_log import PolicyLog
from fednode.report.total_caps import TotalCap, cap_of
from fednode.sdk.client.client import ask, in_run
from fednode.sdk.peer import Peer
from fednode.v1 import node_pb2 as pb
from fednode.web.console.visit import PageRoute, PageVisit

T = TypeVar("T")

TABLES_A_PAGE = 50
EVENTS_A_PAGE = 10
CHANGES_AN_EVENT = 10
TOTALS_A_PAGE = 10
SUMS_A_TOTAL = 5
SUMS_A_PAGE = 50
CHARTS_A_PAGE = 10

# As a reader would want them, which is seldom the order of the file.
_TABLE_ORDER = ("rule", "total", "label", "gate", "clear", "zone")


class ChartPeriod(NamedTuple):
    title: str
    window: str
    last: int
    # How each bar is named.
    format: str


PERIODS = {
    "24h": ChartPeriod("24 hours", HOUR, 24, "%d %b, %H:00"),
    "7d": ChartPeriod("7 days", DAY, 7, "%a %d %b"),
    "30d": ChartPeriod("30 days", DAY, 30, "%d %b"),
    "12m": ChartPeriod("12 months", MONTH, 12, "%b %Y"),
}


class RefusalChart(NamedTuple):
    # None for all refusals.
    rule: str | None
    bars: list[tuple[datetime, int]]


class TotalPanel(NamedTuple):
    total: TotalSum
    sums: list[TotalSum]
    cap: TotalCap | None
    # The first actor or run that is not shown.
    next: str | None


@dataclass
class ShownPolicy:
    node: Node
    revocation: Node | None
    is_newest: bool

    @cached_property
    def tables(self) -> list[dict[str, Any]]:
        tables = PolicyFields(pb.Body(fields=self.node.encoded_fields)).shown()
        return sorted(tables, key=lambda table: _TABLE_ORDER.index(table["table"]))


def _rules(visit: PageVisit) -> Response:
    policy = _asked_for(visit)
    tables, pages = _paged(visit, "policy", policy.tables if policy else [], TABLES_A_PAGE)
    return _page(visit, "rules", policy=policy, tables=tables, pages=pages)


def _source(visit: PageVisit) -> Response:
    policy = _asked_for(visit)
    text = policy.node.fields[SOURCE] if policy else None
    return _page(visit, "source", policy=policy, text=text)


def _history(visit: PageVisit) -> Response:
    """Newest first. `upto` is the place in the log at which a page starts."""
    upto, is_whole = _number(visit, "upto"), "whole" in visit.query
    events, changes, newest = [], [], None
    if _may_read(visit):
        at = None if upto is None else upto + 1
        events = _newest(visit.peer, 1 if is_whole else EVENTS_A_PAGE, at)
        newest = _in_force(visit.peer)
    older = _since_last_policy(visit.peer, events[0].index) if events else []
    if events:
        first = (older or events)[0]
        asked = {"lineage": first.lineage, "start": first.index, "limit": len(older + events)}
        log = PolicyLog(visit.peer.partition, ask(visit.peer, one_run=True, **asked))
        changes = [
            (node, difference, _subject(visit.peer, node))
            for node, difference in list(log.differences())[len(older) :]
        ]
    pages = (
        upto is not None and "policy-history",
        bool(older) and _link("policy-history", upto=older[-1].index),
    )
    most = None if is_whole else CHANGES_AN_EVENT
    return _page(visit, "history", changes=changes[::-1], newest=newest, most=most, pages=pages)


def _totals(visit: PageVisit) -> Response:
    policy = _in_force(visit.peer) if _may_read(visit) else None
    name, start = visit.query.get("name", ""), visit.query.get("start", "")
    totals = visit.peer.totals(name, limit=0) if visit.caller.operates else []
    totals, pages = _paged(visit, "policy-totals", totals, TOTALS_A_PAGE)
    most, panels = SUMS_A_PAGE if name else SUMS_A_TOTAL, []
    for one in totals:
        total, *sums = visit.peer.totals(one.name, start=start, limit=most + 1)
        cap = cap_of(one.name, policy.tables) if policy and not policy.revocation else None
        panels.append(TotalPanel(total, sums[:most], cap, sums[-1].holder if sums[most:] else None))
    values = {"policy": policy, "panels": panels, "name": name, "start": start, "pages": pages}
    return _page(visit, "totals", **values)


def _refusals(visit: PageVisit) -> Response:
    chosen = visit.query.get("period", "7d")
    if (period := PERIODS.get(chosen)) is None:
        raise InvalidInput(
            f"there is no period {chosen!r:.40}", remedy=f"Use one of: {', '.join(PERIODS)}."
        )
    counts = visit.peer.count_refusals(window=period.window, last=period.last)
    by_rule: Counter[str] = Counter()
    for count in counts:
        by_rule.update(count.rules)
    ranked = sorted(by_rule, key=lambda rule: (-by_rule[rule], rule))
    rules, pages = _paged(visit, "policy-refusals", ranked, CHARTS_A_PAGE)
    whole = RefusalChart(None, [(one.start, one.refusals) for one in counts])
    charts = [
        RefusalChart(rule, [(one.start, one.rules.get(rule, 0)) for one in counts])
        for rule in rules
    ]
    values = {"period": period, "periods": PERIODS, "whole": whole, "charts": charts}
    return _page(visit, "refusals", pages=pages, **values)


def _page(visit: PageVisit, part: str, **values: object) -> Response:
    return visit.page(f"policy/{part}.html", may_read=_may_read(visit), link=_link, **values)


def _may_read(visit: PageVisit) -> bool:
    return visit.caller.sees(_lineage(visit.peer))


def _asked_for(visit: PageVisit) -> ShownPolicy | None:
    """The newest, unless the visitor names another."""
    if not _may_read(visit):
        return None
    newest, ref = _in_force(visit.peer), visit.query.get("ref")
    if not ref or (newest and newest.node.ref == ref):
        return newest
    node = visit.peer.get(ref)
    if node.kind != kinds.POLICY or node.lineage != _lineage(visit.peer):
        raise NotFound("that is no policy of this peer", remedy="Choose one from the history.")
    return ShownPolicy(node, _revocation_of(visit.peer, node), is_newest=False)


def _in_force(peer: Peer) -> ShownPolicy | None:
    """Or last in force, if it is revoked."""
    if not (events := _since_last_policy(peer, None)):
        return None
    return ShownPolicy(peer.get(events[0].ref), _revocation_of(peer, events[0]), is_newest=True)


def _revocation_of(peer: Peer, policy: Node) -> Node | None:
    found = ask(peer, children_of=policy.ref, kind=kinds.REVOCATION, limit=1, headers_only=True)
    return next(iter(found), None)


def _subject(peer: Peer, event: Node) -> Node:
    """The policy that an event sets or revokes."""
    return peer.get(event.parents[0]) if event.kind == kinds.REVOCATION else event


def _since_last_policy(peer: Peer, at: int | None) -> list[Node]:
    """Among the log's first `at` entries, the last policy and the revocations after it."""
    wanted = 2
    while True:
        events = _newest(peer, wanted, at)
        if policies := [n for n, one in enumerate(events) if one.kind == kinds.POLICY]:
            return events[policies[-1] :]
        if len(events) < wanted:
            return []
        wanted *= 4


def _newest(peer: Peer, count: int, at: int | None) -> list[Node]:
    return in_run(peer, _lineage(peer), newest=count, at=at)


def _lineage(peer: Peer) -> str:
    return own_lineage(peer.partition, kinds.POLICY)


def _paged(
    visit: PageVisit, page: str, items: Sequence[T], size: int
) -> tuple[list[T], tuple[str, str]]:
    """Those of the page that was asked for, with links to the first page and the next."""
    skipped = _number(visit, "skip") or 0
    skipped = skipped if skipped < len(items) else 0
    kept = {key: value for key, value in visit.query.items() if key in ("ref", "period")}
    end = skipped + size
    first, following = _link(page, **kept), _link(page, **kept, skip=end)
    return list(items[skipped:end]), (first if skipped else "", following if items[end:] else "")


def _number(visit: PageVisit, name: str) -> int | None:
    text = visit.query.get(name)
    if text is not None and not (text.isdecimal() and len(text) < 16):
        raise InvalidInput(f"`{name}` is a number, not {text!r:.40}", remedy="Go back a page.")
    return None if text is None else int(text)


def _link(page: str, /, **query: object) -> str:
    return f"{page}?{urlencode(query)}" if query else page


ROUTES = [
    PageRoute("GET", "policy", "Query", _rules),
    PageRoute("GET", "policy-source", "Query", _source),
    PageRoute("GET", "policy-history", "Query", _history),
    PageRoute("GET", "policy-totals", "ListTotals", _totals),
    PageRoute("GET", "policy-refusals", "CountRefusals", _refusals),
]
