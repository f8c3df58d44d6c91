"""Finds the literal up to which a rule lets a total go: what is left of it, or its cap."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from fednode.admission.engines.cel.engine import syntax_of
from fednode.admission.engines.cel.syntax_tree import Expr, children

_NEGATED = {"_<_": "_>=_", "_<=_": "_>_", "_>_": "_<=_", "_>=_": "_<_"}


class TotalLimit(NamedTuple):
    value: Decimal
    # The total may equal it.
    is_inclusive: bool


# An expression that no sum can make come out as wanted, and one that any sum may.
_UNMET, _UNLIMITED = TotalLimit(Decimal("-inf"), False), TotalLimit(Decimal("inf"), True)


@lru_cache(maxsize=1024)
def limits_in(when: str, require: str) -> dict[str, TotalLimit]:
    """For a step with no approval. A total with any limit but one literal is left out."""
    found = defaultdict(set)
    # A step meets a rule if its `when` is false or its `require` is true.
    for source, holds in ((when, False), (require, True)):
        for name, limit in _limits(syntax_of(source).root, holds) if source else ():
            found[name].add(limit)
    return {
        name: limits.pop()
        for name, limits in found.items()
        if len(limits) == 1 and _UNLIMITED not in limits
    }


@lru_cache(maxsize=1024)
def cap_in(
    when: str, require: str, name: str, counted: str, *, approved: bool
) -> TotalLimit | None:
    """The one limit to which a rule holds every step that a total counts, whatever else it is.

    `counted` is the total's own `when`. A limit that some such step can get around is no cap.
    """
    known = set(_conjuncts(syntax_of(counted).root)) if counted else set()

    def cap(expr: Expr, holds: bool) -> TotalLimit:
        function, args = expr.call.function, expr.call.args
        if expr.ident.name == "approved":
            return _UNLIMITED if approved == holds else _UNMET
        if expr.constant.HasField("bool"):
            return _UNLIMITED if expr.constant.bool == holds else _UNMET
        if not holds and _spelling(expr) in known:
            return _UNMET
        if function == "!_":
            return cap(args[0], not holds)
        if function in ("_&&_", "_||_"):
            join = min if (function == "_&&_") == holds else _either
            return join([cap(arg, holds) for arg in args])
        if function == "_?_:_":
            branches = zip((True, False), args[1:], strict=True)
            return _either([min(cap(args[0], value), cap(one, holds)) for value, one in branches])
        return dict(_limits(expr, holds)).get(name, _UNLIMITED)

    spared = cap(syntax_of(when).root, False) if when else _UNMET
    found = _either([spared, cap(syntax_of(require).root, True) if require else _UNLIMITED])
    return found if found.value.is_finite() else None


def _either(ways: list[TotalLimit]) -> TotalLimit:
    """Where steps can meet a rule under different limits, none of those is the cap."""
    possible = set(ways) - {_UNMET}
    return _UNLIMITED if len(possible) > 1 else next(iter(possible), _UNMET)


def _conjuncts(expr: Expr) -> Iterator[bytes]:
    yield _spelling(expr)
    for arg in expr.call.args if expr.call.function == "_&&_" else ():
        yield from _conjuncts(arg)


def _spelling(expr: Expr) -> bytes:
    """The same wherever it stands, and whatever its spaces, quotes and comments."""
    bare = Expr()
    bare.CopyFrom(expr)
    pending = [bare]
    while pending:
        (part := pending.pop()).ClearField("id")
        pending += children(part)
    return bare.SerializeToString()


def _limits(expr: Expr, holds: bool) -> Iterator[tuple[str, TotalLimit]]:
    """Those that a total must keep to, for the expression to come out as `holds`."""
    function, args = expr.call.function, expr.call.args
    if function == "!_":
        yield from _limits(args[0], not holds)
    elif function in ("_&&_", "_||_") and not _needs_approval(expr, holds):
        for arg in args:
            yield from _limits(arg, holds)
    elif function == "_?_:_":
        for value, branch in zip((True, False), args[1:], strict=True):
            if not _needs_approval(args[0], value):
                yield from _limits(branch, holds)
    elif function in _NEGATED:
        function = function if holds else _NEGATED[function]
        lesser, greater = args if "<" in function else args[::-1]
        name, bound = _total_named(lesser), _number(greater)
        if name and bound is not None:
            yield name, TotalLimit(bound, "=" in function)
        elif not (_total_named(greater) and _number(lesser) is not None):
            yield from _unknown_limits(expr)
    elif function not in ("_&&_", "_||_"):
        yield from _unknown_limits(expr)


def _unknown_limits(expr: Expr) -> Iterator[tuple[str, TotalLimit]]:
    pending = [expr]
    while pending:
        if name := _total_named(part := pending.pop()):
            yield name, _UNLIMITED
        pending += children(part)


def _needs_approval(expr: Expr, holds: bool) -> bool:
    function, args = expr.call.function, expr.call.args
    if function == "!_":
        return _needs_approval(args[0], not holds)
    if function == ("_&&_" if holds else "_||_"):
        return any(_needs_approval(arg, holds) for arg in args)
    return holds and expr.ident.name == "approved"


def _total_named(expr: Expr) -> str:
    if expr.call.function == "_[_]" and expr.call.args[0].ident.name == "totals":
        return expr.call.args[1].constant.string
    return expr.select.field if expr.select.operand.ident.name == "totals" else ""


def _number(expr: Expr) -> Decimal | None:
    for kind, value in expr.constant.ListFields():
        if kind.name in ("int", "uint", "double"):
            return Decimal(repr(value))
    return None
