"""Which of the names to reveal are totals. It is settled once, so no later policy opens a sum."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import cache

from fednode.admission.policy_fields import PolicyFields
from fednode.errors import Forbidden, InvalidInput
from fednode.graph import kinds
from fednode.graph.names import own_lineage
from fednode.graph.validate import MAX_COUNT
from fednode.partition.auth.caller import OPERATOR, Caller
from fednode.partition.disclosure.scope import Terms
from fednode.partition.disclosure.withheld_values import bodies_with_messages
from fednode.partition.erasure.places import entries_at
from fednode.partition.totals.readers import may_read_sum
from fednode.proof.redaction.withholding import FIELD, TOTAL
from fednode.store.tables.nodes import Filter, NodeEntry
from fednode.store.transaction import Tables
from fednode.text import near_miss


def policies_with_totals(tables: Tables) -> list[NodeEntry]:
    lineage = own_lineage(tables.partition, kinds.POLICY)
    entries = entries_at(tables, tables.nodes.matching(Filter(MAX_COUNT, lineage=lineage)))
    return [entry for entry in entries if entry.header.core.policy.totals]


def may_give(terms: Terms, partition: str, per: str, holder: str) -> bool:
    giver = Caller(OPERATOR, lineage=terms.reach or terms.lineage)
    return may_read_sum(giver, partition, per, holder)


def with_sums(tables: Tables, terms: Terms, covered: Callable[[], Iterable[int]]) -> Terms:
    """Moves the names of totals from `reveal` to `sums`. `covered` are the nodes to be shown."""
    if not (terms.reveal or terms.withhold):
        return terms
    policies = policies_with_totals(tables)
    totals = [total for _, header in policies for total in header.core.policy.totals]
    if not totals:
        return terms
    known = {total.name for total in totals}

    @cache
    def fields() -> set[str]:
        return {
            field.name
            for (_, header), body in bodies_with_messages(tables, covered())
            if header.core.kind != kinds.POLICY
            for field in body.fields
        }

    def as_field(name: str) -> str:
        return name[len(FIELD) :] if name.startswith(FIELD) and name not in fields() else name

    reveal, sums = set(), set()
    for name in sorted(terms.reveal):
        total = name.removeprefix(TOTAL)
        if total in known:
            if name in fields() or _is_read_as_field(tables, policies, name):
                raise _ambiguous(name, total)
            sums.add(total)
        elif total != name and name not in fields():
            remedy = near_miss(total, known) or "Check its spelling."
            raise InvalidInput(f"no policy has had a total named {total!r:.200}", remedy=remedy)
        else:
            reveal.add(as_field(name))
    for name in sorted(sums):
        pers = {total.per for total in totals if total.name == name}
        if not any(may_give(terms, tables.partition, per, terms.lineage) for per in pers):
            raise Forbidden(
                f"this token is for {terms.reach}, and the total {name!r} counts other runs too",
                remedy="Leave that name out, or use a token for the whole partition.",
            )
    withhold = frozenset(map(as_field, terms.withhold))
    return replace(terms, reveal=frozenset(reveal), withhold=withhold, sums=frozenset(sums))


def _is_read_as_field(tables: Tables, policies: Sequence[NodeEntry], name: str) -> bool:
    """A grant may be made before any step has the field."""
    read = re.compile(rf"""\bfields\s*(\.\s*|\[\s*["']){re.escape(name)}(?!\w)""")
    return any(
        read.search(str(value))
        for policy in policies
        for table in PolicyFields(tables.body(policy)).shown()
        for value in table.values()
    )


def _ambiguous(name: str, total: str) -> InvalidInput:
    for_sums = TOTAL + total if name == total else total
    return InvalidInput(
        f"{name!r:.200} names both a field and a total",
        remedy=f"Reveal {FIELD}{name} for the field, or {for_sums} for the total's sums, or both.",
    )
