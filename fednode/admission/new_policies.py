"""What is asked of a new policy, beyond that it compiles. A stored one is never held to this."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping
from typing import NamedTuple

from fednode.admission.engines.base import VARIABLES, BadPredicate
from fednode.admission.engines.cel.mistakes import LABEL, ZONE, names_checked
from fednode.admission.engines.languages import CEL, Compile, compile_predicate
from fednode.admission.policy import (
    ANY_ZONE,
    APPROVAL_KEYS,
    Policy,
    Table,
    parse_policy,
    tables_in,
    toml_document,
)
from fednode.errors import BadPolicy
from fednode.text import choices

# The topic of a label that the policy itself gives.
GIVEN_LABEL = "given label"

_NAMING = {
    "gate": {"from": ZONE, "to": ZONE},
    "clear": {"label": LABEL},
    "zone": {"name": ZONE},
    "label": {"name": GIVEN_LABEL},
}
_EXPRESSIONS = ("when", "add", "require", "approver")

_OF_THE_STEP = frozenset(VARIABLES) - {"approved", "totals", "approver"}
# By key, or else by table.
_READABLE = {
    "add": frozenset({"node", "fields", "labels"}),
    "approver": frozenset({"approver", "node", "fields", "labels"}),
    "total": _OF_THE_STEP,
    "label": _OF_THE_STEP,
    "rule": _OF_THE_STEP | {"approved", "totals"},
}


class Mention(NamedTuple):
    """A name that a policy looks for, or gives."""

    topic: str
    name: str
    table: str

    def prefix_advice(self, partitions: Collection[str]) -> str:
        """For a label written as an envelope has it, where only the plain name can match."""
        partition, _, plain = self.name.partition(":")
        if self.topic != LABEL or not plain or partition not in partitions:
            return ""
        return f"Write {plain!r}. Only `envelope.labels` has names with a partition's prefix."


def parse_new_policy(
    source: str, modules: Mapping[str, bytes], compile: Compile = compile_predicate
) -> Policy:
    """It also refuses an expression, in any language, that reads what it would never be given."""
    policy = parse_policy(source, modules, compile)
    for table in tables_in(source, modules, compile):
        _check_reads(table, policy.totals)
    return policy


def vet(source: str) -> list[Mention]:
    """For a source that `parse_policy` accepts. Raises BadPolicy if it would fail open."""
    tables = list(tables_in(source))
    # Every release reads `rule = []` as no rules, and it stays on record in the source.
    if not tables and "rule" not in toml_document(source):
        raise BadPolicy(
            "the policy is empty, and would remove every rule",
            remedy="Check the file. If you mean to have no rules, write the line: rule = []",
        )
    totals = [table.values["name"] for table in tables if table.kind == "total"]
    return [
        Mention(topic, name, _title(table))
        for table in tables
        for topic, name in _names(table, totals)
    ]


def _check_reads(table: Table, totals: Collection[str]) -> None:
    read: set[str] = set()
    for key in (one for one in _EXPRESSIONS if one in table.values):
        reads = (table.quantity(key) if key == "add" else table.predicate(key)).reads
        allowed = _READABLE.get(key) or _READABLE.get(table.kind) or _READABLE["rule"]
        if barred := reads.variables - allowed:
            listed = ", ".join(sorted(allowed))
            table.refuse(f"this `{key}` cannot read `{min(barred)}`. It can read: {listed}", key)
        if "totals" in reads.variables and not totals:
            table.refuse(f"`{key}` reads `totals`, and there is no [[total]]", key)
        if unknown := set(reads.totals or ()).difference(totals):
            name = min(unknown)
            table.refuse(f"there is no total {name!r:.60}. {choices(name, totals)}", key)
        read |= reads.variables
    for key in () if "approved" in read else APPROVAL_KEYS:
        if key in table.values:
            table.refuse(f"`{key}` has no effect, since this rule does not read `approved`", key)


def _names(table: Table, totals: Collection[str]) -> Iterator[tuple[str, str]]:
    for key, topic in _NAMING.get(table.kind, {}).items():
        if table.values[key] != ANY_ZONE:
            yield topic, table.values[key]
    for key in _EXPRESSIONS:
        if key in table.values and (key != "require" or table.language() == CEL):
            source = table.values[key].removeprefix("\ufeff")
            try:
                yield from names_checked(source, totals, is_amount=key == "add")
            except BadPredicate as error:
                table.refuse(f"`{key}` cannot be right: {error}", key, error.line)


def _title(table: Table) -> str:
    values = table.values
    name = values.get("name") or values.get("label") or f"{values['from']}->{values['to']}"
    return f"{table.kind} {name}"
