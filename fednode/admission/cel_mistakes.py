"""Finds tests in a CEL expression that give the same answer for every step.

Invariant: it refuses only what it can prove. Of a value that it cannot follow, it assumes nothing.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import NoReturn

from fednode.admission.cel import checked_tree
from fednode.admission.cel_domains import (
    BOOL,
    BYTES,
    DOMAINS,
    LIST,
    MAP,
    NULL,
    NUMBER,
    OWN_LABELS,
    TEXT,
    TIME,
    Domain,
)
from fednode.admission.cel_tree import Expr, children, is_binding
from fednode.admission.engine import BadPredicate
from fednode.admission.spelling import choices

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


def names_checked(source: str) -> list[tuple[str, str]]:
    """Each name that it looks for, after its topic. Raises BadPredicate for a mistake."""
    walk = _Walk(source)
    walk.visit(walk.tree.root, DOMAINS)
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
            return Domain(tuple(v for k, v in _CONSTANTS.items() if expr.constant.HasField(k)))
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
                never = f"{_title(args[0])}.{function}({part!r:.60}) never holds"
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
    return str(expr.constant.string) if expr.constant.HasField("string") else None


def _path(expr: Expr) -> str:
    """As in `node.record.to`, or "" for what is computed."""
    if expr.HasField("select") and not expr.select.test_only:
        return (holder := _path(expr.select.operand)) and f"{holder}.{expr.select.field}"
    return str(expr.ident.name)


def _title(expr: Expr) -> str:
    return _path(expr) or "this value"


def _types(domain: Domain) -> str:
    return " or ".join(domain.types)
