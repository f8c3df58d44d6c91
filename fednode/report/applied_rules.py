"""Which tables of its policy judged a step, as far as a bundle shows them.

A decision names only the rules that failed or warned, so the others are found by their `when`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from decimal import Decimal
from typing import Any

from fednode.admission.case import Case, Folds
from fednode.admission.decide import passages, rules_for
from fednode.admission.judge import Judge
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.partial_replay import zones_surely_left
from fednode.admission.policy import ANY_ZONE, KEYS, Policy
from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.admission.replay import CitedFacts, PolicyCache
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.header import Header
from fednode.graph.node import Node
from fednode.graph.refs import Ref
from fednode.proof.verification_report import body_of, tables_of
from fednode.report.wording import count
from fednode.v1 import node_pb2 as pb

TableJson = dict[str, Any]

# `MAYBE` is for a table whose `when` reads something that is not shown.
APPLIED, MAYBE = "yes", "unknown"

_IN_TITLE = ("name", "from", "to", "label")


def table_title(table: TableJson) -> str:
    match table["table"]:
        case "gate":
            return f"gate {table.get('from')} -> {table.get('to')}"
        case "clear":
            return f"clearance of {table.get('label')}"
    return f"{table['table']} {table['name']}" if "name" in table else "a rule"


def table_terms(table: TableJson) -> list[tuple[str, str]]:
    keys = (key for key in KEYS[table["table"]] if key not in _IN_TITLE)
    return [
        (key, "true" if table[key] is True else str(table[key])) for key in keys if key in table
    ]


def policy_gist(policy: Node, tables: list[TableJson]) -> str:
    if not tables:
        is_read = PolicyFields(body_of(policy)).has_parts or SOURCE in policy.fields
        return "no rule is shown" if is_read else "its rules are withheld"
    closed = sum(table["withheld"] for table in tables)
    return count(len(tables), "rule") + (f", {closed:,} withheld" if closed else "")


class Rulebook:
    """It is also the `Inputs` of a second evaluation, over nodes that are already verified."""

    def __init__(
        self, nodes: Mapping[str, Node], sums: Mapping[str, Mapping[str, Decimal]] | None = None
    ) -> None:
        self.folds: Folds = {}
        self.tables = {
            ref: tables_of(node) for ref, node in nodes.items() if node.kind == kinds.POLICY
        }
        self._nodes = nodes
        self._sums = sums or {}
        self._policies: PolicyCache = {}

    def judging(self, node: Node) -> dict[int, str]:
        """By their places in the policy, the tables that applied, or may have."""
        tables = self.tables.get((node.decision or {}).get("policy", ""), [])
        if tables:
            with suppress(Unavailable, FednodeError):
                facts = CitedFacts(node.header, self, self._policies)
                return dict(_judging(facts.case(), facts.policy()[1], tables))
        return dict.fromkeys(range(len(tables)), MAYBE)

    def header(self, ref: Ref) -> Header | None:
        node = self._nodes.get(str(ref))
        return None if node is None else node.header

    def body(self, ref: Ref) -> pb.Body | None:
        node = self._nodes.get(str(ref))
        return None if node is None else body_of(node)

    def in_run(self, node: Header, seq: int) -> None:
        """Only a binding asks, and that is no table."""

    def sum_of(self, node: Header, name: str) -> Decimal | None:
        return self._sums.get(str(node.ref), {}).get(name)

    def precedes(self, earlier: Ref, later: Ref) -> bool:
        return True


def _judging(case: Case, policy: Policy, tables: list[TableJson]) -> Iterator[tuple[int, str]]:
    core, judge = case.core, Judge(case)
    passed = {rule.name for rule in passages(core, policy, zones_surely_left(case))}
    zone = core.zone if core.zone in policy.fan_outs else ANY_ZONE
    rules, labels = iter(policy.rules), iter(policy.labels)
    tallied = {one.total.name for one in core.decision.tallies}
    asked = None
    # Without its refusal, nothing says which rules an approval answers.
    if core.kind != kinds.APPROVAL or case.claim is None:
        with suppress(Unavailable):
            asked = set(map(id, rules_for(case, policy)))
    for place, table in enumerate(tables):
        match table["table"]:
            case "gate" if f"gate:{table['from']}->{table['to']}" in passed:
                yield place, APPLIED
            case "clear" if f"clear:{table['label']}" in passed:
                yield place, APPLIED
            case "zone" if core.kind == kinds.DELEGATION and table["name"] == zone:
                yield place, APPLIED
            case "total" if table["name"] in tallied:
                yield place, APPLIED
            case "label" if (label := next(labels)).name in core.labels:
                try:
                    if label.when is None or judge.evaluate(label.when).holds:
                        yield place, APPLIED
                except Unavailable:
                    yield place, MAYBE
            case "rule":
                rule = next(rules)
                try:
                    if (asked is None or id(rule) in asked) and judge.may_apply(rule):
                        yield place, MAYBE if asked is None else APPLIED
                except Unavailable:
                    yield place, MAYBE
