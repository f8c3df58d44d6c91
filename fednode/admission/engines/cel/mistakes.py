"""Finds tests in a CEL expression that give the same answer for every step.

Invariant: it refuses only what it can prove. Of a value that it cannot follow, it assumes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import NoReturn

from fednode.admission.engines.base import BadPredicate
from fednode.admission.engines.cel.engine import checked_tree
from fednode.admission.engines.cel.syntax_tree import Expr, children, is_binding
from fednode.errors import FednodeError
from fednode.graph import kinds
from fednode.graph.names import check_lineage, check_partition
from fednode.text import choices

TEXT, NUMBER, BOOL, LIST, MAP = "text", "a number", "true or false", "a list", "a map"
NULL, BYTES, TIME = "null", "bytes", "a timestamp"

# The sorts of name that a partition may or may not have seen.
NAME, ACTOR, ZONE, LABEL, PARTITION = "name", "actor", "zone", "label", "partition"
QUALIFIED_LABEL, QUALIFIED_ZONE = "qualified label", "qualified zone"
# No name, but a read of `node.labels`, which is easily written for `labels`.
OWN_LABELS = "own labels"


@dataclass(frozen=True)
class Domain:
    """All that is known of a value before any step is seen. By default, nothing."""

    types: tuple[str, ...] = ()
    # For text: why it can never be this text, or "" if it can.
    fault: Callable[[str], str] | None = None
    # For text: all that it can be.
    values: tuple[str, ...] = ()
    topic: str = ""
    # For a list.
    item: Domain | None = None
    # For a map: all its keys, and whether some may be absent.
    keys: Mapping[str, Domain] | None = None
    varies: bool = False


def _one_of(*values: str) -> Domain:
    return Domain((TEXT,), lambda text: "" if text in values else choices(text, values), values)


def _list(item: Domain) -> Domain:
    return Domain((LIST,), item=item)


def _passing(check: Callable[[str], str], topic: str = "") -> Domain:
    def fault(text: str) -> str:
        try:
            check(text)
        except FednodeError as error:
            return error.remedy
        return ""

    return Domain((TEXT,), fault, topic=topic)


def _unqualified(text: str) -> str:
    owner, colon, rest = text.partition(":")
    if colon and owner != "from" and _PARTITION.fault and not _PARTITION.fault(owner) and rest:
        return ""
    return "These are written PARTITION:NAME. `labels` and `node.zone` have the plain names."


def _named(topic: str) -> Domain:
    return Domain((TEXT,), lambda text: "" if text else "It is never empty.", topic=topic)


_TEXT, _NUMBER = Domain((TEXT,)), Domain((NUMBER,))
_PARTITION = _passing(check_partition, PARTITION)
_LABELS = _list(_named(LABEL))
_ACTOR = Domain((TEXT,), topic=ACTOR)
_ZONE = Domain((TEXT,), topic=ZONE)

_RECORD = {
    "to": _PARTITION,
    "actor": _TEXT,
    "scope": _list(_TEXT),
    "expires": Domain((TEXT, NULL)),
    "status": _one_of(*kinds.REPLY_STATUSES),
    "field": _TEXT,
    "prior": Domain((TEXT, NULL)),
    "policy": Domain((TEXT, NULL)),
    "source": _ZONE,
    "destination": _ZONE,
}
# A parent may be of any kind.
_PARENT_RECORD = _RECORD | {
    "status": _TEXT,
    "kind": _one_of(*sorted(kinds.STEPS)),
    "step_kind": _one_of(*sorted(kinds.STEPS)),
    **dict.fromkeys(
        ("resolved", "record", "failures", "approvable", "root", "size", "evidence"), Domain()
    ),
    **dict.fromkeys(("name", "holder", "accepted"), Domain()),
}
_NODE = {
    "partition": _PARTITION,
    "lineage": _passing(check_lineage),
    "seq": _NUMBER,
    # No rule judges any other kind.
    "kind": _one_of(*sorted(kinds.STEPS)),
    "name": _named(NAME),
    "actor": _ACTOR,
    "zone": _ZONE,
    "time": _TEXT,
    "parents": _list(_TEXT),
    "audience": _list(_PARTITION),
    "under": _TEXT,
    "labels": _LABELS,
    "clears": _LABELS,
    "record": Domain((MAP,), keys=_RECORD, varies=True),
}
_ENVELOPE = {
    "depth": _NUMBER,
    "zones": _list(Domain((TEXT,), _unqualified, topic=QUALIFIED_ZONE)),
    "partitions": _list(_PARTITION),
    "labels": _list(Domain((TEXT,), _unqualified, topic=QUALIFIED_LABEL)),
}
_PARENT = _NODE | {
    # An outcome is shown as its step.
    "kind": _one_of(*sorted(kinds.ALL - {kinds.OUTCOME})),
    "record": replace(_NODE["record"], keys=_PARENT_RECORD),
    "outcome": _one_of(*kinds.OUTCOME_STATUSES, ""),
    "ref": _TEXT,
    "envelope": Domain((MAP,), keys=_ENVELOPE | {"history": _TEXT}),
}

# What each variable can be. It describes `header_views`, and must allow all that they give.
DOMAINS = {
    "node": Domain((MAP,), keys=_NODE | {"labels": replace(_LABELS, topic=OWN_LABELS)}),
    "parents": _list(Domain((MAP,), keys=_PARENT)),
    "envelope": Domain((MAP,), keys=_ENVELOPE),
    "fields": Domain((MAP,)),
    "labels": _LABELS,
    "approved": Domain((BOOL,)),
    "state": Domain((MAP,)),
    "totals": Domain((MAP,)),
    "tool_call": Domain((BOOL,)),
    "approver": Domain((MAP,), keys={"actor": _TEXT, "roles": _list(_TEXT)}),
}


Scope = Mapping[str, Domain]

_CONSTANTS = {"string": TEXT, "bool": BOOL, "null": NULL, "bytes": BYTES} | dict.fromkeys(
    ("int", "uint", "double"), NUMBER
)
_ORDERINGS = ("_<_", "_<=_", "_>_", "_>=_")
_SEARCHES: dict[str, Callable[[str, str], bool]] = {
    "startsWith": str.startswith,
    "endsWith": str.endswith,
    "contains": str.__contains__,
}


def _cased(convert: Callable[[bytes], bytes], case: str) -> Domain:
    def fault(text: str) -> str:
        return "" if convert(text.encode()) == text.encode() else f"It is in {case} case."

    return Domain((TEXT,), fault)


_RESULTS = {
    **dict.fromkeys(("size", "int", "uint", "double"), Domain((NUMBER,))),
    "string": Domain((TEXT,)),
    "timestamp": Domain((TIME,)),
    "lowerAscii": _cased(bytes.lower, "lower"),
    "upperAscii": _cased(bytes.upper, "upper"),
}


def names_checked(
    source: str, totals: Collection[str] = (), *, is_amount: bool = False
) -> list[tuple[str, str]]:
    """Each name that it looks for, after its topic. Raises BadPredicate for a mistake."""
    walk = _Walk(source)
    root, sums = walk.tree.root, Domain((MAP,), keys=dict.fromkeys(totals, _NUMBER))
    result = walk.visit(root, DOMAINS | {"totals": sums})
    if is_amount and result.types and NUMBER not in result.types:
        raise BadPredicate(f"{_title(root)} is {_types(result)}, never {NUMBER}")
    if is_amount and min(root.constant.int, root.constant.double) < 0:
        raise BadPredicate("an amount is never negative")
    return walk.names


class _Walk:
    def __init__(self, source: str) -> None:
        self._source = source
        self.tree = checked_tree(source)
        self.names: list[tuple[str, str]] = []

    def visit(self, expr: Expr, scope: Scope) -> Domain:
        if expr.HasField("ident"):
            return scope.get(expr.ident.name.removeprefix("."), Domain())
        if expr.HasField("constant"):
            return Domain(tuple(_CONSTANTS[kind.name] for kind, _ in expr.constant.ListFields()))
        if expr.HasField("loop"):
            return self._loop(expr, scope)
        if expr.call.function == "@in":
            self._membership(expr.call.args[0], expr.call.args[1], scope)
            return Domain((BOOL,))
        found = [self.visit(child, scope) for child in children(expr)]
        if expr.HasField("select"):
            select = expr.select
            return self._key(select.operand, found[0], select.field, is_test=select.test_only)
        if expr.HasField("call"):
            return self._call(expr, found, scope)
        return Domain((LIST if expr.HasField("list") else MAP,))

    def _loop(self, expr: Expr, scope: Scope) -> Domain:
        loop = expr.loop
        holder, start = self.visit(loop.range, scope), self.visit(loop.start, scope)
        if holder.types and not {LIST, MAP} & set(holder.types):
            self._refuse(expr, f"{_title(loop.range)} is {_types(holder)}, and has no items")
        after = {**scope, loop.accumulator: start if is_binding(loop) else Domain()}
        self.visit(loop.step, {**after, loop.variable: holder.item or Domain()})
        result = self.visit(loop.result, after)
        # Of the macros that build a list, only `filter` adds the loop's own variable.
        kept = loop.step.call.args[1:2] if loop.step.call.function == "_?_:_" else []
        added = [one for part in kept for arg in part.call.args[1:] for one in arg.list.elements]
        is_filter = [one.ident.name for one in added] == [loop.variable]
        return holder if is_filter and holder.item else result

    def _call(self, expr: Expr, found: list[Domain], scope: Scope) -> Domain:
        function, args = expr.call.function, children(expr)
        if function == "_[_]":
            if (key := _text(args[1])) is not None:
                return self._key(args[0], found[0], key, is_test=False)
            return found[0].item or Domain()
        if function in ("_==_", "_!=_"):
            self._equality(args[0], found[0], args[1], found[1], scope)
            self._equality(args[1], found[1], args[0], found[0], scope)
        elif function in _ORDERINGS:
            self._check_types(args[0], found[0], args[1], found[1])
        elif function in ("_&&_", "_||_"):
            self._check_alternatives(expr)
        elif function in _SEARCHES and len(args) == 2:
            self._check_types(args[0], found[0], args[1], Domain((TEXT,)))
            part, values = _text(args[1]), found[0].values
            if part and values and not any(_SEARCHES[function](one, part) for one in values):
                never = f"{_title(args[0])}.{function}({part!r:.60}) is never true"
                self._refuse(expr, f"{never}. {choices(part, values)}")
        return _RESULTS.get(function, Domain())

    def _key(self, of: Expr, holder: Domain, key: str, *, is_test: bool) -> Domain:
        if holder.types and MAP not in holder.types:
            self._refuse(of, f"{_title(of)} is {_types(holder)}, and has no key {key!r:.60}")
        if holder.keys is None:
            return Domain()
        if key not in holder.keys:
            self._refuse(of, f"{_title(of)} has no key {key!r:.60}. {choices(key, holder.keys)}")
        if is_test and not holder.varies:
            self._refuse(of, f"{_title(of)} always has {key!r}. Test whether it is empty")
        if holder.keys[key].topic == OWN_LABELS:
            self.names.append((OWN_LABELS, key))
        return Domain((BOOL,)) if is_test else holder.keys[key]

    def _membership(self, one: Expr, among: Expr, scope: Scope) -> None:
        domain = self.visit(one, scope)
        if among.HasField("list"):
            if not among.list.elements:
                self._refuse(among, "nothing is in an empty list")
            for element in among.list.elements:
                self._equality(one, domain, element, self.visit(element, scope), scope)
            return
        holder = self.visit(among, scope)
        if holder.types and not {LIST, MAP} & set(holder.types):
            advice = "`in` searches a list or a map. For text, use contains()"
            self._refuse(among, f"{_title(among)} is {_types(holder)}, and {advice}")
        if holder.item:
            self._equality(among, holder.item, one, domain, scope, "an item of ")
        elif (key := _text(one)) is not None:
            self._key(among, holder, key, is_test=True)
        for entry in among.struct.entries:
            self._equality(one, domain, entry.key, Domain(), scope)

    def _equality(
        self, expr: Expr, domain: Domain, other: Expr, its: Domain, scope: Scope, lead: str = ""
    ) -> None:
        self._check_types(expr, domain, other, its, lead)
        if (text := _text(other)) is not None:
            if fault := domain.fault and domain.fault(text):
                self._refuse(other, f"{lead}{_title(expr)} is never {text!r:.60}. {fault}")
            if domain.topic and text:
                self.names.append((domain.topic, text))
        elif domain.item:
            for element in other.list.elements:
                found = self.visit(element, scope)
                self._equality(expr, domain.item, element, found, scope, "an item of ")

    def _check_types(
        self, expr: Expr, domain: Domain, other: Expr, its: Domain, lead: str = ""
    ) -> None:
        if domain.types and its.types and not set(domain.types) & set(its.types):
            self._refuse(other, f"{lead}{_title(expr)} is {_types(domain)}, never {_types(its)}")

    def _check_alternatives(self, expr: Expr) -> None:
        """One value is never two texts at once, and always differs from one of two."""
        is_and = expr.call.function == "_&&_"
        met: dict[str, str] = {}
        for term in _terms(expr, expr.call.function):
            if term.call.function != ("_==_" if is_and else "_!=_"):
                continue
            for one, other in (term.call.args[:], term.call.args[::-1]):
                path, text = _path(one), _text(other)
                if path and text is not None and (first := met.setdefault(path, text)) != text:
                    how = "is never both {} and {}" if is_and else "always differs from {} or {}"
                    pair = how.format(f"{first!r:.60}", f"{text!r:.60}")
                    self._refuse(term, f"{path} {pair}. Use `in` with a list")

    def _refuse(self, expr: Expr, message: str) -> NoReturn:
        line = self._source.count("\n", 0, self.tree.offset_of(expr)) + 1
        raise BadPredicate(message, line=line)


def _terms(expr: Expr, operator: str) -> Iterator[Expr]:
    for arg in expr.call.args:
        yield from _terms(arg, operator) if arg.call.function == operator else (arg,)


def _text(expr: Expr) -> str | None:
    return expr.constant.string if expr.constant.HasField("string") else None


def _path(expr: Expr) -> str:
    """As in `node.record.to`, or "" for what is computed."""
    if expr.HasField("select") and not expr.select.test_only:
        return (holder := _path(expr.select.operand)) and f"{holder}.{expr.select.field}"
    return expr.ident.name


def _title(expr: Expr) -> str:
    return _path(expr) or "this value"


def _types(domain: Domain) -> str:
    return " or ".join(domain.types)
