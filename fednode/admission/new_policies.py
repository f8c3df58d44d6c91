"""What is asked of a new policy, beyond that it compiles. A stored one is never held to this."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from typing import NamedTuple

from fednode.admission.engines.base import VARIABLES, BadPredicate
from fednode.admission.engines.cel.engine import compile_cel, compile_quantity
from fednode.admission.engines.cel.mistakes import LABEL, ZONE, names_checked
from fednode.admission.engines.languages import CEL
from fednode.admission.policy import ANY_ZONE, APPROVAL_KEYS, Table, tables_in, toml_document
from fednode.errors import BadPolicy
from fednode.text import choices

_NAMING = {"gate": {"from": ZONE, "to": ZONE}, "clear": {"label": LABEL}, "zone": {"name": ZONE}}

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
    """A name that a policy looks for."""

    topic: str
    name: str
    table: str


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
    for table in tables:
        _check_reads(table, totals)
    return [
        Mention(topic, name, _title(table)) for table in tables for topic, name in _names(table)
    ]


def _expressions(table: Table) -> list[str]:
    """The keys that are in CEL."""
    keys = ("when", "add", "approver", *["require"] * (table.language() == CEL))
    return [key for key in keys if key in table.values]


def _check_reads(table: Table, totals: Collection[str]) -> None:
    read: set[str] = set()
    for key in _expressions(table):
        source = table.values[key].removeprefix("\ufeff")
        reads = (compile_quantity if key == "add" else compile_cel)(source).reads
        allowed = _READABLE.get(key) or _READABLE.get(table.kind) or _READABLE["rule"]
        if barred := reads.variables - allowed:
            listed = ", ".join(sorted(allowed))
            table.refuse(f"this `{key}` cannot read `{min(barred)}`. It can read: {listed}", key)
        if unknown := set(reads.totals or ()).difference(totals):
            advice = choices(min(unknown), totals) if totals else "Add a [[total]]."
            table.refuse(f"there is no total {min(unknown)!r:.60}. {advice}", key)
        read |= reads.variables
    if table.language() == CEL and "approved" not in read:
        for key in APPROVAL_KEYS & table.values.keys():
            table.refuse(f"`{key}` has no effect, since this rule does not read `approved`", key)


def _names(table: Table) -> Iterator[tuple[str, str]]:
    for key, topic in _NAMING.get(table.kind, {}).items():
        if table.values[key] != ANY_ZONE:
            yield topic, table.values[key]
    for key in _expressions(table):
        if key != "add":
            try:
                yield from names_checked(table.values[key].removeprefix("\ufeff"))
            except BadPredicate as error:
                table.refuse(f"`{key}` cannot be right: {error}", key, error.line)


def _title(table: Table) -> str:
    values = table.values
    name = values.get("name") or values.get("label") or f"{values['from']}->{values['to']}"
    return f"{table.kind} {name}"
