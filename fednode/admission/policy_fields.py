"""A policy as the fields of its node, in parts that can be shown one by one.

One field says which steps each table is for, so a reader sees that no table is missing. The rest
of each table, and each module, is a field under a number. The parts are what judges a step.
`source` is only the text as it was typed. A node with no parts holds its policy in `source`.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

from fednode.admission.engines.comments import module_without_comments, text_without_comments
from fednode.admission.engines.languages import CEL, WASM, Compile, compile_predicate
from fednode.admission.missing_inputs import Lack, Needs, Unavailable
from fednode.admission.policy import Policy, Table, assemble, module_names, parse_policy, tables_in
from fednode.errors import BadPolicy, Malformed
from fednode.graph.commitments import MAX_FIELDS
from fednode.graph.fields.values import decode_value
from fednode.v1 import node_pb2 as pb

SOURCE = "source"
SELECTORS = "fednode:selectors"

_TABLE = "fednode:table/"
_MODULE = "fednode:module/"
_NAMED_MODULE = "module:"
_SELECTING = {
    "rule": ("when",),
    "gate": ("from", "to"),
    "clear": ("label",),
    "zone": ("name",),
    "total": ("name", "when", "per", "window"),
    "label": ("name", "when"),
}


def policy_values(source: str, modules: Mapping[str, bytes] | None = None) -> dict[str, object]:
    """For a source that `parse_policy` accepts with these modules."""
    values = _parts_of(source) | {SOURCE: source}
    for number, name in enumerate(module_names(source)):
        values[f"{_MODULE}{number}"] = module_without_comments((modules or {})[name])
    if len(values) > MAX_FIELDS:
        raise BadPolicy(f"a policy has at most {MAX_FIELDS - 2:,} tables and modules in all")
    return values


def _parts_of(source: str) -> dict[str, object]:
    numbers = {name: number for number, name in enumerate(module_names(source))}
    selectors: list[object] = []
    parts = {}
    for table in tables_in(source):
        rest = dict(table.values)
        for key in rest.keys() & {"when", "add", "approver"}:
            rest[key] = text_without_comments(CEL, table.value(key, str))
        if table.language() == WASM:
            rest["require"] = f"{numbers[table.module_name()]}.wasm"
        elif "require" in rest:
            rest["require"] = text_without_comments(table.language(), table.value("require", str))
        selecting = {key: rest.pop(key) for key in _SELECTING[table.kind] if key in rest}
        parts[f"{_TABLE}{len(selectors)}"] = rest
        selectors.append({"table": table.kind, **selecting})
    return {SELECTORS: selectors, **parts}


class PolicyFields:
    """The body of a policy's node, of which any field may be closed."""

    def __init__(self, body: pb.Body | None) -> None:
        self._fields = {} if body is None else {field.name: field for field in body.fields}
        self._is_shown = body is not None
        self.has_parts = SELECTORS in self._fields

    def compiled(self, compile: Compile = compile_predicate) -> Policy:
        """A table whose text is closed still says which steps it is for."""
        if self.has_parts:
            return assemble(self.tables(compile))
        source = self._source()
        found = {name: self._value(_NAMED_MODULE + name) for name in module_names(source)}
        modules = {name: data for name, data in found.items() if isinstance(data, bytes)}
        return parse_policy(source, modules, compile)

    def as_far_as_it_runs(self) -> Policy:
        """One table in a language that is not installed leaves the others to be judged."""
        return assemble(map(_or_lacking, self.tables())) if self.has_parts else self.compiled()

    def tables(self, compile: Compile = compile_predicate) -> Iterator[Table]:
        if not self.has_parts:
            yield from tables_in(self._source())
            return
        selectors = self._value(SELECTORS)
        if not isinstance(selectors, list):
            raise BadPolicy("its selectors are not a list")
        for number, selector in enumerate(selectors):
            selecting = dict(selector) if isinstance(selector, dict) else {}
            kind = str(selecting.pop("table", ""))
            if kind not in _SELECTING or selecting.keys() - _SELECTING[kind]:
                raise BadPolicy("it has a kind of table that this release does not know")
            try:
                rest, modules = self._rest(f"{_TABLE}{number}", kind)
            except Unavailable as closed:
                # All of a label's keys select.
                lack = None if kind == "label" else closed.lack
                yield Table("", kind, number, selecting, {}, compile, lack)
            else:
                yield Table("", kind, number, selecting | rest, modules, compile)

    def shown(self) -> list[dict[str, Any]]:
        """Each table's keys, as far as they are open. It is empty if not even the selectors are."""
        with suppress(Unavailable, BadPolicy, Malformed):
            return [
                {"table": table.kind, **table.values, "withheld": table.lack is not None}
                for table in self.tables()
            ]
        return []

    def table_fields(self) -> set[str]:
        return {name for name in self._fields if name.startswith(_TABLE)}

    def fields_with(self, table: str) -> set[str]:
        """The field of one table, and that of the module which it names."""
        with suppress(Unavailable):
            if module := _module_of(self._value(table)):
                return {table, module}
        return {table}

    def disagrees_with_source(self) -> bool:
        """Raises BadPolicy if this release cannot read the source."""
        opened = {name for name, field in self._fields.items() if not field.commitment}
        if not self.has_parts or SOURCE not in opened:
            return False
        parts = _parts_of(self._source())
        stored = {SELECTORS, *self.table_fields()}
        return stored != parts.keys() or any(
            self._value(name) != parts[name] for name in stored & opened
        )

    def _rest(self, name: str, kind: str) -> tuple[dict[str, Any], dict[str, bytes]]:
        rest = self._value(name)
        if not isinstance(rest, dict) or rest.keys() & _SELECTING[kind]:
            raise BadPolicy("the parts of one of its tables do not fit together")
        module = _module_of(rest)
        data = self._value(module) if module else None
        return rest, {rest["require"]: data} if isinstance(data, bytes) else {}

    def _source(self) -> str:
        source = self._value(SOURCE)
        if not isinstance(source, str):
            raise Malformed("its policy has no source text")
        return source

    def _value(self, name: str) -> Any:
        field = self._fields.get(name)
        if not self._is_shown or (field is not None and field.commitment):
            what = "a rule that applies" if name.startswith((_TABLE, _MODULE)) else "its policy"
            raise Unavailable(f"the text of {what} is not open", Needs.POLICY_TEXT, name)
        return None if field is None else decode_value(field)


def _module_of(rest: object) -> str:
    if isinstance(rest, dict) and rest.get("language") == WASM:
        return _MODULE + str(rest.get("require")).removesuffix(".wasm")
    return ""


def _or_lacking(table: Table) -> Table:
    try:
        assemble([table])
    except BadPolicy as error:
        selecting = {key: table.values[key] for key in _SELECTING[table.kind] & table.values.keys()}
        why = f"a rule that applies cannot be compiled here: {error}"
        return replace(table, values=selecting, lack=Lack(why, Needs.ENGINE))
    return table
