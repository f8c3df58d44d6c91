"""The facts behind one decision. Each comes from the record, or is marked as not shown."""

from __future__ import annotations

from contextlib import suppress
from typing import TYPE_CHECKING, Any

from fednode.admission.state import STATE
from fednode.errors import NotFound
from fednode.graph import kinds
from fednode.graph.fields.values import VALUE_FIELD
from fednode.graph.names import qualify
from fednode.graph.node import Node, data_parents, is_from_messages
from fednode.graph.user_input import ShortRef
from fednode.proof.verification_report import Report
from fednode.report.applied_rules import Rulebook
from fednode.report.approvals import NOTE_FIELD, approvals_by_ref, counted_for
from fednode.report.graph_view import JsonObject, drawn_as, party_of, row_of, span_field, standing

if TYPE_CHECKING:
    from fednode.sdk.peer import Peer

_NOT_RERUN = ("decision", "rule-text", "engine", "engine-version", "citation", "gate-lacked-input")


def explain_from_peer(peer: Peer, short: str) -> JsonObject:
    asked = peer.get(peer.expand(short))
    node = peer.get(asked.parents[0]) if asked.kind == kinds.OUTCOME else asked
    known = [node]
    if node.partition == peer.partition:
        known += peer.query(node.lineage, descendants_of=node)
        if node.envelope.labels or node.header.judged.clears:
            known += peer.query(ancestors_of=node)
    waits = node.record.get("approvable") and node.partition == peer.partition
    waiting = node in peer.waiting(node.lineage) if waits else None
    return _explain(_Record(known, peer), asked, node, waiting) | {"source": "peer"}


def explain_from_bundle(report: Report, short: str) -> JsonObject:
    record = _Record(list(report.nodes), None)
    ref = ShortRef.parse(short).only_match(node.header.ref for node in report.nodes)
    asked = record.nodes[str(ref)]
    node = record.get(asked.parents[0]) if asked.kind == kinds.OUTCOME else asked
    if node is None:
        raise NotFound(
            f"the bundle has this outcome, but not its step {asked.parents[0]}",
            remedy="Ask for a bundle that discloses the step.",
        )
    # Only a whole run shows that no approval was given.
    waiting = None
    if node.record.get("approvable") and node.lineage in report.runs:
        answers = record.about(node, kinds.APPROVAL) + record.about(node, kinds.DENIAL)
        waiting = node.lineage not in report.closed and not answers
    facts = _explain(record, asked, node, waiting)
    facts["node"] |= report.sums_of(node.ref)
    return facts | {
        "source": "bundle",
        **_checks(report, node, asked),
        **_rules(report, record, node),
    }


class _Record:
    def __init__(self, nodes: list[Node], peer: Peer | None) -> None:
        self.nodes = {node.ref: node for node in nodes}
        self._peer = peer

    def get(self, ref: str) -> Node | None:
        if ref not in self.nodes and self._peer is not None:
            with suppress(NotFound):
                self.nodes[ref] = self._peer.get(ref)
        return self.nodes.get(ref)

    def about(self, subject: Node, kind: str) -> list[Node]:
        return [
            node
            for node in self.nodes.values()
            if node.kind == kind
            and node.parents[:1] == [subject.ref]
            and (node.partition, node.lineage) == (subject.partition, subject.lineage)
        ]

    def mention(self, ref: str) -> JsonObject:
        node = self.get(ref)
        if node is None:
            return {"ref": ref, "shown": False}
        row = node.to_json()
        keys = ("ref", "kind", "name", "actor", "time", "record", "outcome", "observed")
        return {key: row[key] for key in keys} | drawn_as(node) | {"shown": True}


def _explain(record: _Record, asked: Node, node: Node, waiting: bool | None) -> JsonObject:
    row, judged = row_of(node), node.header.judged
    decision = row["decision"] or {}
    cites = decision.get("cites", [])
    cleared = {qualify(node.partition, label) for label in row["clears"]}
    outcome = asked.ref if asked != node else row["outcome"] and row["outcome"]["ref"]
    ended = record.mention(outcome) if outcome else None
    return {
        "ref": node.ref,
        "asked_about": asked.ref,
        "decision": standing(row),
        "node": row,
        **drawn_as(node),
        "queued": judged.queued,
        "failures": row["record"].get("failures", []),
        "policy": decision.get("policy"),
        "warnings": decision.get("warnings", []),
        "labels": [
            {"label": label, "cleared": label in cleared, "from": _origins(record, node, label)}
            for label in sorted({*node.envelope.labels, *cleared})
        ],
        "delegation": node.under and record.mention(node.under),
        **({"inside": record.mention(row["nested_in"])} if "nested_in" in row else {}),
        **({"rests_on": _sources(record, node)} if node.observed else {}),
        **({"ran": _ran(record, node, outcome)} if node.observed else {}),
        "state": [_state(record, cite) for cite in cites if cite["role"] == STATE],
        "cites": [cite for cite in cites if cite["role"] != STATE],
        "approvals": _approvals(record, node),
        "denial": next(map(_denial, record.about(node, kinds.DENIAL)), None),
        "waiting": waiting,
        "claims": [record.mention(one.ref) for one in record.about(node, kinds.DISPATCH)],
        "outcome": ended,
    }


def _ran(record: _Record, node: Node, outcome: str | None) -> JsonObject:
    """By the trace's clock. A call that has no span has only the time when it was asked for."""
    asking = node.parents[0] if node.parents and is_from_messages(node.header) else None
    sources = {"started": node.ref, "ended": outcome, "asked": asking}
    return {
        when: span_field(source, "started" if when == "started" else "ended")
        if ref and (source := record.get(ref))
        else None
        for when, ref in sources.items()
    }


def _sources(record: _Record, node: Node) -> list[JsonObject]:
    """An outcome is told by its step."""
    sources = []
    for ref in data_parents(node):
        source = record.get(ref)
        step = source.parents[0] if source and source.kind == kinds.OUTCOME else None
        sources.append(record.mention(ref) | {"step": step and record.mention(step)})
    return sources


def _origins(record: _Record, start: Node, label: str) -> list[JsonObject]:
    """Walks back along the parents that carry the label, so a cleared path is not blamed."""
    origins: dict[str, str] = {}
    pending, met = [start], {start.ref}
    while pending:
        node = pending.pop()
        if any(qualify(node.partition, own) == label for own in node.header.core.labels):
            origins[node.ref] = "set"
        for ref in node.parents:
            party = party_of(ref)
            if party != node.partition and label == qualify(node.partition, f"from:{party}"):
                origins[ref] = "crossed"
            elif ref not in met:
                met.add(ref)
                parent = record.get(ref)
                if parent is None:
                    origins.setdefault(ref, "possible")
                elif label in parent.envelope.labels:
                    pending.append(parent)
    return [record.mention(ref) | {"how": how} for ref, how in origins.items()]


def _state(record: _Record, cite: JsonObject) -> JsonObject:
    read: dict[str, Any] = {"name": cite["name"], "set_by": record.mention(cite["ref"])}
    mutation = record.get(cite["ref"])
    if mutation is not None and VALUE_FIELD in mutation.fields:
        read["value"] = mutation.to_json()["fields"][VALUE_FIELD]
    return read | {"erased": mutation is not None and VALUE_FIELD in mutation.erased}


def _approvals(record: _Record, node: Node) -> list[JsonObject]:
    """Those that the node is part of, as the refusal, the approval or a retry."""
    for parent in filter(None, map(record.get, node.parents)):
        if parent.kind == kinds.APPROVAL:
            record.get(parent.parents[0])
    approved = approvals_by_ref(record.nodes).get(node.ref, [])
    counted = counted_for(node, approved)
    return [
        record.mention(approval.ref)
        | {
            "refusal": refusal.ref,
            "roles": list(approval.header.core.approval.roles),
            "counted": approval in counted,
            "rules": [failure["rule"] for failure in refusal.record["failures"]],
            "retries": [record.mention(one.ref) for one in retries],
        }
        | _note(approval)
        for refusal, approval, retries in approved
    ]


def _denial(node: Node) -> JsonObject:
    row = node.to_json()
    return {key: row[key] for key in ("ref", "actor", "time")} | _note(node)


def _note(node: Node) -> JsonObject:
    return {
        "note": node.to_json()["fields"].get(NOTE_FIELD),
        "note_closed": "erased" * (NOTE_FIELD in node.erased)
        or "withheld" * (NOTE_FIELD in node.withheld),
    }


def _checks(report: Report, node: Node, asked: Node) -> JsonObject:
    """An outcome's caveats go with those of its step."""
    refs = (node.ref, asked.ref, node.outcome["ref"] if node.outcome else "")
    caveats = dict.fromkeys((one.code, one.message) for ref in refs for one in report.caveats(ref))
    rechecked = node.ref in report.rechecked_refs
    reasons = (message for code, message in caveats if code in _NOT_RERUN)
    return {
        "rechecked": rechecked,
        "not_rechecked_because": None if rechecked else next(reasons, None),
        "caveats": [{"code": code, "message": message} for code, message in caveats],
    }


def _rules(report: Report, record: _Record, node: Node) -> JsonObject:
    """A policy's own tables, or those that judged a step."""
    book = Rulebook(record.nodes, report.sums)
    if node.kind == kinds.POLICY:
        return {"rules": book.tables[node.ref], "other_rules_withheld": 0}
    tables = book.tables.get((node.decision or {}).get("policy", ""), [])
    judging = book.judging(node)
    others = (table for place, table in enumerate(tables) if place not in judging)
    return {
        "rules": [tables[place] | {"applied": how} for place, how in judging.items()],
        "other_rules_withheld": sum(table["withheld"] for table in others),
    }
