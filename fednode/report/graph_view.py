"""The nodes being looked at, from a peer or a verified bundle, and the words for their state."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any

from fednode.admission.policy_fields import SOURCE
from fednode.graph import kinds
from fednode.graph.fields.values import FRAMEWORK_FIELD
from fednode.graph.node import Node, enclosing_span, is_from_messages, lacks_parent_span
from fednode.proof.verification_report import Report, tables_of
from fednode.report.applied_rules import policy_gist
from fednode.report.verdict_remarks import first_sentence
from fednode.text import printable

JsonObject = dict[str, Any]

ADMITTED, REFUSED, OBSERVED, UNKNOWN = "admitted", "refused", "observed", "unknown"
# The other steps take effect by being recorded, so they wait for no outcome.
AWAITS_OUTCOME = frozenset({kinds.PROMPT, kinds.TOOL, kinds.DELEGATION})

NOT_DATA_FLOW = "nesting, not data flow"
NO_PARENT_SPAN = "its parent span is missing"
NO_OWN_SPAN = "read from messages: no span has this call's contents"

_SHORT_DIGITS, _MOST_CHARACTERS = 8, 72
_WORD = re.compile(r"[\w.:/@-]+")


def quoted(text: str) -> str:
    """Anything but one plain word goes in quotes, so that it cannot pass for our own words."""
    if _WORD.fullmatch(text):
        return text
    return '"' + printable(text.replace("\\", "\\\\").replace('"', '\\"')) + '"'


def listing(words: Sequence[str], most: int = 6) -> str:
    rest = len(words) - most
    return ", ".join(map(quoted, words[:most])) + (f" and {rest:,} more" if rest > 0 else "")


def short_value(value: object) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}... (cut short)"


def party_of(ref: str) -> str:
    return ref.rpartition("@")[0]


def row_of(node: Node) -> JsonObject:
    """Only a step from a trace has any of the added keys."""
    marks = {
        "nested_in": enclosing_span(node),
        "parent_span_missing": lacks_parent_span(node),
        "read_from_messages": is_from_messages(node.header),
    }
    return node.to_json() | {key: value for key, value in marks.items() if value}


def closed_fields(row: JsonObject) -> dict[str, list[str]]:
    """A policy's source is its file as typed. Its rules are told apart, and may well be open."""
    withheld = [name for name in row["withheld"] if (row["kind"], name) != (kinds.POLICY, SOURCE)]
    return {"withheld": withheld, "erased": row["erased"]}


def sum_lines(row: JsonObject) -> list[str]:
    """A refusal's sum includes the refused step, and is never reached."""
    verb = "would have stood" if row["kind"] == kinds.REFUSAL else "stands"
    return [f"total {quoted(name)} {verb} at {sum}" for name, sum in row.get("sums", {}).items()]


def caveat_line(code: str, message: str) -> str:
    """The report above it has the other sentences."""
    return f"[{code}] {printable(first_sentence(message))}"


def idle_policies(report: Report) -> set[str]:
    """Those that are in a bundle only to prove that none of them was in force."""
    wanted = {parent for node in report.nodes for parent in node.parents}
    wanted.update(node.decision["policy"] for node in report.nodes if node.decision)
    return {
        node.ref
        for node in report.nodes
        if node.kind == kinds.POLICY
        and node.partition in report.policies
        and node.lineage not in report.listed
        and not (node.ref in wanted or node.encoded_fields or report.caveats(node.ref))
    }


def standing(row: JsonObject) -> str | None:
    """What admission made of a node. None where it is not something that is decided."""
    if row.get("observed"):
        return OBSERVED
    if row["kind"] == kinds.REFUSAL:
        return REFUSED
    return ADMITTED if row["decision"] is not None else None


def status_of(row: JsonObject) -> str:
    if row["outcome"]:
        return str(row["outcome"]["status"])
    return UNKNOWN if row["kind"] in AWAITS_OUTCOME else str(row["record"].get("status", ""))


def span_field(node: Node, key: str) -> str | None:
    """What a trace says of an observed node, if that is open."""
    span = node.fields.get("span") if node.observed else None
    value = span.get(key) if isinstance(span, dict) else None
    return value if isinstance(value, str) else None


def drawn_as(node: Node) -> JsonObject:
    """For a row that people read. A span that is no call is stored as a `tool` all the same."""
    if not (node.observed and node.kind == kinds.TOOL):
        return {}
    if all(field.name != FRAMEWORK_FIELD for field in node.encoded_fields):
        return {}
    return {"drawn_as": "log" if span_field(node, "role") == "record" else "span"}


def title_of(row: JsonObject) -> str:
    kind = row["record"]["kind"] if row["kind"] == kinds.REFUSAL else row["kind"]
    kind = row.get("drawn_as", kind)
    return kind if row["name"] in ("", kind) else f"{kind} {quoted(row['name'])}"


@dataclass(frozen=True)
class Item:
    """One thing to draw: a node, with its outcome folded in."""

    row: JsonObject
    outcome: JsonObject | None
    # Parents that are drawn, and those that are outside the view.
    parents: list[str]
    cut: list[str]

    @property
    def ref(self) -> str:
        return str(self.row["ref"])

    def is_inside(self, parent: str) -> bool:
        return parent == self.row.get("nested_in")

    @property
    def state(self) -> str:
        status = status_of(self.row)
        if standing(self.row) == OBSERVED:
            return f"{OBSERVED}, {status}" if status else OBSERVED
        if self.row["kind"] == kinds.REFUSAL:
            return "REFUSED"
        if self.row["kind"] == kinds.APPROVAL:
            return "APPROVED"
        if self.row["kind"] == kinds.DENIAL:
            return "DENIED"
        # A delegate's no is not the gate's.
        return "declined" if status == "refused" else status


class GraphView:
    """`nodes` has parents before children. `report` is given when they come from a bundle."""

    def __init__(self, nodes: Iterable[Node], report: Report | None = None) -> None:
        self.nodes = {node.ref: node for node in nodes}
        self.report = report

    @cached_property
    def rows(self) -> dict[str, JsonObject]:
        report = self.report
        return {
            ref: row_of(node) | ({} if report is None else report.sums_of(ref))
            for ref, node in self.nodes.items()
        }

    @cached_property
    def _digits(self) -> int:
        refs = {ref for node in self.nodes.values() for ref in (node.ref, *node.parents)}
        digits = _SHORT_DIGITS
        for one, following in pairwise(sorted({ref.rpartition(":")[2] for ref in refs})):
            while one[:digits] == following[:digits]:
                digits += 1
        return digits

    def short(self, ref: str) -> str:
        return ref.rpartition(":")[2][: self._digits]

    @cached_property
    def idle_policies(self) -> set[str]:
        return set() if self.report is None else idle_policies(self.report)

    @cached_property
    def items(self) -> list[Item]:
        # An outcome that also rests on later nodes keeps its own place: folding it makes a cycle.
        step_of = {
            outcome["ref"]: ref
            for ref, row in self.rows.items()
            if row["outcome"]
            and (outcome := self.rows.get(row["outcome"]["ref"]))
            and outcome["parents"] == [ref]
        }
        items = []
        # A bundle may have its policies anywhere, and they would split the run that they judged.
        for ref, row in sorted(self.rows.items(), key=lambda pair: not _is_policy(pair[1])):
            if ref not in step_of and ref not in self.idle_policies:
                parents = dict.fromkeys(step_of.get(one, one) for one in row["parents"])
                ended = row["outcome"] and row["outcome"]["ref"]
                items.append(
                    Item(
                        row,
                        self.rows[ended] if ended in step_of else None,
                        [one for one in parents if one in self.rows],
                        [one for one in parents if one not in self.rows],
                    )
                )
        return items

    def notes(self, item: Item) -> list[str]:
        """What a reader must not miss about an item, a line each."""
        row, record = item.row, item.row["record"]
        notes = ["imported after the fact, with no decision"] if standing(row) == OBSERVED else []
        if outer := row.get("nested_in"):
            notes = [f"imported; ran inside {self.short(outer)} ({NOT_DATA_FLOW})"]
            if read := [self.short(ref) for ref in item.parents if ref != outer]:
                notes.append(f"rests on {listing(read)}")
        if row.get("parent_span_missing"):
            notes.append(NO_PARENT_SPAN)
        if row.get("read_from_messages"):
            notes.append(NO_OWN_SPAN)
        match row["kind"]:
            case kinds.REFUSAL:
                notes += (
                    f"rule {quoted(failure['rule'])}: {printable(failure['reason'])}"
                    for failure in record["failures"]
                )
            case kinds.APPROVAL:
                notes.append(f"allows one retry of {self.short(row['parents'][0])}")
            case kinds.DENIAL:
                notes.append(f"ends the wait of {self.short(row['parents'][0])}")
            case kinds.DELEGATION:
                notes.append(f"to {quoted(record['to'])}")
            case kinds.ZONE_TRANSITION:
                notes.append(
                    f"from zone {quoted(record['source'])} to {quoted(record['destination'])}"
                )
            case kinds.MUTATION:
                notes.append(f"sets {quoted(record['field'])}")
            case kinds.POLICY if self.report is not None:
                policy = self.nodes[item.ref]
                notes.append(policy_gist(policy, tables_of(policy)))
        if row["decision"] and row["decision"]["warnings"]:
            notes.append(f"warned by {listing(row['decision']['warnings'])}")
        if row["clears"]:
            notes.append(f"clears {listing(row['clears'])}")
        for whose, part in (("", row), ("outcome ", item.outcome)):
            notes += (
                f"{whose}{how}: {listing(names)}"
                for how, names in (closed_fields(part) if part else {}).items()
                if names
            )
        if item.outcome and item.outcome["record"]["resolved"]:
            notes.append("its outcome was recorded by an operator")
        return notes


def _is_policy(row: JsonObject) -> bool:
    return row["kind"] == kinds.POLICY and not row["parents"]
