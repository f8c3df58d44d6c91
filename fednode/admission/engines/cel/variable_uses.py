"""Finds what a CEL expression uses of each variable, and cuts a value down to those parts.

Invariant: the expression gives the same answer on the cut value as on the whole one. So a value
that reaches an operation not listed here counts as read whole.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import NoReturn

from fednode.admission.engines.base import SHADOWABLE, BadPredicate
from fednode.admission.engines.cel.syntax_tree import Expr, SyntaxTree, children, is_binding
from fednode.admission.engines.exact_values import (
    LARGEST_INT,
    SMALLEST_INT,
    exact,
    exact_double,
    no_double,
)
from fednode.admission.engines.header_views import (
    ENVELOPE_KEYS,
    NODE_KEYS,
    PARENT_ENVELOPE_KEYS,
    PARENT_KEYS,
)
from fednode.text import choices

_Number = int | float | Decimal
_SCALARS = (int, float, str, type(None))

# An integer past 64 bits compares with any literal up to this as `_BEYOND_BOUNDS` does.
LARGEST_BOUND = 2**63
_BEYOND_BOUNDS = 1e300


_ROUNDING = frozenset({"_+_", "_-_", "_*_", "_/_", "_%_", "int", "uint", "string", "format"})
_COMPARISONS = frozenset({"_<_", "_<=_", "_>_", "_>=_", "_==_", "_!=_"})
# Any other name that compiles is a protobuf type, which another process may not have loaded.
_TYPES = frozenset(
    {"bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"}
    | {"google.protobuf.Duration", "google.protobuf.Timestamp"}
)


@dataclass(slots=True)
class Use:
    """All that an expression does with one value."""

    # It goes to an operation that may look at any part of it.
    whole: bool = False
    # The expression does arithmetic, which a value that is read whole may reach.
    computed: bool = False
    # The literal numbers that it is compared with.
    bounds: list[int | float] = field(default_factory=list)
    # For a total: the paths of the values, such as `state.limit`, that it is compared with.
    rivals: list[tuple[str, ...]] = field(default_factory=list)
    # It is on the right of `"text" in`, which reads one key of a map but all of a list.
    searched: bool = False
    # Its length or order matters, which is not so for `all` and `exists`.
    counted: bool = False
    keys: dict[str, Use] = field(default_factory=dict)
    # What is done with each item of a list. Of a map, it means that every key is seen.
    items: Use | None = None

    def key(self, name: str) -> Use:
        return self.keys.setdefault(name, Use())

    def each(self) -> Use:
        if self.items is None:
            self.items = Use()
        return self.items

    def named_keys(self) -> frozenset[str] | None:
        """For a map. None if it may read any."""
        return None if self.whole or self.items is not None else frozenset(self.keys)

    def meets_arithmetic(self) -> bool:
        parts = [*self.keys.values(), *([self.items] if self.items else [])]
        return self.computed or any(part.meets_arithmetic() for part in parts)


Scope = Mapping[str, Use]


def uses_in(tree: SyntaxTree, source: str, variables: Collection[str]) -> dict[str, Use]:
    """Only the variables that the expression names."""
    walk = _Walk(tree, source, variables)
    walk.consume(tree.root, {})
    for use in walk.consumed:
        use.computed = walk.computes
    return {name: walk.roots[name] for name in sorted(walk.named)}


class _Walk:
    def __init__(self, tree: SyntaxTree, source: str, variables: Collection[str]) -> None:
        self._tree = tree
        self._source = source
        self.roots = {name: Use() for name in variables}
        self.named: set[str] = set()
        self.consumed: list[Use] = []
        self.computes = False
        # By the id of a Use: what to call that value, and the only keys that it has.
        self._closed: dict[int, tuple[str, Collection[str]]] = {
            id(self.roots["node"]): ("node", NODE_KEYS),
            id(self.roots["envelope"]): ("envelope", ENVELOPE_KEYS),
            id(self.roots["parents"].each()): ("a parent", PARENT_KEYS),
            id(self.roots["approver"]): ("approver", ("actor", "roles")),
        }

    def consume(self, expr: Expr, scope: Scope) -> None:
        use = self._follow(expr, scope)
        use.whole = True
        self.consumed.append(use)

    def _follow(self, expr: Expr, scope: Scope) -> Use:
        """The part of a variable that `expr` is. A computed value gets a Use of its own."""
        if expr.HasField("ident"):
            return self._ident(expr, scope)
        if expr.HasField("select"):
            part = self._key(expr, self._follow(expr.select.operand, scope), expr.select.field)
            return Use() if expr.select.test_only else part
        if expr.HasField("call"):
            return self._call(expr, scope)
        if expr.HasField("loop"):
            self._loop(expr, scope)
        elif expr.struct.message:
            self._refuse(expr, "a rule cannot build a protobuf message")
        elif "\0" in expr.constant.string:
            self._refuse(expr, "text in a rule cannot contain a NUL")
        else:
            for child in children(expr):
                self.consume(child, scope)
        return Use()

    def _ident(self, expr: Expr, scope: Scope) -> Use:
        name = expr.ident.name.removeprefix(".")
        if name in self.roots and expr.ident.name not in scope:
            self.named.add(name)
            return self.roots[name]
        if name not in scope and name not in _TYPES:
            self._refuse(expr, f"{name!r} is not a variable. {choices(name, self.roots)}")
        return scope.get(name) or Use()

    def _key(self, expr: Expr, holder: Use, key: str) -> Use:
        if closed := self._closed.get(id(holder)):
            what, keys = closed
            if key not in keys:
                self._refuse(expr, f"{what} has no key {key!r:.60}. {choices(key, keys)}")
            if keys is PARENT_KEYS and key == "envelope":
                self._closed[id(holder.key(key))] = ("a parent's envelope", PARENT_ENVELOPE_KEYS)
        return holder.key(key)

    def _call(self, expr: Expr, scope: Scope) -> Use:
        function, args = expr.call.function, children(expr)
        self.computes |= _may_round(function, args)
        if function == "_[_]" and _is_text(args[1]):
            return self._key(expr, self._follow(args[0], scope), args[1].constant.string)
        if function == "_[_]" and args[1].constant.HasField("int"):
            holder = self._follow(args[0], scope)
            holder.counted = True
            return holder.each()
        if function == "@in" and _is_text(args[0]):
            holder = self._follow(args[1], scope)
            holder.searched = True
            self._key(expr, holder, args[0].constant.string)
        elif function == "size":
            holder = self._follow(args[0], scope)
            holder.counted = True
            holder.each()
        elif function in _COMPARISONS and (bounds := _bounds(args)):
            for arg in args:
                self._follow(arg, scope).bounds += bounds
        elif function in _COMPARISONS and all(paths := [_path(arg, scope) for arg in args]):
            for arg, path, other in zip(args, paths, paths[::-1], strict=True):
                if path[0] == "totals" and len(path) == 2:
                    self._follow(arg, scope).rivals.append(other)
                else:
                    self.consume(arg, scope)
        else:
            for arg in args:
                self.consume(arg, scope)
        return Use()

    def _loop(self, expr: Expr, scope: Scope) -> None:
        loop = expr.loop
        if loop.variable in self.roots and loop.variable not in SHADOWABLE:
            self._refuse(expr, f"{loop.variable!r} is a variable. Give the loop another name")
        if loop.accumulator in self.roots and loop.accumulator not in SHADOWABLE:
            self._refuse(expr, f"{loop.accumulator!r} is a variable. Bind another name")
        if is_binding(loop):
            self.consume(loop.result, {**scope, loop.accumulator: self._follow(loop.start, scope)})
            return
        holder = self._follow(loop.range, scope)
        # Of the macros, only `all` and `exists` start from a bool.
        holder.counted |= not loop.start.constant.HasField("bool")
        self.consume(loop.start, scope)
        after = {**scope, loop.accumulator: Use()}
        within = {**after, loop.variable: holder.each()}
        self.consume(loop.condition, within)
        self.consume(loop.step, within)
        self.consume(loop.result, after)

    def _refuse(self, expr: Expr, message: str) -> NoReturn:
        line = self._source.count("\n", 0, self._tree.offset_of(expr)) + 1
        raise BadPredicate(message, line=line)


def _is_text(expr: Expr) -> bool:
    return expr.constant.HasField("string") and "\0" not in expr.constant.string


def _path(expr: Expr, scope: Scope) -> tuple[str, ...]:
    """A variable and the keys that are taken from it. Empty for any other expression."""
    if expr.HasField("ident"):
        return () if expr.ident.name in scope else (expr.ident.name.removeprefix("."),)
    if expr.HasField("select") and not expr.select.test_only:
        holder, key = expr.select.operand, expr.select.field
    elif expr.call.function == "_[_]" and _is_text(expr.call.args[1]):
        holder, key = expr.call.args[0], expr.call.args[1].constant.string
    else:
        return ()
    return (*path, key) if (path := _path(holder, scope)) else ()


def _bounds(args: list[Expr]) -> list[int | float]:
    return [
        value
        for arg in args
        for kind, value in arg.constant.ListFields()
        if kind.name in ("int", "uint", "double") and abs(value) <= LARGEST_BOUND
    ]


def _may_round(function: str, args: list[Expr]) -> bool:
    # Adding to text or to a list, as `map` and `filter` do, is no arithmetic.
    joins = function == "_+_" and any(_is_text(arg) or arg.HasField("list") for arg in args)
    return (function in _ROUNDING and not joins) or function.startswith("math.")


def cut(value: object, use: Use, variables: Mapping[str, object]) -> object:
    if use.whole:
        return exact(value, no_double if use.computed else exact_double)
    if use.rivals:
        if not isinstance(value, Decimal):
            return exact(value)
        # A sum of doubles soon has more digits than one, and must not fail each rule from then on.
        return _double_among(value, [*use.bounds, *_numbers_at(use.rivals, variables)])
    if isinstance(value, _SCALARS):
        return _cut_scalar(value, use)
    if isinstance(value, (dict, Mapping)):
        kept = {} if use.items is None else dict.fromkeys(map(exact, value))
        for key, inner in use.keys.items():
            if key in value:
                kept[key] = cut(value[key], inner, variables)
        return kept
    if isinstance(value, list | tuple):
        if use.searched:
            return exact(value)
        items = [] if use.items is None else [cut(item, use.items, variables) for item in value]
        # Repeats cannot change `all` or `exists`, and each would spend a pass of the budget.
        return items if use.counted else list({repr(item): item for item in items}.values())
    return _cut_scalar(value, use)


def _cut_scalar(value: object, use: Use) -> object:
    if use.bounds and isinstance(value, Decimal):
        return _double_among(value, use.bounds)
    if use.bounds and isinstance(value, int) and not SMALLEST_INT <= value <= LARGEST_INT:
        return _BEYOND_BOUNDS if value > 0 else -_BEYOND_BOUNDS
    # Where only its presence is tested, any value will do.
    return exact(value) if use.bounds or use.counted else None


def _numbers_at(paths: list[tuple[str, ...]], variables: Mapping[str, object]) -> Iterator[_Number]:
    for path in paths:
        value: object = variables
        for key in path:
            value = value.get(key) if isinstance(value, Mapping) else None
        if isinstance(value, int | float | Decimal):
            yield value


def _double_among(value: Decimal, bounds: Sequence[_Number]) -> float:
    """A double on the same side of each bound. Rounding misleads only where it lands on one."""
    double = max(-_BEYOND_BOUNDS, min(float(value), _BEYOND_BOUNDS))
    written = [Decimal(repr(one) if isinstance(one, float) else one) for one in bounds]
    doubles = [float(bound) for bound in written]
    # Another long total may be moved too, so nothing is known of the doubles beside it.
    is_loose = any(isinstance(one, Decimal) and Decimal(str(float(one))) != one for one in bounds)
    if value not in written:
        sides = [1 if value > bound else -1 for bound in written]
        beside = [] if is_loose else [math.nextafter(double, way) for way in (-math.inf, math.inf)]
        for near in (double, *beside):
            if sides == [(near > bound) - (near < bound) for bound in doubles]:
                return near
    return exact_double(value)
