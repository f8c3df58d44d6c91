"""A view as a table: a row for each step, admitted or refused, and a column for each field."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence

from fednode.admission.state import SPENT, is_retry
from fednode.errors import LimitExceeded
from fednode.graph import kinds
from fednode.graph.node import Node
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
)
# No fixed column has a colon, so no field's name can take the place of one.
INPUT, OUTPUT = "field:", "output:"
WITHHELD, ERASED, NOT_SHOWN = Own("[withheld]"), Own("[erased]"), Own("[not shown]")

# The width of a sheet, in Excel and in LibreOffice.
_MOST_COLUMNS = 16_384


def step_table(view: GraphView) -> Iterator[Sequence[object]]:
    """The headings come first."""
    approvals: dict[str, list[Node]] = defaultdict(list)
    for node in view.nodes.values():
        if node.kind == kinds.APPROVAL and _same_run(node, view.nodes.get(node.parents[0])):
            approvals[node.parents[0]].append(node)
    rows = [
        _facts(view, node) | _approval(view, node, approvals) | _fields(view, node)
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
    if view.report is not None:
        facts["verdict"] = view.report.verdict
        facts["rechecked"] = "yes" if node.ref in view.report.rechecked_refs else "no"
    return facts


def _has_fields(view: GraphView, node: Node) -> str:
    if node.encoded_fields:
        return "yes"
    # Only its own peer tells a step with no fields from a header that came alone.
    return "no" if view.report is None and node.index is not None else UNKNOWN


def _approval(view: GraphView, node: Node, approvals: dict[str, list[Node]]) -> dict[str, object]:
    """`refusal` is the same on a refused step, its approvals and its retry."""
    if node.kind == kinds.REFUSAL:
        return {"refusal": node.ref, "approvers": _actors(approvals[node.ref])}
    if node.kind == kinds.APPROVAL:
        return {"refusal": node.parents[0]}
    spent = {cite.name for cite in node.header.judged.decision.cites if cite.role == SPENT}
    used = []
    for approval in filter(None, map(view.nodes.get, node.parents)):
        if approval.kind != kinds.APPROVAL or not _same_run(node, approval):
            continue
        refusal = view.nodes.get(approval.parents[0])
        if refusal is None:
            # Any step can follow an approval. Only the refusal says which one it was for.
            return {"approvers": NOT_SHOWN}
        retries = is_retry(node.header.judged, approval.header, refusal.header)
        if retries and approval.header.ref.id.hex() not in spent:
            used.append(approval)
    return {"refusal": used[0].parents[0], "approvers": _actors(used)} if used else {}


def _same_run(node: Node, other: Node | None) -> bool:
    return other is not None and (node.partition, node.lineage) == (other.partition, other.lineage)


def _actors(nodes: list[Node]) -> str:
    return "\n".join(dict.fromkeys(node.actor for node in nodes))


def _fields(view: GraphView, step: Node) -> dict[str, object]:
    outcome = view.nodes.get(step.outcome["ref"]) if step.outcome else None
    cells: dict[str, object] = {}
    for prefix, node in ((INPUT, step), (OUTPUT, outcome)):
        if node is not None:
            closed = dict.fromkeys(node.withheld, WITHHELD) | dict.fromkeys(node.erased, ERASED)
            cells |= {prefix + name: value for name, value in (node.fields | closed).items()}
    return cells
