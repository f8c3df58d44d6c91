"""Policies, and the TOML that they are written in. Every fault is reported with its line."""

from __future__ import annotations

import re
import tomllib
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from fednode.admission.engines.base import BadPredicate, MissingEngine, Predicate, Quantity
from fednode.admission.engines.cel.engine import compile_quantity
from fednode.admission.engines.languages import (
    CEL,
    DEFAULT_LANGUAGE,
    LANGUAGES,
    WASM,
    Compile,
    compile_predicate,
)
from fednode.admission.missing_inputs import Lack, Unavailable
from fednode.admission.rule_index import RuleIndex
from fednode.admission.toml_lines import KeyPath, line_of, syntax_error
from fednode.errors import BadPolicy, InvalidInput
from fednode.files import StrPath, read_bytes, read_text
from fednode.graph.kinds import NO_REASON, PER_PARTITION, PERS
from fednode.graph.limits.meter import check_time
from fednode.graph.names import check_name
from fednode.graph.times import WINDOWS
from fednode.graph.user_input import parse_duration
from fednode.text import choices
from fednode.toml_files import LONG_TOML_KEY
from fednode.v1 import node_pb2 as pb

T = TypeVar("T")

DEFAULT_FAN_OUT = 64
ANY_ZONE = "*"

MAX_POLICY_BYTES = 2**20
MAX_TABLES = 1024
MAX_REASON_CHARS = 2000
MAX_FAN_OUT = 1_000_000
MAX_APPROVALS = 16
MAX_MODULE_NAME_CHARS = 255

# Refusals name their other checks with these, and an approval answers checks by name.
RESERVED_PREFIXES = ("builtin:", "gate:", "clear:")
# The rule that a step's own predicate is judged as.
OWN_RULE = "predicate"

APPROVAL_KEYS = ("approvals", "approver", "approval_expires")
KEYS = {
    "rule": ("name", "when", "require", "language", "reason", "warn", *APPROVAL_KEYS),
    "total": ("name", "when", "add", "per", "window"),
    "label": ("name", "when"),
    "gate": ("from", "to", "require", "language", "reason"),
    "clear": ("label", "require", "language", "reason"),
    "zone": ("name", "fan_out"),
}
_TYPE_NAMES = {str: "text in quotes", bool: "true or false", int: "a whole number"}
_CONTROL = re.compile("[\0-\x1f\x7f-\x9f]")


@dataclass(frozen=True)
class ApprovalTerms:
    """Which approvals make `approved` true in one rule."""

    count: int = 1
    approver: Predicate | None = None
    # Microseconds from each approval.
    expires: int | None = None


ANY_ONE_APPROVAL = ApprovalTerms()


@dataclass(frozen=True)
class Rule:
    """A rule, a gate or a clearance. Only a gate may require nothing."""

    name: str
    when: Predicate | None
    require: Predicate | None
    reason: str
    warn: bool = False
    # Given when a bundle shows only which steps it is for.
    lack: Lack | None = None
    terms: ApprovalTerms = ANY_ONE_APPROVAL


@dataclass(frozen=True)
class TotalTable:
    name: str
    when: Predicate | None
    # None counts 1.
    add: Quantity | None
    per: str
    window: str
    lack: Lack | None = None


@dataclass(frozen=True)
class LabelTable:
    name: str
    when: Predicate | None


@dataclass(frozen=True)
class Policy:
    rules: tuple[Rule, ...] = ()
    gates: Mapping[tuple[str, str], Rule] = field(default_factory=dict)
    clearances: Mapping[str, Rule] = field(default_factory=dict)
    fan_outs: Mapping[str, int | Lack] = field(default_factory=dict)
    totals: Mapping[str, TotalTable] = field(default_factory=dict)
    labels: tuple[LabelTable, ...] = ()

    def outline(self) -> pb.PolicyOutline | None:
        """For its header, if it has anything that the first release would not check."""
        totals = (self.totals[name] for name in sorted(self.totals))
        outline = pb.PolicyOutline(
            totals=[pb.Total(name=one.name, per=one.per, window=one.window) for one in totals],
            labels=sorted({label.name for label in self.labels}),
        )
        return outline if self.has_terms or self.totals or self.labels else None

    @cached_property
    def has_terms(self) -> bool:
        return any(rule.terms != ANY_ONE_APPROVAL for rule in self.rules)

    @cached_property
    def index(self) -> RuleIndex:
        return RuleIndex(self.rules)

    def fan_out(self, zone: str) -> int:
        bound = self.fan_outs.get(zone, self.fan_outs.get(ANY_ZONE, DEFAULT_FAN_OUT))
        if isinstance(bound, Lack):
            raise Unavailable(*bound)
        return bound

    def gates_for(self, source: str, destination: str) -> list[Rule]:
        """The most exact gates. `*->b` and `a->*` tie, and a transition must pass both."""
        for tier in (
            [(source, destination)],
            [(ANY_ZONE, destination), (source, ANY_ZONE)],
            [(ANY_ZONE, ANY_ZONE)],
        ):
            if found := [self.gates[pair] for pair in tier if pair in self.gates]:
                return found
        return []

    def gate_for(self, source: str, destination: str) -> Rule | None:
        return next(iter(self.gates_for(source, destination)), None)

    def clearance_for(self, label: str) -> Rule | None:
        return self.clearances.get(label)


EMPTY_POLICY = Policy()


def parse_policy(
    text: str, modules: Mapping[str, bytes] | None = None, compile: Compile = compile_predicate
) -> Policy:
    """`modules` holds the bytes of each file in `module_names(text)`."""
    return assemble(tables_in(text, modules, compile))


def assemble(tables: Iterable[Table]) -> Policy:
    rules: list[Rule] = []
    names: set[str] = set()
    gates: dict[tuple[str, str], Rule] = {}
    clearances: dict[str, Rule] = {}
    fan_outs: dict[str, int | Lack] = {}
    totals: dict[str, TotalTable] = {}
    labels: list[LabelTable] = []
    for table in tables:
        check_time()
        match table.kind:
            case "rule":
                rules.append(_rule(table, names))
                names.add(rules[-1].name)
            case "gate":
                pair = table.name("from"), table.name("to")
                if pair in gates:
                    table.refuse(f"there is already a gate from {pair[0]!r} to {pair[1]!r}")
                gates[pair] = _gate(table, *pair)
            case "clear":
                label = table.new_name("label", clearances)
                clearances[label] = _clearance(table, label)
            case "zone":
                zone = table.new_name("name", fan_outs)
                fan_outs[zone] = table.lack or _fan_out(table)
            case "total":
                name = table.new_name("name", totals)
                totals[name] = _total(table, name)
            case "label":
                labels.append(LabelTable(table.name("name"), table.when()))
    return Policy(tuple(rules), gates, clearances, fan_outs, totals, tuple(labels))


def module_names(text: str) -> list[str]:
    """The modules that a policy names, as paths inside its own folder, each once."""
    tables = tables_in(text)
    return sorted({table.module_name() for table in tables if table.language() == WASM})


def _rule(table: Table, taken: Collection[str]) -> Rule:
    name = "" if table.lack else table.new_name("name", taken)
    if name == OWN_RULE:
        table.refuse(f"the name {name!r} is reserved for a step's own predicate", "name")
    if name.startswith(RESERVED_PREFIXES):
        table.refuse(f"names that start with '{name.partition(':')[0]}:' are reserved", "name")
    return Rule(
        name,
        when=table.when(),
        require=None if table.lack else table.predicate("require"),
        reason=table.reason(NO_REASON),
        warn="warn" in table.values and table.value("warn", bool),
        lack=table.lack,
        terms=_terms(table),
    )


def _terms(table: Table) -> ApprovalTerms:
    count = table.value("approvals", int) if "approvals" in table.values else 1
    if not 1 <= count <= MAX_APPROVALS:
        table.refuse(f"`approvals` must be from 1 to {MAX_APPROVALS}", "approvals")
    expires = None
    if (key := "approval_expires") in table.values:
        expires = parse_duration(table.value(key, str))
        if not expires:
            table.refuse(f'`{key}` must be a length of time, such as "15m", "1h" or "2d"', key)
    approver = table.predicate("approver") if "approver" in table.values else None
    return ApprovalTerms(count, approver, expires)


def _total(table: Table, name: str) -> TotalTable:
    add = table.quantity("add") if "add" in table.values else None
    per, window = table.one_of("per", PERS, PER_PARTITION), table.one_of("window", WINDOWS, "")
    return TotalTable(name, table.when(), add, per, window, table.lack)


def _gate(table: Table, source: str, destination: str) -> Rule:
    for key, zone in (("from", source), ("to", destination)):
        if "->" in zone:
            table.refuse("a gate's zone cannot have '->' in its name", key)
    if "language" in table.values and "require" not in table.values:
        table.refuse("this [[gate]] has a `language` but no `require`", "language")
    return Rule(
        f"gate:{source}->{destination}",
        when=None,
        require=table.predicate("require") if "require" in table.values else None,
        reason=table.reason("The step does not meet the gate's condition."),
        lack=table.lack,
    )


def _clearance(table: Table, label: str) -> Rule:
    reason = table.reason(f"The step may not clear the label {label!r}.")
    require = None if table.lack else table.predicate("require")
    return Rule(f"clear:{label}", None, require, reason, lack=table.lack)


def _fan_out(table: Table) -> int:
    bound = table.value("fan_out", int)
    if not 0 <= bound <= MAX_FAN_OUT:
        table.refuse(f"`fan_out` must be from 0 to {MAX_FAN_OUT:,}", "fan_out")
    return bound


@dataclass(frozen=True)
class Table:
    # The TOML that it was read from, for the lines in errors. Empty for a table from a node.
    text: str
    kind: str
    number: int
    values: Mapping[str, Any]
    modules: Mapping[str, bytes]
    compile: Compile
    # Given when `values` holds only the keys that select steps.
    lack: Lack | None = None

    def __post_init__(self) -> None:
        for key in self.values:
            if key not in KEYS[self.kind]:
                advice = choices(key, KEYS[self.kind])
                self.refuse(f"[[{self.kind}]] has no key {key!r:.60}. {advice}", key)

    def refuse(
        self, message: str, key: str | None = None, within: int = 0, remedy: str | None = None
    ) -> NoReturn:
        path = (self.kind, self.number)
        _refuse(self.text, path if key is None else (*path, key), message, within, remedy)

    def value(self, key: str, kind: type[T]) -> T:
        if key not in self.values:
            self.refuse(f"this [[{self.kind}]] has no `{key}`")
        value = self.values[key]
        if type(value) is not kind:
            self.refuse(f"`{key}` must be {_TYPE_NAMES[kind]}", key)
        return value

    def name(self, key: str) -> str:
        try:
            name = check_name(f"`{key}`", self.value(key, str))
        except InvalidInput as error:
            self.refuse(str(error), key)
        if _CONTROL.search(name):
            self.refuse(f"`{key}` contains a control character", key)
        return name

    def new_name(self, key: str, taken: Collection[str]) -> str:
        name = self.name(key)
        if name in taken:
            self.refuse(f"there is already a [[{self.kind}]] with the {key} {name!r}", key)
        return name

    def reason(self, default: str) -> str:
        if "reason" not in self.values:
            return default
        reason = " ".join(self.value("reason", str).split())
        if len(reason) > MAX_REASON_CHARS:
            self.refuse(f"`reason` has at most {MAX_REASON_CHARS:,} characters", "reason")
        if _CONTROL.search(reason):
            self.refuse("`reason` contains a control character", "reason")
        return reason or default

    def one_of(self, key: str, known: Collection[str], default: str) -> str:
        if key not in self.values:
            return default
        if (value := self.value(key, str)) not in known:
            fault = "there is no language" if key == "language" else f"`{key}` cannot be"
            self.refuse(f"{fault} {value!r:.60}. {choices(value, known)}", key)
        return value

    def language(self) -> str:
        return self.one_of("language", LANGUAGES, DEFAULT_LANGUAGE)

    def when(self) -> Predicate | None:
        return self.predicate("when") if "when" in self.values else None

    def module_name(self) -> str:
        name = self.value("require", str)
        if not name.endswith((".wasm", ".wat")) or len(name) > MAX_MODULE_NAME_CHARS:
            self.refuse("for wasm, `require` must name a .wasm or .wat file", "require")
        parts = set(name.split("/"))
        if parts & {"", ".", ".."} or set(name) & set("\\:") or _CONTROL.search(name):
            where = "a path inside the policy's folder, such as 'gates/limit.wasm'"
            self.refuse(f"a module is named by {where}", "require")
        return name

    def predicate(self, key: str) -> Predicate:
        language = self.language() if key == "require" else CEL
        if language == WASM:
            return self._module()
        try:
            return self.compile(language, self.value(key, str).encode())
        except BadPredicate as error:
            self.refuse(f"`{key}` does not compile: {error}", key, error.line, _remedy(error))

    def quantity(self, key: str) -> Quantity:
        try:
            return compile_quantity(self.value(key, str))
        except BadPredicate as error:
            self.refuse(f"`{key}` does not compile: {error}", key, error.line)

    def _module(self) -> Predicate:
        name = self.module_name()
        if name not in self.modules:
            self.refuse(f"the module {name!r} was not supplied with the policy", "require")
        try:
            return self.compile(WASM, self.modules[name])
        except BadPredicate as error:
            self.refuse(
                f"the module {name!r} does not compile: {error}", "require", 0, _remedy(error)
            )


def _remedy(error: BadPredicate) -> str | None:
    return error.remedy if isinstance(error, MissingEngine) else None


def toml_document(text: str) -> dict[str, Any]:
    _check_size(text)
    text = _plain(text)
    try:
        return tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        line, message = syntax_error(text, error)
        raise BadPolicy(f"line {line}: not valid TOML: {message:.200}") from None


def _plain(text: str) -> str:
    return text.removeprefix("\ufeff").replace("\r\n", "\n")


def tables_in(
    text: str, modules: Mapping[str, bytes] | None = None, compile: Compile = compile_predicate
) -> Iterator[Table]:
    document, text = toml_document(text), _plain(text)
    for kind, tables in document.items():
        if kind not in KEYS:
            _refuse(text, (kind,), f"a policy has no table {kind!r:.60}. {choices(kind, KEYS)}")
        if not isinstance(tables, list) or not all(isinstance(one, dict) for one in tables):
            _refuse(text, (kind,), f"start each {kind} with [[{kind}]], in double brackets")
        if len(tables) > MAX_TABLES:
            _refuse(text, (kind, MAX_TABLES), f"a policy has at most {MAX_TABLES:,} of [[{kind}]]")
        for number, values in enumerate(tables):
            yield Table(text, kind, number, values, modules or {}, compile)


def _check_size(text: str) -> None:
    def refuse(line_ends: int, message: str) -> NoReturn:
        raise BadPolicy(f"line {line_ends + 1}: {message}") from None

    try:
        data = text[: MAX_POLICY_BYTES + 1].encode()
    except UnicodeEncodeError as error:
        refuse(text.count("\n", 0, error.start), "this is not UTF-8 text")
    if len(data) > MAX_POLICY_BYTES:
        limit = f"a policy is at most {MAX_POLICY_BYTES >> 20} MiB"
        refuse(data.count(b"\n", 0, MAX_POLICY_BYTES), limit)
    if found := LONG_TOML_KEY.search(text):
        refuse(text.count("\n", 0, found.start()), "a name has too many dotted parts")


def _refuse(
    text: str, path: KeyPath, message: str, within: int = 0, remedy: str | None = None
) -> NoReturn:
    where = f"line {line_of(text, path, within)}: " if text else ""
    raise BadPolicy(where + message, remedy=remedy) from None


@contextmanager
def policy_files(file: StrPath) -> Iterator[tuple[str, dict[str, bytes]]]:
    """Its text, and the modules that it names, which lie beside it. A fault names the file."""
    source, folder = read_text(file), Path(file).parent
    try:
        yield source, {name: read_bytes(folder / name) for name in module_names(source)}
    except BadPolicy as error:
        raise error.at(str(file)) from None
