"""What differs between two policies, table by table. What is withheld is never called the same."""

from __future__ import annotations

import hashlib
import json
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from typing import Any

from fednode.admission.engines.comments import module_without_comments, text_without_comments
from fednode.admission.engines.languages import CEL, WASM
from fednode.admission.missing_inputs import Unavailable
from fednode.admission.policy import Table
from fednode.admission.policy_fields import SOURCE, PolicyFields
from fednode.errors import BadPolicy, Malformed
from fednode.graph.fields.values import decode_value
from fednode.report.wording import count
from fednode.v1 import node_pb2 as pb

ADDED, REMOVED, CHANGED, UNKNOWN = "added", "removed", "changed", "unknown"

_OLD_MODULE = "module:"


@dataclass
class PolicyVersion:
    """One policy, as far as it is open."""

    # The keys of each open table, by a title such as "rule small-wires".
    tables: dict[str, dict[str, Any]] = field(default_factory=dict)
    # The titles of the others. A rule's name is withheld with it.
    withheld: list[str] = field(default_factory=list)
    # Not even which tables it has is known.
    is_closed: bool = False
    # As it was typed. None if that is withheld.
    typed: object = None

    @classmethod
    def of(cls, fields: Sequence[pb.Field]) -> PolicyVersion:
        version = cls()
        policy = PolicyFields(pb.Body(fields=fields) if fields else None)
        opened = {one.name: one for one in fields if not one.commitment}
        try:
            for table in policy.tables():
                keys = None if table.lack else _keys(table, opened)
                if keys is None:
                    version.withheld.append(_title(table))
                else:
                    version.tables[_title(table, version.tables)] = keys
        except (Unavailable, BadPolicy, Malformed):
            return cls(is_closed=True)
        if SOURCE in opened:
            version.typed = decode_value(opened[SOURCE])
        return version

    def may_hide(self, title: str) -> bool:
        is_rule = title.startswith("rule ")
        nameless = is_rule and any(one.startswith("rule ") for one in self.withheld)
        return self.is_closed or nameless or title in self.withheld


def _title(table: Table, taken: Collection[str] = ()) -> str:
    values = table.values
    # Several tables may give one label.
    if table.kind == "label" and f"label {values.get('name')}" in taken:
        return f"label {values.get('name')} for {values.get('when', 'every step')}"
    if table.kind == "gate":
        return f"gate {values.get('from')}->{values.get('to')}"
    name = values.get("name") or values.get("label")
    return f"{table.kind} {name or 'for ' + str(values.get('when', 'every step'))}"


def _keys(table: Table, opened: Mapping[str, pb.Field]) -> dict[str, Any] | None:
    """The same for a policy in parts and for one that is only text. None if a module is closed."""
    keys, language = dict(table.values), table.language()
    for key in keys.keys() & {"when", "add", "approver"}:
        keys[key] = text_without_comments(CEL, table.value(key, str)).strip()
    if language == WASM:
        name = table.value("require", str)
        beside = opened.get(_OLD_MODULE + name)
        module = table.modules.get(name) if beside is None else decode_value(beside)
        if not isinstance(module, bytes):
            return None
        digest = hashlib.sha256(module_without_comments(module)).hexdigest()
        keys["require"] = f"the module with the SHA-256 {digest}"
    elif "require" in keys:
        keys["require"] = text_without_comments(language, table.value("require", str)).strip()
    # A bundle's policy may hold any value at all, and JSON may not.
    return {key: one if isinstance(one, str | int) else repr(one) for key, one in keys.items()}


@dataclass(frozen=True)
class TableChange:
    table: str
    change: str
    # For each key that differs, its `old` and `new` values. None where it has none.
    keys: dict[str, dict[str, Any]]


@dataclass(frozen=True)
class PolicyDiff:
    changes: list[TableChange]
    # By side, the tables that may differ unseen.
    withheld: dict[str, list[str]]
    # Whether the texts differ, comments and all. None unless both are open.
    text_differs: bool | None

    @classmethod
    def of(cls, old: PolicyVersion, new: PolicyVersion) -> PolicyDiff:
        changes = []
        for title in {**old.tables, **new.tables}:
            was, now = old.tables.get(title, {}), new.tables.get(title, {})
            keys = {
                key: {"old": was.get(key), "new": now.get(key)}
                for key in {**was, **now}
                if was.get(key) != now.get(key)
            }
            if was and now:
                change = CHANGED
            elif (new if was else old).may_hide(title):
                change = UNKNOWN
            else:
                change = REMOVED if was else ADDED
            if keys:
                changes.append(TableChange(title, change, keys))
        withheld = {
            side: ["every table"] if one.is_closed else one.withheld
            for side, one in (("old", old), ("new", new))
            if one.is_closed or one.withheld
        }
        is_open = old.typed is not None and new.typed is not None
        return cls(changes, withheld, old.typed != new.typed if is_open else None)

    @property
    def summary(self) -> str:
        known = [one for one in self.changes if one.change != UNKNOWN]
        if len(known) > 3:
            kinds = Counter(one.change for one in known)
            parts = [f"{count(number, 'table')} {change}" for change, number in kinds.items()]
        else:
            parts = [f"{one.change} {one.table}" for one in known]
        if self.withheld:
            parts.append("some tables are withheld, and may differ")
        elif not parts and self.text_differs is None:
            parts.append("the same tables; comments are not shown")
        elif not parts:
            parts.append("only comments or layout changed" if self.text_differs else "no change")
        return "; ".join(parts)

    def to_json(self) -> dict[str, Any]:
        return {"summary": self.summary, **asdict(self)}

    def lines(self) -> Iterator[str]:
        for one in self.changes:
            unseen = ": open in only one, and the other may withhold it" * (one.change == UNKNOWN)
            yield f"{one.change} {one.table}{unseen}"
            for key, values in one.keys.items():
                for sign, value in (("-", values["old"]), ("+", values["new"])):
                    if value is not None:
                        yield f"  {sign} {key} = {json.dumps(value, ensure_ascii=False)}"
        for side, titles in self.withheld.items():
            yield from (f"withheld in {side.upper()}, so it may differ: {one}" for one in titles)
        if not (self.changes or self.withheld):
            yield self.summary
