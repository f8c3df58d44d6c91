"""Finds the literal up to which a rule lets a total go, so that a refusal can say what is left."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from decimal import Decimal
from functools import lru_cache
from typing import NamedTuple

from fednode.admission.engines.cel.engine import syntax_of
from fednode.admission.engines.cel.syntax_tree import Expr

_NEGATED = {"_<_": "_>=_", "_<=_": "_>_", "_>_": "_<=_", "_>=_": "_<_"}


class TotalLimit(NamedTuple):
    value: Decimal
    # The total may equal it.
    is_inclusive: bool


@lru_cache(maxsize=1024)
def limits_in(when: str, require: str) -> dict[str, TotalLimit]:
    """For a step with no approval. A total that the rule holds to several limits is left out."""
    found = defaultdict(set)
    # A step meets a rule if its `when` is false or its `require` is true.
    for source, holds in ((when, False), (require, True)):
        for name, limit in _limits(syntax_of(source).root, holds) if source else ():
            found[name].add(limit)
    return {name: limits.pop() for name, limits in found.items() if len(limits) == 1}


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
