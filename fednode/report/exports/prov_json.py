"""A view as W3C PROV-JSON. Only a step is an activity: what was refused never took place."""

from __future__ import annotations

import json
from typing import Any
from urllib.parse import quote

from fednode.graph import kinds
from fednode.report.graph_view import GraphView, JsonObject, party_of, standing, status_of, title_of

_PREFIXES = {name: f"urn:fednode:{name}:" for name in ("node", "actor", "party")}
_PREFIXES["fednode"] = "urn:fednode:term:"


def prov_document(view: GraphView) -> dict[str, Any]:
    document = _Document()
    for row in view.rows.values():
        is_step = row["kind"] in kinds.STEPS
        node, agent = _name("node", row["ref"]), document.agent(row["ref"], row["actor"])
        document.declare("activity" if is_step else "entity", node, _attributes(view, row))
        if is_step:
            document.relate("wasAssociatedWith", activity=node, agent=agent)
        else:
            document.relate("wasAttributedTo", entity=node, agent=agent)
        _relate_parents(document, view, row)
        if is_step and (under := row["under"]):
            delegator = view.rows[under]["actor"] if under in view.rows else ""
            responsible = document.agent(under, delegator)
            document.relate(
                "actedOnBehalfOf", delegate=agent, responsible=responsible, activity=node
            )
    return document.sections


def _relate_parents(document: _Document, view: GraphView, row: JsonObject) -> None:
    node = _name("node", row["ref"])
    for number, ref in enumerate(row["parents"]):
        parent = _name("node", ref)
        follows_step = ref in view.rows and view.rows[ref]["kind"] in kinds.STEPS
        if ref == row.get("nested_in"):
            # Every PROV relation claims an influence, so nesting is only an attribute.
            continue
        if row["kind"] == kinds.OUTCOME and number == 0:
            document.relate("wasGeneratedBy", entity=node, activity=parent)
        elif row["kind"] not in kinds.STEPS or ref not in view.rows:
            document.relate("wasInfluencedBy", influencee=node, influencer=parent)
        elif follows_step:
            document.relate("wasInformedBy", informed=node, informant=parent)
        else:
            document.relate("used", activity=node, entity=parent)


def _attributes(view: GraphView, row: JsonObject) -> dict[str, Any]:
    decision = row["decision"] or {}
    facts = {
        **{key: row[key] for key in ("ref", "lineage", "name", "zone", "withheld", "erased")},
        "recordedAt": {"$": row["time"], "type": "xsd:dateTime"},
        "decision": standing(row),
        "status": status_of(row),
        "policy": decision.get("policy"),
        "warning": decision.get("warnings"),
        "refusedBy": [failure["rule"] for failure in row["record"].get("failures", ())],
        "label": row["envelope"]["labels"],
        "under": row["under"],
        "nestedIn": "nested_in" in row and _qualified(_name("node", row["nested_in"])),
        "parentSpanMissing": row.get("parent_span_missing"),
        "readFromMessages": row.get("read_from_messages"),
        "record": row["record"] and json.dumps(row["record"]),
        "fields": row["fields"] and json.dumps(row["fields"]),
        "encodings": row["encodings"] and json.dumps(row["encodings"]),
        "verdict": None if view.report is None else view.report.verdict,
    }
    refused = "refused " if row["kind"] == kinds.REFUSAL else ""
    return {
        "prov:type": _qualified(f"fednode:{row['kind']}"),
        "prov:label": refused + title_of(row),
        **{f"fednode:{key}": value for key, value in facts.items() if value},
    }


def _name(prefix: str, *parts: str) -> str:
    return f"{prefix}:" + "/".join(quote(part, safe="@") for part in parts)


def _qualified(name: str) -> dict[str, str]:
    return {"$": name, "type": "prov:QUALIFIED_NAME"}


class _Document:
    def __init__(self) -> None:
        self.sections: dict[str, dict[str, Any]] = {"prefix": dict(_PREFIXES)}

    def declare(self, section: str, name: str, attributes: dict[str, Any]) -> str:
        self.sections.setdefault(section, {})[name] = attributes
        return name

    def relate(self, relation: str, **ends: str) -> None:
        name = f"_:{relation}{len(self.sections.get(relation, ()))}"
        self.declare(relation, name, {f"prov:{end}": value for end, value in ends.items()})

    def agent(self, ref: str, actor: str) -> str:
        """The actor within the ref's party, or the party itself where no actor is named."""
        party = party_of(ref)
        if actor:
            attributes: dict[str, Any] = {"prov:label": actor, "fednode:party": party}
            return self.declare("agent", _name("actor", party, actor), attributes)
        attributes = {"prov:label": party, "prov:type": _qualified("prov:Organization")}
        return self.declare("agent", _name("party", party), attributes)
