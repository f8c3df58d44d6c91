"""A view as a table: a row for each step, admitted or refused, and a column for each field."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from decimal import Decimal

from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.graph.node import Node, data_parents
from fednode.report.approvals import (
    NOTE_FIELD,
    Approved,
    approvals_by_ref,
    counted_for,
    denials_by_refusal,
)
from fednode.report.exports.spreadsheet import Own
from fednode.report.graph_view import REFUSED, UNKNOWN, GraphView, standing, status_of

COLUMNS = (
    "seq",
    "time",
    "lineage",
    "kind",
    "name",
    "actor",
    "zone",
    "decision",
    "outcome",
    "approvers",
    "rules",
    "reasons",
    "warnings",
    "rechecked",
    "verdict",
    "ref",
    "refusal",
    "policy",
    "parents_not_shown",
    "has_fields",
    "denied_by",
    "denial_note",
)
# No fixed column has a colon, so no field's name can take the place of one.
INPUT, OUTPUT, SUM, TRACE = "field:", "output:", "total:", "trace:"
WITHHELD, ERASED, NOT_SHOWN = Own("[withheld]"), Own("[erased]"), Own("[not shown]")

# The width of a sheet, in Excel and in LibreOffice.
_MOST_COLUMNS = 16_384


def step_table(view: GraphView) -> Iterator[Sequence[object]]:
    """The headings come first."""
    approvals, denials = approvals_by_ref(view.nodes), denials_by_refusal(view.nodes)
    rows = [
        _facts(view, node)
        | _approval(view, node, approvals.get(node.ref, []))
        | _denial(denials.get(node.ref))
        | _fields(view, node)
        for node in view.nodes.values()
        if node.kind in kinds.STEPS or node.kind == kinds.REFUSAL
    ]
    columns = [*COLUMNS, *sorted({name for row in rows for name in row}.difference(COLUMNS))]
    if len(columns) > _MOST_COLUMNS:
        raise LimitExceeded(
            f"these steps need {len(columns):,} columns, and a sheet has {_MOST_COLUMNS:,}",
            remedy="Export fewer runs, or use --format jsonl.",
        )
    yield columns
    for row in rows:
        yield [row.get(name, "") for name in columns]


def _facts(view: GraphView, node: Node) -> dict[str, object]:
    row = view.rows[node.ref]
    decision, failures = row["decision"] or {}, row["record"].get("failures", [])
    status = status_of(row)
    # A delegate's no is not the gate's.
    ended = "declined" if status == "refused" else status
    facts = {name: row[name] for name in ("seq", "lineage", "name", "actor", "zone", "ref")} | {
        "time": Own(row["time"]),
        "kind": node.header.judged.kind,
        "decision": standing(row) or "",
        "outcome": REFUSED if node.kind == kinds.REFUSAL else ended,
        "rules": "\n".join(failure["rule"] for failure in failures),
        "reasons": "\n".join(failure["reason"] for failure in failures),
        "warnings": "\n".join(decision.get("warnings", ())),
        "policy": decision.get("policy") or "",
        "has_fields": _has_fields(view, node),
        "parents_not_shown": "\n".join(ref for ref in node.parents if ref not in view.nodes),
    }
    if node.observed:
        facts |= _from_trace(view, node)
    if view.report is not None:
        facts |= {SUM + name: Decimal(sum) for name, sum in row.get("sums", {}).items()}
        facts["verdict"] = view.report.verdict
        facts["rechecked"] = "yes" if node.ref in view.report.rechecked_refs else "no"
    return facts


def _from_trace(view: GraphView, node: Node) -> dict[str, object]:
    """An outcome has no row, so its step stands for it."""
    read = (
        one.parents[0] if (one := view.nodes.get(ref)) and one.kind == kinds.OUTCOME else ref
        for ref in data_parents(node)
    )
    row = view.rows[node.ref]
    cells = {
        "nested_in": row.get("nested_in"),
        "rests_on": "\n".join(read),
        "read_from_messages": "read_from_messages" in row and "yes",
    }
    return {TRACE + name: cell for name, cell in cells.items() if cell}


def _has_fields(view: GraphView, node: Node) -> str:
    if node.encoded_fields:
        return "yes"
    # Only its own peer tells a step with no fields from a header that came alone.
    return "no" if view.report is None and node.index is not None else UNKNOWN


def _approval(view: GraphView, node: Node, approved: list[Approved]) -> dict[str, object]:
    """`refusal` is the same on a refused step, its approvals and its retry."""
    if node.kind == kinds.REFUSAL:
        given = [one.approval for one in approved if one.refusal == node]
        return {"refusal": node.ref, "approvers": _actors(given)}
    if node.kind == kinds.APPROVAL:
        return {"refusal": node.parents[0]}
    if used := counted_for(node, approved):
        return {"refusal": used[0].parents[0], "approvers": _actors(used)}
    # Any step can follow an approval. Only the refusal and the rest of them say which it was for.
    lacks_parent = any(ref not in view.nodes for ref in node.parents)
    for approval in filter(None, map(view.nodes.get, node.parents)):
        if approval.kind == kinds.APPROVAL and _same_run(node, approval):
            refusal = view.nodes.get(approval.parents[0])
            if refusal is None or (lacks_parent and _has_same_body(node, refusal)):
                return {"approvers": NOT_SHOWN}
    return {}


def _has_same_body(node: Node, other: Node) -> bool:
    return node.header.core.body == other.header.core.body


def _denial(denial: Node | None) -> dict[str, object]:
    if denial is None:
        return {}
    return {"denied_by": denial.actor, "denial_note": _values(denial).get(NOTE_FIELD, "")}


def _same_run(node: Node, other: Node | None) -> bool:
    return other is not None and (node.partition, node.lineage) == (other.partition, other.lineage)


def _actors(nodes: list[Node]) -> str:
    return "\n".join(dict.fromkeys(node.actor for node in nodes))


def _fields(view: GraphView, step: Node) -> dict[str, object]:
    outcome = view.nodes.get(step.outcome["ref"]) if step.outcome else None
    cells: dict[str, object] = {}
    for prefix, node in ((INPUT, step), (OUTPUT, outcome)):
        if node is not None:
            cells |= {prefix + name: value for name, value in _values(node).items()}
    return cells


def _values(node: Node) -> dict[str, object]:
    closed = dict.fromkeys(node.withheld, WITHHELD) | dict.fromkeys(node.erased, ERASED)
    return {**node.fields, **closed}
