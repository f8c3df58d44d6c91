"""The JSON that the drawing's scripts read. Every text in it has passed through `printable`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from fednode.graph import kinds
from fednode.graph.node import Node
from fednode.graph.times import SECOND
from fednode.graph.validate import MAX_TIME
from fednode.proof.verification_report import Report, body_of, tables_of
from fednode.report.applied_rules import Rulebook, TableJson, policy_gist, table_terms, table_title
from fednode.report.approvals import approvals_by_ref, denials_by_refusal
from fednode.report.graph_view import closed_fields, drawn_as, idle_policies, row_of, sum_lines
from fednode.report.page.layout import lay_out
from fednode.report.wording import in_utc, not_drawn
from fednode.text import printable
from fednode.trust.heads import VerifiedHead

FIELD_CHARACTERS = 20_000
# Once the page holds this much of fields, each later one is cut to a short excerpt.
PAGE_CHARACTERS = 8_000_000
EXCERPT_CHARACTERS = 200


def page_data(report: Report) -> dict[str, Any]:
    idle, views = idle_policies(report), _VerifiedViews(report)
    return drawing_data([node for node in report.nodes if node.ref not in idle], views) | {
        "heads": [_head(head, head in report.anchors) for head in report.heads],
        "caveats": as_shown(list(views.caveats)),
        "not_drawn": not_drawn(len(idle)) if idle else "",
    }


def drawing_data(nodes: Sequence[Node], views: NodeViews) -> dict[str, Any]:
    layout = lay_out(nodes)
    return {
        "lanes": as_shown(layout.lanes),
        "rows": [
            {
                "lane": row.lane,
                "node": views.view(row.node),
                "folded": row.folded and views.view(row.folded),
            }
            for row in layout.rows
        ],
        "edges": [
            [edge.parent, edge.child, edge.track, stacked.track]
            for edge, stacked in zip(layout.edges, layout.edges_in_one_lane, strict=True)
        ],
    }


def in_script_element(data: dict[str, Any] | None) -> str:
    return json.dumps(data, separators=(",", ":")).replace("<", "\\u003c")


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
    return as_shown(view)


class NodeViews:
    """What the nodes say of themselves and of each other, with no claim that it is true."""

    def __init__(self, nodes: Sequence[Node]) -> None:
        self._by_ref = {node.ref: node for node in nodes}
        self._approvals = approvals_by_ref(self._by_ref)
        self._denials = denials_by_refusal(self._by_ref)
        self._budget = _FieldBudget()

    def view(self, node: Node) -> dict[str, Any]:
        row = row_of(node) | drawn_as(node)
        values, encodings = row.pop("fields"), row.pop("encodings")
        types = row.pop("types", {})
        is_policy = node.kind == kinds.POLICY
        view: dict[str, Any] = as_shown(row | closed_fields(row) | self._answers(node))
        view["sealed"] = body_of(node) is None
        view["fields"] = [
            self._budget.view(name, value, encodings.get(name), favoured=is_policy)
            for name, value in values.items()
        ]
        view["types"] = [
            self._budget.view(name, marks, None, favoured=False) for name, marks in types.items()
        ]
        if is_policy:
            tables = tables_of(node)
            view |= {"gist": policy_gist(node, tables), "tables": list(map(self._table, tables))}
        return view

    def _answers(self, node: Node) -> dict[str, Any]:
        return {
            "denial": denial.ref if (denial := self._denials.get(node.ref)) else None,
            "approvals": [
                [refusal.ref, approval.ref, [retry.ref for retry in retries]]
                for refusal, approval, retries in self._approvals.get(node.ref, ())
            ],
        }

    def _table(self, table: TableJson) -> dict[str, Any]:
        return {
            "title": printable(table_title(table)),
            "withheld": table["withheld"],
            "terms": [
                self._budget.view(key, text, None, favoured=True)
                for key, text in table_terms(table)
            ],
        }


class _VerifiedViews(NodeViews):
    def __init__(self, report: Report) -> None:
        super().__init__(report.nodes)
        # Many nodes share a caveat, so each has only its number.
        self.caveats: dict[tuple[str, str], int] = {}
        self._report = report
        self._rules = Rulebook(self._by_ref, report.sums)

    def view(self, node: Node) -> dict[str, Any]:
        return super().view(node) | {
            "sums": as_shown(sum_lines({"kind": node.kind} | self._report.sums_of(node.ref))),
            "rechecked": node.ref in self._report.rechecked_refs,
            "caveats": [
                self.caveats.setdefault((one.code, one.message), len(self.caveats))
                for one in self._report.caveats(node.ref)
            ],
            "judging": list(self._rules.judging(node).items()),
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


def as_shown(value: Any) -> Any:
    if isinstance(value, str):
        return printable(value)
    if isinstance(value, dict):
        return {printable(key): as_shown(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_shown(item) for item in value]
    return value
