"""What is asked of a new policy, beyond that it compiles. A stored one is never held to this."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

from fednode.admission.engines.base import BadPredicate
from fednode.admission.engines.cel.mistakes import LABEL, ZONE, names_checked
from fednode.admission.engines.languages import CEL
from fednode.admission.policy import ANY_ZONE, Table, tables_in, toml_document
from fednode.errors import BadPolicy

_NAMING = {"gate": {"from": ZONE, "to": ZONE}, "clear": {"label": LABEL}, "zone": {"name": ZONE}}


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
    return [
        Mention(topic, name, _title(table)) for table in tables for topic, name in _names(table)
    ]


def _names(table: Table) -> Iterator[tuple[str, str]]:
    for key, topic in _NAMING.get(table.kind, {}).items():
        if table.values[key] != ANY_ZONE:
            yield topic, table.values[key]
    for key in ("when", "require") if table.language() == CEL else ("when",):
        if key in table.values:
            try:
                yield from names_checked(table.values[key].removeprefix("\ufeff"))
            except BadPredicate as error:
                table.refuse(f"`{key}` cannot be right: {error}", key, error.line)


def _title(table: Table) -> str:
    values = table.values
    name = values.get("name") or values.get("label") or f"{values['from']}->{values['to']}"
    return f"{table.kind} {name}"
